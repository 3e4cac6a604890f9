"""tv.power_retention against its definition in float64."""

import math

import pytest
import torch
import torch.utils.flop_counter
from devices import by_device, large, on_kernels
from retention_formula import (
    PLACES,
    assert_close,
    check_training,
    place_of,
    plain,
    quadratic,
    relative_error,
    state_of,
    tokens,
    trained,
)
from support import LAYOUTS, kernels_launched, peak_bytes

import torch_vidrial as tv
from torch_vidrial.ops.retention import reference

pytestmark = pytest.mark.emulates(0)
BF16, FP16 = torch.bfloat16, torch.float16
both_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    return place_of(request.param, monkeypatch)


def inputs(place, length=420, **options):
    return list(tokens(place[0], length, place[1], **options))


def state_after(place, length, **options):
    return state_of(*inputs(place, length, **options)[1:]).float()


@pytest.mark.parametrize("deg", [2, 4, 10])
def test_the_reference_is_the_formula(deg):
    q, k, v, log_g = tokens("cpu", 600, 7, value_size=5, dtype=torch.float64)
    log_g = log_g.double()
    log_g[0, 255], log_g[1, 256] = -math.inf, -math.inf
    check_training(q, k, v, log_g, deg=deg, limit=1e-9)
    if deg == 2:
        state = state_of(k[:, :9], v[:, :9])
        check_training(q, k, v, log_g, state, return_final_state=True, limit=1e-9)


def test_the_reference_is_that_of_the_retention_package():
    theirs = pytest.importorskip("retention.reference").power_retention
    q, k, v, log_g = tokens("cpu", 256, 32, heads=2, dtype=torch.float32)
    out = tv.power_retention(q, k, v, log_g)
    assert relative_error(out, theirs(q, k, v, log_g, deg=2, chunk_size=None)) < 1e-4


def test_the_references_work_is_linear():
    def operations(length):
        with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
            reference.retention(*tokens("meta", length, 16), None, 2)
        return counter.get_total_flops()

    assert operations(4096) == 4 * operations(1024) > 0


@both_dtypes
@pytest.mark.parametrize("chunk_size", [None, 128, 200])
def test_output_and_gradients(place, dtype, chunk_size):
    check_training(*inputs(place, dtype=dtype), chunk_size=chunk_size)


@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "value_size", "dtype"), [(32, 32, FP16), (128, 128, BF16), (128, 32, BF16)], ids=str
)
@pytest.mark.gpu_cases(1)
def test_other_sizes(device, size, value_size, dtype):
    q, k, v, log_g = tokens(
        device,
        by_device(device, 900, 400),
        size,
        batch=by_device(device, 2, 1),
        value_size=value_size,
        dtype=dtype,
    )
    state = state_of(k[:, :30], v[:, :30]).float()
    found = check_training(q, k, v, log_g, state, chunk_size=384, return_final_state=True)
    token = [x[:, :1] for x in (q, k, v, log_g)]
    exact = quadratic(*token, initial_state=found["state"])
    assert_close(tv.power_retention_step(*token, state=found["state"]), exact)


@pytest.mark.kernels
def test_lengths_around_the_edges_of_tiles_and_chunks(device):
    edges = 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 257, 449, 1025
    lengths, batch = by_device(device, (edges, 3), (edges[::3], 1))
    for length in lengths:
        for chunk_size in (128, 384):
            given = tokens(device, length, batch=batch)
            check_training(*given, chunk_size=chunk_size)
            state = state_after((device, 64), 20, batch=batch)
            check_training(*given, state, chunk_size=chunk_size, return_final_state=True)


@pytest.mark.kernels
@pytest.mark.parametrize(("batch", "heads", "key_heads"), [(1, 1, 1), (1, 7, 1), large(37, 10, 5)])
def test_head_counts(device, batch, heads, key_heads):
    given = tokens(device, 300, batch=batch, heads=heads, key_heads=key_heads)
    check_training(*given, chunk_size=128, return_final_state=True)


@pytest.mark.gpu
def test_the_form_that_is_chosen_for_a_long_sequence():
    given = tokens("cuda", 5500, batch=1, heads=2, key_heads=1, memory=3000)
    check_training(*given)
    assert "vidrial_retention_far" in kernels_launched(lambda: tv.power_retention(*given))


def test_without_gates(place):
    check_training(*inputs(place)[:3], chunk_size=128)


def test_gates_of_any_float_dtype(place):
    q, k, v, log_g = inputs(place)
    assert check_training(q, k, v, log_g.bfloat16(), chunk_size=128)["d_log_g"].dtype == BF16


@pytest.mark.parametrize(("deg", "dtype"), [(4, BF16), (14, FP16)], ids=str)
@pytest.mark.gpu_cases(1)
def test_higher_degrees_stay_in_range(device, deg, dtype):
    q, k, v, log_g = tokens(device, 420, dtype=dtype)
    check_training(q * 50, k * 50, v, log_g, deg=deg)


