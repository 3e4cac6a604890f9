"""Power Retention's state: its format, carrying it over, and the decode step."""

import io
import math

import pytest
import torch
from devices import by_device, on_kernels
from retention_formula import assert_close, check_training, quadratic, state_of, tokens, trained
from support import captured, kernels_launched

import torch_vidrial as tv


def size_on(device):
    return 64 if on_kernels(device) else 16


def part(tensors, start, stop):
    return [x[:, start:stop] for x in tensors]


def test_the_stored_format(device):
    """Users keep states on disk, so these numbers hold for every release."""
    k, v = torch.zeros(2, 1, 2, 1, 64, device=device, dtype=torch.bfloat16)
    k[0, :, 0, [0, 1, 9]] = torch.tensor([[2, 3, 5], [1, 0, -1]]).to(k)
    v[0, :, 0, 4] = torch.tensor([7, 10]).to(v)
    log_g = torch.full((1, 2, 1), math.log(0.5), device=device)
    expected = tv.power_retention_state(1, 1, 64, device=device)
    assert (expected.shape, expected.dtype) == ((1, 1, 2080, 65), torch.float32)
    stepped = expected.clone()
    rows = [0, 1, 2, 45, 46, 54]  # (0, 0), (0, 1), (1, 1), (0, 9), (1, 9), (9, 9)
    expected[0, 0, rows, 4] = torch.tensor([24, 21, 31.5, 25, 52.5, 97.5], device=device)
    expected[0, 0, rows, 64] = torch.tensor([3, 3, 4.5, 4, 7.5, 13.5], device=device)

    torch.testing.assert_close(
        tv.power_retention(k, k, v, log_g, return_final_state=True)[1], expected
    )
    for t in range(2):
        tv.power_retention_step(*part((k, k, v, log_g), t, t + 1), state=stepped)
    torch.testing.assert_close(stepped, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.emulates(0)
def test_gradients_reach_both_states(device, dtype):
    q, k, v, log_g = tokens(device, 300, size_on(device), dtype=dtype)
    state = state_of(k[:, :40], v[:, :40]).float()
    for chunk_size in (None, 128):
        check_training(q, k, v, log_g, state, chunk_size=chunk_size, return_final_state=True)


def in_two_parts(q, k, v, log_g, split):
    given, options = (q, k, v, log_g), {"chunk_size": 128, "return_final_state": True}
    first, state = tv.power_retention(*part(given, 0, split), **options)
    second, state = tv.power_retention(*part(given, split, None), initial_state=state, **options)
    return torch.cat([first, second], 1), state


@pytest.mark.parametrize("split", [0, 1, 2, 17, 64, 129, 200, 299, 300])
@pytest.mark.emulates(0)
def test_two_parts_equal_the_whole(device, split):
    given = tokens(device, 300, size_on(device))
    actual = trained(in_two_parts, *given, split=split)
    for name, exact in trained(quadratic, *given, wide=True, return_final_state=True).items():
        assert_close(actual[name], exact, name=name)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_no_row_is_far_off_when_a_state_holds_few_keys(dtype):
    given = tokens("cuda", 200, batch=400, dtype=dtype)
    log_g, sequences = given[3], torch.arange(300)
    log_g[sequences, 149 - sequences % 3] = -math.inf
    log_g[300:] = -4
    exact = quadratic(*given)
    assert_close(in_two_parts(*given, 150)[0], exact)
    state = tv.power_retention(*part(given, 0, 150), return_final_state=True)[1]
    assert_close(tv.power_retention_step(*part(given, 150, 151), state=state), exact[:, 150:151])


@pytest.mark.emulates(0)
def test_a_saved_state_goes_on_anywhere(device):
    given = tokens(device, 100)
    file = io.BytesIO()
    torch.save(tv.power_retention(*part(given, 0, 70), return_final_state=True)[1], file)
    state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    before = state.clone()
    out = tv.power_retention(*(x.cpu() for x in part(given, 70, None)), initial_state=state)
    assert_close(out, quadratic(*given)[:, 70:].cpu())
    assert torch.equal(state, before)


@pytest.mark.parametrize("prefill", [0, 1, 150])
@pytest.mark.emulates(0)
def test_prefill_and_steps_from_one_graph_equal_the_whole(device, prefill):
    given = tokens(device, prefill + 30, size_on(device))
    given[3][0, prefill + 9] = -math.inf
    token = [x.clone() for x in part(given, 0, 1)]
    state = tv.power_retention_state(2, 2, size_on(device), device=device)
    step = captured(lambda: tv.power_retention_step(*token, state=state))

    first, prefilled = tv.power_retention(*part(given, 0, prefill), return_final_state=True)
    state.copy_(prefilled)
    outputs = [first]
    for t in range(prefill, prefill + 30):
        for to, x in zip(token, part(given, t, t + 1), strict=True):
            to.copy_(x)
        outputs.append(step().clone())
    out, final = quadratic(*given, return_final_state=True)
    assert_close(torch.cat(outputs, 1), out)
    assert_close(state, final, name="state")


def check_step(q, k, v, log_g, state):
    out, final = quadratic(q, k, v, log_g, initial_state=state, return_final_state=True)
    assert_close(tv.power_retention_step(q, k, v, log_g, state=state), out)
    assert_close(state, final, limit=1e-6, name="state")


@pytest.mark.kernels
@pytest.mark.parametrize(("batch", "heads", "key_heads"), [(1, 1, 1), (3, 20, 1)])
def test_steps_of_other_shapes(device, batch, heads, key_heads):
    given = tokens(device, 9, batch=batch, heads=heads, key_heads=key_heads)
    state = state_of(*part(given[1:], 0, 8)).float()
    check_step(*part(given, 8, 9), state)
    check_step(*part(given[:3], 0, 1), None, state)


@pytest.mark.kernels
@pytest.mark.emulates(0)
def test_a_step_with_one_block_for_each_state(device):
    given = tokens(device, 9)
    token, state = part(given, 8, 9), state_of(*part(given[1:], 0, 8)).float()
    out, final = quadratic(*token, initial_state=state, return_final_state=True)
    count = by_device(device, 520, 20)
    *many, states = (torch.cat([x] * count) for x in (*token, state))
    assert_close(tv.power_retention_step(*many, state=states), torch.cat([out] * count))
    assert_close(states[-2:], final, limit=1e-6, name="state")


def test_a_step_updates_a_view_in_place(device):
    size = size_on(device)
    given = tokens(device, 9, size)
    state = state_of(*part(given[1:], 0, 8)).float()
    pool = torch.cat([state, state], 0)
    misaligned = state.new_empty(state.numel() + 1)[1:].view(state.shape).copy_(state)
    for view in pool[::2].copy_(state), state.mT.contiguous().mT, misaligned:
        check_step(*part(given, 8, 9), view)
    assert torch.equal(pool[1], state[1])


@pytest.mark.kernels
def test_a_step_is_one_kernel(device):
    token, state = tokens(device, 1), tv.power_retention_state(2, 2, 64, device=device)
    launched = kernels_launched(lambda: tv.power_retention_step(*token, state=state))
    assert launched == ["vidrial_power_retention_step"]


def test_a_bad_step_leaves_the_state_alone(device):
    given, state = tokens(device, 2), tv.power_retention_state(2, 2, 64, device=device)
    q, k, v, log_g = part(given, 0, 1)
    with pytest.raises(ValueError, match="a step takes one token"):
        tv.power_retention_step(*given, state=state)
    with pytest.raises(ValueError, match="state must be"):
        tv.power_retention_step(q, k, v, log_g, state=state[:, :1])
    with pytest.raises(ValueError, match="expanded"):
        tv.power_retention_step(q, k, v, log_g, state=state[:1].expand_as(state))
    with pytest.raises(NotImplementedError, match="forward only"):
        tv.power_retention_step(q.clone().requires_grad_(), k, v, log_g, state=state)
    assert not state.any()
    with pytest.raises(ValueError, match="key_heads cannot be negative"):
        tv.power_retention_state(1, -1, 64)


def test_a_step_invalidates_a_state_that_a_backward_needs(device):
    q, k, v, log_g = tokens(device, 1)
    state = tv.power_retention_state(2, 2, 64, device=device)
    out = tv.power_retention(q.clone().requires_grad_(), k, v, log_g, initial_state=state)
    tv.power_retention_step(q, k, v, log_g, state=state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
