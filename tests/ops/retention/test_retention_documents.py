"""A gate of -inf starts a new sequence, whatever came before it."""

import itertools
import math

import pytest
import torch
from devices import on_kernels
from processes import assert_same, on_ranks
from retention_formula import PLACES, assert_close, place_of, quadratic, state_of, tokens

import torch_vidrial as tv

pytestmark = pytest.mark.emulates(0)
BF16, FP16 = torch.bfloat16, torch.float16
LENGTH = 300
# At and around the edges of tiles, of the keys' chunks of 128, and of the last 16 tokens.
STARTS = 0, 5, 63, 64, 101, 128, 191, 192, 250, 284, 291
HOLDERS = "q", "k", "v", "log_g", "initial_state", "d_out", "all"


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    return place_of(request.param, monkeypatch)


def sequences(place, batch, dtype=BF16, length=LENGTH):
    found = tokens(place[0], length, place[1], batch=batch, heads=2, key_heads=1, dtype=dtype)
    given = dict(zip(("q", "k", "v", "log_g"), found, strict=True))
    state = state_of(given["k"][:, :20], given["v"][:, :20]).float()
    return given | {"initial_state": state, "d_out": torch.randn_like(given["q"])}


def trained(function, d_out, **inputs):
    leaves = {n: x.detach().requires_grad_() for n, x in inputs.items() if torch.is_tensor(x)}
    results = function(**inputs | leaves, return_final_state="initial_state" in leaves)
    results = [results] if torch.is_tensor(results) else results
    upstream = [d_out, *(torch.full_like(state, 2**-12) for state in results[1:])]
    gradients = torch.autograd.grad(results, list(leaves.values()), upstream)
    names = ["out", "state"][: len(results)] + [f"d_{name}" for name in leaves]
    return dict(zip(names, (x.detach() for x in (*results, *gradients)), strict=True))


def restarted(place, values, dtype=BF16):
    """Sequences with one closed gate each, copies with `values` before it, and the later tokens."""
    cases = list(itertools.product(HOLDERS, STARTS, values))
    cases = cases if place[0] == "cuda" else cases[::13]
    clean = sequences(place, len(cases), dtype)
    later = torch.ones(len(cases), LENGTH, dtype=torch.bool, device=place[0])
    for row, (_, start, _) in enumerate(cases):
        clean["log_g"][row, start], later[row, :start] = -math.inf, False
    dirty = {name: x.clone() for name, x in clean.items()}
    for row, (holder, start, value) in enumerate(cases):
        for name in dirty if holder == "all" else [holder]:
            dirty[name][row, : None if name == "initial_state" else start] = value
    return clean, dirty, later


def assert_later_tokens_agree(actual, exact, later):
    for name, x in exact.items():
        if name == "state":
            assert_close(actual[name], x, name=name)
        elif name != "d_initial_state":
            assert_close(actual[name][later], x[later], name=name)


@pytest.mark.parametrize(
    ("dtype", "options"), [(BF16, {"chunk_size": 128}), (FP16, {}), (BF16, {"deg": 4})], ids=str
)
@pytest.mark.gpu_cases(1)
def test_nan_and_inf_stay_behind_a_closed_gate(place, dtype, options):
    clean, dirty, later = restarted(place, (math.nan, math.inf), dtype)
    deg = options.get("deg", 2)
    if deg != 2:
        del clean["initial_state"], dirty["initial_state"]
    exact = trained(quadratic, **{name: x.double() for name, x in clean.items()}, deg=deg)
    assert_later_tokens_agree(trained(tv.power_retention, **dirty, **options), exact, later)


def test_numbers_that_overflow_stay_behind_a_closed_gate(place):
    clean, dirty, later = restarted(place, (-3e38, -1e15))
    del clean["d_out"], dirty["d_out"]
    out, state = tv.power_retention(**dirty, chunk_size=128, return_final_state=True)
    exact = dict(zip(("out", "state"), quadratic(**clean, return_final_state=True), strict=True))
    assert_later_tokens_agree({"out": out, "state": state}, exact, later)


@pytest.mark.parametrize("length", [1, 16, 17])
def test_a_short_prefill_restarts_a_state(place, length):
    given = sequences(place, 2, length=length)
    del given["d_out"]
    given["log_g"][0, 0] = given["log_g"][1, -1] = -math.inf
    exact = quadratic(**given, return_final_state=True)
    given["initial_state"].fill_(math.nan)
    out, state = tv.power_retention(**given, return_final_state=True)
    assert_close(out[0], exact[0][0])
    assert_close(out[1, -1], exact[0][1, -1])
    assert_close(state, exact[1], name="state")
    assert out[1, :-1].isnan().all()