@both_dtypes
def test_a_closed_gate_starts_a_document(place, dtype):
    q, k, v, log_g = inputs(place, 520, dtype=dtype)
    starts = [0, 62, 63, 127, 191, 192, 255, 256, 257, 319, 383, 510]
    log_g[0, starts], log_g[1, starts[::3]] = -math.inf, torch.finfo(torch.float32).min
    found = check_training(q, k, v, log_g, chunk_size=128)
    assert torch.equal(found["out"][0, starts], v[0, starts].repeat_interleave(2, 1))
    assert not found["d_log_g"][0, starts].any()

    v[0, :319], k[0, :319] = 1000, -7
    changed = tv.power_retention(q, k, v, log_g, chunk_size=128)
    assert_close(changed[0, 319:], found["out"][0, 319:], limit=1e-3)


@pytest.mark.gpu
def test_no_row_is_far_off_wherever_a_document_starts():
    q, k, v, log_g = tokens("cuda", 400, batch=140)
    sequences = torch.arange(140)
    log_g[sequences, sequences + 150] = -math.inf
    assert_close(tv.power_retention(q, k, v, log_g, chunk_size=128), quadratic(q, k, v, log_g))


@both_dtypes
@pytest.mark.parametrize("memory", [0.1, 3])
def test_strong_decay(place, dtype, memory):
    check_training(*inputs(place, dtype=dtype, memory=memory), chunk_size=128)


@both_dtypes
@pytest.mark.parametrize("scale", [0.01, 200])
def test_the_scale_of_q_and_k_cancels(device, dtype, scale):
    q, k, v, log_g = tokens(device, 420, 64 if on_kernels(device) else 16, dtype=dtype)
    check_training(q * scale, k * scale, v, log_g, chunk_size=128)


OFFSETS = {
    "four": lambda positions: 4,
    "thirty": lambda positions: 30,
    "drifting": lambda positions: 4 + positions / 100,
    "by document": lambda positions: torch.where(positions < 150, -20, 8),
}


@pytest.mark.parametrize("with_states", [False, True])
@pytest.mark.parametrize("offset", OFFSETS)
def test_an_offset_of_the_values_costs_no_accuracy(place, offset, with_states):
    q, k, v, log_g = inputs(place, 520, batch=1)
    v = (v + OFFSETS[offset](torch.arange(520, device=v.device)[:, None, None])).to(BF16)
    if offset == "by document":
        log_g[:, 150] = -30
    given = [q, k, v, log_g, state_of(k[:, :40], v[:, :40]).float()][: 4 + with_states]
    options = {"return_final_state": with_states}
    actual = trained(tv.power_retention, *given, chunk_size=128, **options)
    rounded = trained(plain, *given, **options)
    for name, exact in trained(quadratic, *given, wide=True, **options).items():
        assert_close(actual[name], exact, 0.01, name)
        tv.testing.assert_accurate(actual[name], exact=exact, plain=rounded[name], inputs=[v])


@pytest.mark.parametrize("chunk_size", [None, 128])
def test_no_later_token_changes_a_bit_of_the_output(place, chunk_size):
    given = inputs(place)
    out = tv.power_retention(*given, chunk_size=chunk_size)
    for first in (300, 193, 129, 3):
        for x in given:
            x[:, first:] = -x[:, first:].abs() - 9
        changed = tv.power_retention(*given, chunk_size=chunk_size)
        assert torch.equal(changed[:, :first], out[:, :first])


def test_a_row_with_no_weight_is_zero(place):
    q, k, v, log_g = inputs(place)
    q[:, [5, 300]], k[1, :200] = 0, 0
    found = check_training(q, k, v, log_g, chunk_size=128)
    assert not found["out"][:, [5, 300]].any() and not found["out"][1, :200].any()


@pytest.mark.gpu
def test_a_long_float16_sequence_does_not_overflow():
    q, k, v, _ = tokens("cuda", 300_000, batch=1, heads=1, key_heads=1, dtype=FP16)
    q, k, v = q * 30, k * 30, v + 1
    found = trained(tv.power_retention, q, k, v)
    assert all(x.isfinite().all() for x in found.values())
    exact = reference.retention(q.double(), k.double(), v.double(), None, None, 2)[0]
    assert_close(found["out"], exact)


@pytest.mark.gpu
def test_the_gates_gradient_does_not_drift_along_a_sequence():
    def formula(q, k, v, log_g):
        return reference.retention(q, k, v, log_g, None, 2)[0]

    given = tokens("cuda", 65_536, batch=1, heads=1, key_heads=1, memory=100)
    actual, exact = trained(tv.power_retention, *given), trained(formula, *given, wide=True)
    for name in exact:
        assert_close(actual[name], exact[name], name=name)


