"""tv.causal_conv1d_update continues tv.causal_conv1d, and keeps its state as the package does."""

import functools

import pytest
import torch
import torch.nn.functional as F
from test_causal_conv1d import formula, inputs

import torch_vidrial as tv

step = functools.partial(tv.causal_conv1d_update, activation="silu")


def assert_continues(out, x, weight, bias):
    exact = formula(x.double(), weight, bias, "silu")[..., x.shape[2] - out.shape[2] :]
    tv.testing.assert_accurate(out, exact=exact, plain=exact.to(x.dtype))


@pytest.mark.parametrize("circular", [False, True])
@pytest.mark.parametrize("size", [3, 4, 9])
@pytest.mark.emulates(None)
def test_tokens_one_or_several_at_a_time(device, size, circular):
    x, weight, bias = inputs(device, length=20).values()
    state, outs = x.new_zeros(2, size, 24).mT, []
    start = torch.tensor([0, 5], device=device, dtype=torch.int32)
    for begin, end in (0, 1), (1, 3), (3, 3), (3, 4), (4, 19), (19, 20):
        tokens = x[..., begin] if end == begin + 1 else x[..., begin:end]
        out = step(tokens, state, weight, bias, cache_seqlens=start + begin if circular else None)
        assert out.shape == tokens.shape
        outs.append(out.reshape(2, 24, end - begin))
        for row, newest in enumerate(F.pad(x[..., :end], (size, 0))[..., -size:]):
            assert torch.equal(state[row], newest.roll((5 * row + end) * circular, 1))
    assert_continues(torch.cat(outs, 2), x, weight, bias)


def test_indices_pick_the_states(device):
    x, weight, bias = inputs(device, batch=4, length=5).values()
    states = torch.randn(6, 24, 4, device=device).to(x.dtype)
    states[[5, 2]] = x[[0, 2], :, :4]
    expected = states.clone()
    expected[[5, 2]] = x[[0, 2], :, 1:]
    indices = torch.tensor([5, -1, 2, 6], device=device)
    out = step(x[..., 4:], states, weight, bias, conv_state_indices=indices)
    assert_continues(out[[0, 2]], x[[0, 2]], weight, bias)
    assert torch.equal(states, expected) and not out[1].any() and out[3].isnan().all()


@pytest.mark.parametrize("circular", [False, True])
@pytest.mark.gpu_cases(0)
def test_a_width_of_one_needs_no_state(device, circular):
    x, weight, bias = inputs(device, length=2, width=1).values()
    cached = torch.tensor([3, 4], device=device) if circular else None
    assert_continues(
        step(x, x.new_empty(2, 24, 0), weight, bias, cache_seqlens=cached), x, weight, bias
    )


@pytest.mark.parametrize("how", ["compiled", "autocast", "tuned"])
@pytest.mark.emulates(3)
def test_each_call_updates_the_state_once(device, how, no_records):
    x, weight, bias = inputs(device, length=6).values()
    state, run = x[..., :4].clone(), step
    if how == "compiled":
        run = torch.compile(step, backend="aot_eager", fullgraph=True)
    elif how == "autocast":
        weight, run = weight.float(), torch.autocast(device, torch.bfloat16)(step)
    else:
        run = tv.autotune()(step)
    for t in 4, 5:
        version = state._version
        assert_continues(run(x[..., t : t + 1], state, weight, bias), x[..., : t + 1], weight, bias)
        assert torch.equal(state, x[..., t - 3 : t + 1]) and state._version > version


@pytest.mark.gpu
def test_a_graph_generates():
    x, weight, bias = inputs("cuda", length=7).values()
    token, state, graph = x[..., 0].clone(), x.new_zeros(2, 24, 3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(token, state, weight, bias)
    for t in range(7):
        token.copy_(x[..., t])
        graph.replay()
        assert_continues(out[..., None], x[..., : t + 1], weight, bias)


def test_it_is_forward_only(device):
    x, weight, bias = inputs(device, length=1).values()
    state, weight = x.new_zeros(2, 24, 3), torch.nn.Parameter(weight)
    with torch.no_grad():
        step(x, state, weight, bias)
    before = state.clone()
    with pytest.raises(RuntimeError, match="forward only"):
        step(x, state, weight, bias)
    assert torch.equal(state, before)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"conv_state": torch.zeros(2, 3, 2)}, "3 or more"),
        ({"conv_state": torch.zeros(2, 4, 3)}, "conv_state must be"),
        ({"conv_state": torch.zeros(5, 3, 3)}, "pass conv_state_indices"),
        ({"conv_state": torch.zeros(3, 3).expand(2, 3, 3)}, "cannot be expanded"),
        ({"cache_seqlens": torch.tensor([1])}, r"cache_seqlens must be \(2,\)"),
        ({"conv_state_indices": torch.zeros(2)}, "int32 or int64"),
    ],
)
def test_bad_arguments(change, words):
    given = {"x": torch.ones(2, 3), "conv_state": torch.zeros(2, 3, 3), "weight": torch.ones(3, 4)}
    with pytest.raises((TypeError, ValueError), match=words):
        step(**given | change)
