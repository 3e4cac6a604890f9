"""Power Retention as its definition has it, and the checks that its tests share."""

import math

import torch
import torch.nn.functional as F
from devices import DEVICES, on_kernels

import torch_vidrial as tv
from torch_vidrial.ops.retention import states
from torch_vidrial.runtime.op import Op

LIMIT = 0.02  # of the relative error
PLACES = ["formulas", *DEVICES]


def place_of(name, monkeypatch):
    """A device and a head size. "formulas" runs the GPU's chain, each kernel as its formula."""
    if name == "formulas":
        monkeypatch.setattr(Op, "on_kernels", lambda op, p: True)
    device = "cuda" if name == "cuda" else "cpu"
    return device, 64 if on_kernels(device) else 32


def tokens(
    device, length=700, size=64, *, batch=2, heads=4, key_heads=2, value_size=None,
    dtype=torch.bfloat16, memory=300.0,
):  # fmt: skip
    """q, k, v and gates that forget in about `memory` tokens."""
    shapes = (heads, size), (key_heads, size), (key_heads, value_size or size)
    q, k, v = (torch.randn(batch, length, *shape, device=device).to(dtype) for shape in shapes)
    return q, k, v, -2 / memory * torch.rand(batch, length, key_heads, device=device)


def state_of(k, v, log_g=None, state=None):
    """Token by token would be slow, but this is the same sum."""
    k, v = k.double(), F.pad(v.double(), (0, 1), value=1)
    gates = k.new_zeros(k.shape[:3]) if log_g is None else log_g.double()
    decays = F.pad(gates, (0, 0, 0, 1)).flip(1).cumsum(1).flip(1).exp()
    keys, values = k.permute(0, 2, 3, 1), (v * decays[:, 1:, :, None]).transpose(1, 2)
    rows = [(keys[:, :, : b + 1] * keys[:, :, b, None]) @ values for b in range(k.shape[3])]
    added = torch.cat(rows, 2)
    return added if state is None else added + state * decays[:, 0, :, None, None]


def quadratic(q, k, v, log_g=None, *, deg=2, initial_state=None, return_final_state=False):
    """In float64."""
    final = state_of(k, v, log_g, initial_state) if return_final_state else None
    length, group = q.shape[1], q.shape[2] // k.shape[2]
    gates = k.new_zeros(k.shape[:3]) if log_g is None else log_g
    k, v, gates = (x.repeat_interleave(group, 2) for x in (k, v, gates))
    q, k, v, gates = (x.double().transpose(1, 2) for x in (q, k, v, gates))
    v = F.pad(v, (0, 1), value=1)
    later = torch.ones(length, length, dtype=torch.bool, device=q.device).tril(-1)
    decays = gates[..., None].where(later, 0).cumsum(-2).exp().tril()
    totals = ((q @ k.mT / math.sqrt(q.shape[3])) ** deg * decays) @ v
    if initial_state is not None:
        high, low = torch.tril_indices(q.shape[3], q.shape[3], device=q.device)
        features = q[..., high] * q[..., low] * (2 - (high == low).int()) / q.shape[3]
        past = features @ initial_state.double().repeat_interleave(group, 1)
        totals = totals + past * gates.cumsum(-1).exp()[..., None]
    empty = totals[..., -1:] == 0
    out = (totals[..., :-1] / totals[..., -1:].masked_fill(empty, 1)).masked_fill(empty, 0)
    return (out.transpose(1, 2), final) if return_final_state else out.transpose(1, 2)


def plain(q, k, v, log_g, initial_state=None, return_final_state=False):
    """The formula for the accuracy bound, with its weights and sums in the inputs' dtype."""
    dtype, group, values = q.dtype, q.shape[2] // k.shape[2], F.pad(v, (0, 1), value=1)
    keys, values, gates = (
        x.repeat_interleave(group, 2).transpose(1, 2) for x in (k, values, log_g)
    )
    q, sums = q.transpose(1, 2) / 8, gates.cumsum(-1)[..., None]
    totals = ((q @ keys.mT) ** 2 * (sums - sums.mT).exp().tril().to(dtype)) @ values
    if initial_state is not None:
        past = states.read(q.float(), initial_state.repeat_interleave(group, 1))
        totals = totals + (past * sums.exp()).to(dtype)
    out = (totals[..., :-1] / totals[..., -1:]).transpose(1, 2)
    return (out, state_of(k, v, log_g, initial_state).to(dtype)) if return_final_state else out


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.double().norm().clamp_min(1e-300)).item()


def worst_row(actual, exact):
    """Against the row's own norm, or the usual one if that is larger."""
    norms = exact.double().norm(dim=-1)
    errors = (actual.double() - exact).norm(dim=-1)
    return (errors / norms.maximum(norms.median()).clamp_min(1e-300)).max().item()


def assert_close(actual, exact, limit=LIMIT, name="out"):
    assert actual.shape == exact.shape, name
    assert relative_error(actual, exact) <= limit, name
    if name == "out":
        assert worst_row(actual, exact) <= 2.5 * limit


def trained(function, q, k, v, log_g=None, initial_state=None, wide=False, **options):
    """The results and all gradients, by name. Every run gets the same gradients for its results."""
    given = dict(q=q, k=k, v=v, log_g=log_g, initial_state=initial_state)
    leaves = {
        name: (x.double() if wide else x).detach().requires_grad_()
        for name, x in given.items()
        if x is not None
    }
    results = function(**leaves, **options)
    results = [results] if torch.is_tensor(results) else results
    torch.manual_seed(2)
    upstream = [torch.randn(x.shape, device=x.device).bfloat16().to(x.dtype) for x in results]
    # The state is a sum and the output a mean, so equal gradients would drown the output's.
    upstream[1:] = [x / 1024 for x in upstream[1:]]
    gradients = torch.autograd.grad(results, list(leaves.values()), upstream)
    names = ["out", "state"][: len(results)] + [f"d_{name}" for name in leaves]
    return dict(zip(names, (x.detach() for x in (*results, *gradients)), strict=True))


def check_training(*inputs, limit=LIMIT, chunk_size=None, **options):
    actual = trained(tv.power_retention, *inputs, chunk_size=chunk_size, **options)
    for name, exact in trained(quadratic, *inputs, wide=True, **options).items():
        assert_close(actual[name], exact, limit, name)
    return actual
