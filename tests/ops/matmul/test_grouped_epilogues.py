"""The `bias` and `out_dtype` of `tv.grouped_matmul`."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from products import assert_same_training, operands
from ragged import integers
from support import captured, kernels_launched
from torch.utils.flop_counter import FlopCounterMode

import torch_vidrial as tv

pytestmark = pytest.mark.emulates(0)
# With empty groups at both ends and within, and tokens after the last.
ENDS, TOTAL, M, N, K = [0, 1, 64, 64, 201, 201], 216, 72, 136, 88
G = len(ENDS)
USUAL_BIAS = {"rows": (G, N), "depth": (G, 1, N), "cols": (G, M, 1), "batch": (G, 1, N)}
every_form = pytest.mark.parametrize("form", USUAL_BIAS)


def tensors(device, form, bias=None, n=N, k=K, ends=ENDS, dtype=torch.bfloat16):
    def pair(m, n, k, batch=(), orders="rc"):
        return operands(device, m, n, k, batch, orders, dtype)

    a, b = {
        "rows": lambda: (pair(TOTAL, n, k)[0], pair(1, n, k, (G,))[1]),
        "depth": lambda: pair(M, n, TOTAL, orders="cr"),
        "cols": lambda: (pair(M, 1, k, (G,))[0], pair(1, TOTAL, k)[1]),
        "batch": lambda: pair(M, n, k, (G,)),
    }[form]()
    bias = 8 * torch.randn(USUAL_BIAS[form] if bias is None else bias, device=device).to(dtype)
    offs = {} if form == "batch" else {"offs": integers(ends, device)}
    return {"a": a, "b": b, "bias": bias, **offs}


def by_slices(a, b, bias, offs=None, out_dtype=None):
    if offs is None:
        out = a @ b + bias
    elif a.dim() == 3:
        out = by_slices(b.mT, a.mT, bias.expand(G, M, TOTAL).mT, offs).mT
    else:
        groups = [slice(*pair) for pair in itertools.pairwise([0, *offs.tolist()])]
        if b.dim() == 2:
            out = torch.stack([a[:, own] @ b[own] for own in groups]) + bias
        else:
            bias = (bias[:, None] if bias.dim() == 2 else bias).expand(G, len(a), b.shape[2])
            out = torch.cat([a[own] @ b[g] + bias[g, own] for g, own in enumerate(groups)])
            out = F.pad(out, (0, 0, 0, len(a) - len(out)))
    return out if a.dtype == torch.float64 else out.to(out_dtype or a.dtype)


def exact(given):
    return by_slices(**{n: x.double() if x.is_floating_point() else x for n, x in given.items()})


def assert_rounded_once(out, given):
    """Float32 sums of these sizes are within 1e-4."""
    rtol = torch.finfo(out.dtype).eps / 2
    torch.testing.assert_close(out.double(), exact(given), atol=2e-4, rtol=rtol)


@every_form
@pytest.mark.emulates(0)
def test_values_and_gradients(device, form):
    given = tensors(device, form)
    assert_rounded_once(assert_same_training(tv.grouped_matmul, by_slices, given)["out"], given)


@pytest.mark.parametrize("form", ["depth", "rows"])
@pytest.mark.emulates(1)
def test_a_float32_result_with_a_float32_bias_is_never_rounded(device, form):
    given = tensors(device, form)
    given["bias"] = torch.randn_like(given["bias"], dtype=torch.float32)
    out = tv.grouped_matmul(**given, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_rounded_once(out, given)


@pytest.mark.parametrize("form", ["rows", "cols"])
def test_a_float32_bias_gets_more_than_16_bits_of_gradient(device, form):
    given = tensors(device, form)
    bias = given["bias"] = given["bias"].float().requires_grad_()
    out = tv.grouped_matmul(**given, out_dtype=torch.float32)
    d_out = torch.randn_like(out)
    found, wanted = (torch.autograd.grad(x, bias, d_out.to(x))[0] for x in (out, exact(given)))
    torch.testing.assert_close(found, wanted, atol=5e-4, rtol=0)


@every_form
def test_the_operands_gradients_of_a_float32_result(form):
    ours, formula = (partial(f, out_dtype=torch.float32) for f in (tv.grouped_matmul, by_slices))
    assert_same_training(ours, formula, tensors("cpu", form))


SHAPES = {
    "rows": [(), (N,), (G, 1), (G, 1, N), (1, TOTAL, N)],
    "depth": [(N,), (M, N), (G, M, 1), (G, M, N)],
    "cols": [(M, 1), (TOTAL,), (M, TOTAL)],
    "batch": [(N,), (M, N), (G, M, 1), (G, M, N)],
}


@pytest.mark.parametrize(("form", "shape"), [(f, x) for f in SHAPES for x in SHAPES[f]], ids=str)
def test_a_bias_broadcasts(device, form, shape):
    given = tensors(device, form, shape)
    assert_rounded_once(assert_same_training(tv.grouped_matmul, by_slices, given)["out"], given)


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_float16_odd_sizes_and_a_strided_bias(device, out_dtype):
    given = tensors(device, "rows", (G, 2 * 77), n=77, k=43, dtype=torch.float16)
    given["bias"] = given["bias"][:, 1::2]
    assert_rounded_once(tv.grouped_matmul(**given, out_dtype=out_dtype), given)


@every_form
def test_one_graph_serves_every_routing(device, form):
    given = tensors(device, form)
    replay = captured(lambda: tv.grouped_matmul(**given))
    for ends in [0] * G, [TOTAL] * G, ENDS:
        given.get("offs", torch.empty(G)).copy_(torch.tensor(ends))
        assert_rounded_once(replay(), given)


@pytest.mark.kernels
def test_it_takes_one_kernel(device):
    given = tensors(device, "rows")
    assert kernels_launched(lambda: tv.grouped_matmul(**given)) == ["vidrial_grouped_matmul"]


@pytest.mark.kernels
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_offsets_that_fall_give_nan(device, form):
    assert tv.grouped_matmul(**tensors(device, form, ends=[7, 2, 3, 9, 9, 9])).isnan().all()


def test_no_nan_reaches_the_bias_from_another_group_or_from_past_the_last(device):
    given = tensors(device, "rows")
    out = tv.grouped_matmul(**given | {"bias": given["bias"].requires_grad_()})
    d_out = torch.ones_like(out)
    d_out[0] = d_out[ENDS[-1] :] = math.nan
    (d_bias,) = torch.autograd.grad(out, given["bias"], d_out)
    wanted = torch.tensor([0, math.nan, 63, 0, 137, 0]).to(d_bias)[:, None].expand(G, N)
    torch.testing.assert_close(d_bias, wanted, equal_nan=True, atol=0, rtol=0)


@pytest.mark.parametrize("form", ["rows", "cols", "batch"])
def test_with_no_depth_there_is_only_the_bias(device, form):
    given = tensors(device, form, k=0)
    assert_rounded_once(tv.grouped_matmul(**given), given)


@every_form
def test_second_and_forward_derivatives(form):
    given = tensors("cpu", form, dtype=torch.float64)
    leaves = [given.pop(name).requires_grad_() for name in ("a", "b", "bias")]

    def function(a, b, bias):
        return tv.grouped_matmul(a, b, bias=bias, **given)

    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("form", ["rows", "batch"])
def test_compiled_training(device, form):
    torch.compiler.reset()
    compiled = torch.compile(tv.grouped_matmul, fullgraph=True, backend="aot_eager")
    ours, formula = (partial(f, out_dtype=torch.float32) for f in (compiled, by_slices))
    assert_same_training(ours, formula, tensors(device, form))


def test_vmap_autocast_and_flops(device):
    given = tensors(device, "rows")
    biases = torch.stack([given["bias"], -given["bias"]])
    mapped = torch.vmap(lambda bias: tv.grouped_matmul(**given | {"bias": bias}))(biases)
    assert_rounded_once(mapped[1], given | {"bias": biases[1]})
    wide = {name: x.float() if x.is_floating_point() else x for name, x in given.items()}
    with torch.autocast(device, torch.bfloat16), FlopCounterMode(display=False) as counter:
        assert torch.equal(tv.grouped_matmul(**wide), mapped[0])
    assert counter.get_total_flops() == 2 * TOTAL * N * K


WRONG = {
    "bias must be a tensor, not float": {"bias": 1.0},
    "bias is on meta": {"bias": torch.ones(N, device="meta")},
    "bias must be the same or torch.float32, not torch.float16": {"bias": torch.ones(N).half()},
    "out_dtype must be the same or torch.float32": {"out_dtype": torch.float16},
    r"bias must broadcast .* stands for \(1, 1, 5\)": {"bias": torch.ones(5)},
    r"bias must broadcast .* stands for \(1, 1, 1, 1\)": {"bias": torch.ones(1, 1, 1, 1)},
}


@pytest.mark.parametrize("form", ["rows", "batch"])
@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments_are_named(form, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tv.grouped_matmul(**tensors("cpu", form) | WRONG[message])


def test_a_bias_for_each_token_is_not_also_one_for_each_group():
    with pytest.raises(ValueError, match="both by group and along"):
        tv.grouped_matmul(**tensors("cpu", "rows", (G, TOTAL, N)))