@pytest.mark.emulates(0)
def test_a_nan_shows_in_its_own_document_alone(place):
    given = sequences(place, 8)
    del given["initial_state"]
    given["log_g"][:, [40, 260]] = -math.inf
    exact = quadratic(*(given[name] for name in ("q", "k", "v", "log_g")))
    reached = torch.zeros(8, LENGTH, dtype=torch.bool, device=place[0])
    for row, (name, at) in enumerate(itertools.product(("q", "k", "v", "log_g"), (50, 63))):
        given[name][row, at] = math.nan
        reached[row, at : at + 1 if name == "q" else 260] = True
    found = trained(tv.power_retention, **given, chunk_size=128)
    assert found["out"][reached].isnan().all() and found["d_q"][reached].isnan().all()
    assert all(found[name][:, 41:51].isnan().all() for name in ("d_k", "d_log_g"))
    assert_close(found["out"][~reached], exact[~reached])


def test_a_nan_reaches_the_final_state(place):
    given = sequences(place, 7)
    del given["d_out"]
    for row, (name, at) in enumerate(itertools.product(("k", "v", "log_g"), (63, 290))):
        given[name][row, at] = math.nan
    given["initial_state"][6] = math.nan
    state = tv.power_retention(**given, chunk_size=128, return_final_state=True)[1]
    assert state[..., :-1].isnan().all()


@pytest.mark.parametrize("value", [math.nan, math.inf, -3e38])
@pytest.mark.emulates(1)
def test_a_step_restarts_a_state(device, value):
    q, k, v, log_g = tokens(device, 1, 64 if on_kernels(device) else 8)
    log_g[0] = -math.inf
    state = torch.full_like(state_of(k, v), math.nan, dtype=torch.float32)
    state[0] = value
    out = tv.power_retention_step(q, k, v, log_g, state=state)
    assert_close(out[0], v[0].repeat_interleave(2, 1))
    assert_close(state[0], state_of(k, v)[0], limit=1e-6, name="state")
    assert out[1].isnan().all() and state[1].isnan().all()


@torch.no_grad()
@pytest.mark.parametrize("gate", [True, False])
def test_the_layer_restarts(device, gate):
    size, dtype = (64, BF16) if on_kernels(device) else (8, torch.float32)
    options = {"key_heads": 2, "head_size": size, "device": device, "dtype": dtype}
    layer = tv.nn.PowerRetention(48, 4, gate=gate, **options)
    x = torch.randn(2, 70, 48, device=device, dtype=dtype)
    starts = torch.arange(70, device=device).expand(2, -1) == 30
    x[:, :30], state = math.nan, layer.empty_state(2).fill_(math.inf)
    alone = layer(x[:, 30:])
    assert_close(layer(x, document_starts=starts, initial_state=state)[:, 30:], alone)
    first = layer.step(x[:, 30:31], state=state, document_starts=starts[:, 30:31])
    assert_close(torch.cat([first, layer.step(x[:, 31:32], state=state)], 1), alone[:, :2])


@on_ranks(2)
def test_a_split_sequence_restarts(mesh):
    given = {name: x.double() for name, x in sequences(("cpu", 4), 2, length=24).items()}
    given["log_g"][:, 8] = -math.inf
    exact = trained(quadratic, **given)
    for name, x in given.items():
        x[:, : None if name == "initial_state" else 8] = math.nan
    for layout in ("zigzag", "contiguous"):
        context = tv.distributed.ContextParallel(mesh, layout=layout)
        own = {n: x if n == "initial_state" else context.shard(x, 1) for n, x in given.items()}
        found = trained(context.power_retention, **own, strategy="state")
        assert_same(found["state"], exact["state"])
        assert_same(context.unshard(found["out"], 1)[:, 8:], exact["out"][:, 8:])
        assert_same(context.unshard(found["d_q"], 1)[:, 8:], exact["d_q"][:, 8:])
        for name in ("d_k", "d_v", "d_log_g"):  # which count every rank's copy of the state
            assert context.unshard(found[name], 1)[:, 8:].isfinite().all()