@pytest.mark.parametrize("wanted", ["q", "k", "v", "log_g", "initial_state"])
def test_one_gradient_alone(place, wanted):
    given = dict(zip(("q", "k", "v", "log_g"), inputs(place, 300), strict=True))
    given["initial_state"] = state_after(place, 20)
    every = trained(tv.power_retention, **given, chunk_size=128)
    given[wanted].requires_grad_()
    out = tv.power_retention(**given, chunk_size=128)
    torch.manual_seed(2)
    out.backward(torch.randn(out.shape, device=out.device).bfloat16())
    assert torch.equal(given[wanted].grad, every[f"d_{wanted}"])


@pytest.mark.kernels
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    q, k, v, log_g = tokens(device, 300)
    laid_out = [LAYOUTS[layout](x) for x in (q, k, v, state_after((device, 64), 20))]
    laid_out.insert(3, log_g.mT.contiguous().mT)
    options = {"chunk_size": 128, "return_final_state": True}
    actual = trained(tv.power_retention, *laid_out, **options)
    dense = trained(
        tv.power_retention, *(x.resolve_neg().contiguous() for x in laid_out), **options
    )
    assert all(torch.equal(actual[name], dense[name]) for name in dense)


@pytest.mark.kernels
def test_results_repeat_to_the_bit(device):
    length, batch, repeats = by_device(device, (6000, 3, 10), (200, 1, 2))
    given = tokens(device, length, batch=batch, heads=8, key_heads=4)
    first = trained(tv.power_retention, *given, return_final_state=True)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [
            trained(tv.power_retention, *given, return_final_state=True) for _ in range(repeats)
        ]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(run[name], runs[0][name]) for run in runs for name in first)
    assert all(relative_error(runs[0][name], first[name]) < 1e-6 for name in first)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    q, k, v, log_g = tokens("cuda", 1000, batch=1, heads=4, key_heads=1)
    many = [x.expand(8500, *x.shape[1:]) for x in (q, k, v, log_g)]
    out = tv.power_retention(*many, chunk_size=768)
    assert out.numel() > 1 << 31
    assert torch.equal(out[-1:], tv.power_retention(q, k, v, log_g, chunk_size=768))


@pytest.mark.gpu
def test_memory_is_linear():
    def per_token(length):
        given = tokens("cuda", length, batch=1)
        return peak_bytes(lambda: trained(tv.power_retention, *given)) / length

    assert per_token(1 << 18) < 1.02 * per_token(1 << 15)


@pytest.mark.parametrize("shape", [(0, 9, 4, 2), (2, 0, 4, 2), (2, 9, 0, 0)], ids=str)
def test_empty_inputs(device, shape):
    batch, length, heads, key_heads = shape
    given = tokens(device, length, batch=batch, heads=heads, key_heads=key_heads)
    state = tv.power_retention_state(batch, key_heads, 64, device=device) + 1
    found = trained(tv.power_retention, *given, state, return_final_state=True)
    assert found["out"].shape == given[0].shape and torch.equal(found["state"], state)
    assert found["d_k"].shape == given[1].shape


Q, K, V, LOG_G = tokens("meta", 10)
STATE = tv.power_retention_state(2, 2, 64, device="meta")


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": Q[0]}, ValueError, "q must be"),
        ({"q": Q[:, :, :3]}, ValueError, "q's 3 heads"),
        ({"k": K[:, :9]}, ValueError, "q and k"),
        ({"v": V[:, :, :1]}, ValueError, "k and v"),
        ({"v": V.half()}, TypeError, "one floating-point dtype"),
        ({"v": torch.ones(V.shape, dtype=BF16)}, ValueError, "v is on cpu"),
        ({"log_g": Q[..., 0]}, ValueError, "log_g must be"),
        ({"log_g": LOG_G.bool()}, TypeError, "log_g must be floating"),
        ({"log_g": 0.5}, TypeError, "log_g must be a tensor"),
        ({"deg": 3}, ValueError, "deg must be"),
        ({"deg": 0}, ValueError, "deg must be"),
        ({"deg": 2.0}, ValueError, "deg must be"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be"),
        ({"deg": 4, "chunk_size": 128}, ValueError, "chunk_size needs deg=2"),
        ({"deg": 4, "return_final_state": True}, ValueError, "return_final_state needs"),
        ({"initial_state": STATE.bfloat16()}, TypeError, "initial_state must be torch.float32"),
        ({"initial_state": STATE[:1]}, ValueError, "initial_state must be"),
    ],
)
def test_bad_arguments_are_named(changes, error, words):
    with pytest.raises(error, match=words):
        tv.power_retention(**({"q": Q, "k": K, "v": V, "log_g": LOG_G} | changes))
