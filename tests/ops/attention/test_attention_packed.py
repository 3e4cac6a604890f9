"""`tv.varlen_attention`, and SDPA on nested tensors."""

import math

import pytest
import torch
from config_checks import assert_choice_compiles_cleanly, every_pass
from devices import by_device, large
from ragged import KERNELS, assert_right, check_packed_training, integers, offsets_of, plain_packed
from support import assert_trains_alike, captured, math_sdpa, qkv

import torch_vidrial as tv
from torch_vidrial.ops.attention.kernels.forward import forward
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.tuning.guards import GuardedMemory

ROWS = [0, 201, 1, 0, 63, 64, 65, 130, 7, 0]
KEYS = [9, 259, 77, 0, 63, 129, 3, 130, 0, 0]


def tokens(device, rows, keys, size=64, heads=4, key_heads=2, **shape):
    inputs = qkv(device, 1, heads, rows, size, keys=keys, key_heads=key_heads, **shape)
    return [x[0].transpose(0, 1).contiguous() for x in inputs]


def ragged_call(device, **shape):
    """Some tokens lie before the first sequence, and some after the last."""
    inputs = tokens(device, sum(ROWS) + 75, sum(KEYS) + 9, **shape)
    return *inputs, offsets_of(ROWS, device, 5), offsets_of(KEYS, device, 2)


@pytest.mark.parametrize(("size", "dtype", "causal"), KERNELS)
@pytest.mark.gpu_cases(2)
def test_each_sequence_trains_as_if_alone(device, size, dtype, causal):
    call = ragged_call(device, size=size, dtype=dtype)
    found = check_packed_training(*call, causal=causal, return_lse=True)
    assert all(found[name].is_contiguous() for name in ("out", "d_q", "d_k", "d_v"))


@pytest.mark.emulates(0)
def test_every_feature_together(device):
    options = {"window": (70, 9), "softcap": 5.0, "dropout_p": 0.2, "return_lse": True}
    check_packed_training(*ragged_call(device), sinks=torch.randn(4, device=device), **options)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "lengths",
    [
        [300, 5, 130],
        [1, 0, 2, 40] * 9,
        *map(large, [[2100, 5, 1300], [130] * 70, [1, 0, 2, 40] * 50]),
    ],
)
@pytest.mark.gpu_cases(2)
def test_more_tiles_than_blocks(device, lengths):
    offsets, (heads, repeats) = offsets_of(lengths, device), by_device(device, (16, 200), (4, 2))
    inputs = tokens(device, sum(lengths), sum(lengths), heads=heads, key_heads=heads // 4)
    first = check_packed_training(*inputs, offsets, offsets, causal=True)["out"]
    runs = (tv.varlen_attention(*inputs, offsets, offsets, causal=True) for _ in range(repeats))
    assert not torch.stack([(out != first).any() for out in runs]).any()


def test_a_nan_stays_in_its_sequence(device):
    q, k, v, rows, keys = ragged_call(device)
    d_out = torch.randn_like(q)

    def spoil(x, offsets, garbage):
        x = x.clone()
        x[: offsets[0]] = x[offsets[5] : offsets[6]] = x[offsets[-1] :] = garbage
        return x

    def run(garbage):
        leaves = [
            spoil(x, n, garbage).requires_grad_() for x, n in ((q, rows), (k, keys), (v, keys))
        ]
        out = tv.varlen_attention(*leaves, rows, keys, causal=True)
        return out, *torch.autograd.grad(out, leaves, spoil(d_out, rows, garbage))

    for clean, dirty, n in zip(run(0), run(math.nan), (rows, rows, keys, keys), strict=True):
        assert dirty[n[5] : n[6]].isnan().all()
        dirty.detach()[n[5] : n[6]] = 0
        assert torch.equal(clean, dirty)


@pytest.mark.parametrize("offsets", [[3], [0, 0, 0], [-5, -1], [99, 1 << 30]])
def test_with_no_token_in_a_sequence_all_is_zero(device, offsets):
    leaves = [x.requires_grad_() for x in tokens(device, 40, 40)]
    offsets = integers(offsets, device)
    out, lse = tv.varlen_attention(*leaves, offsets, offsets, causal=True, return_lse=True)
    assert (lse == -math.inf).all()
    assert all((x == 0).all() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


RISING = [0, 100, 200, 250, 300]
FALLING = [[70, 20, 30, 80, 100], [0, 290, 10, 1 << 30, -7], [0, 100, 200, 300, 299]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_offsets_that_fall_raise_where_the_host_can_read_them(name, dtype):
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), integers(RISING, "cpu"))
    offsets[name] = integers(FALLING[0], "cpu")
    for training in (False, True):
        leaves = [x.requires_grad_(training) for x in tokens("cpu", 300, 300, dtype=dtype)]
        with pytest.raises(ValueError, match=f"{name} must not fall, but has 70 at index 0"):
            tv.varlen_attention(*leaves, **offsets)


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_offsets_that_fall_on_the_device_give_nan(device, lenient, dtype):
    late = [*range(0, 290, 2), 3]  # past what one warp reads at once
    pairs = [(x, RISING) for x in FALLING] + [(RISING, FALLING[0]), (late, late)]
    for pair in pairs:
        leaves = [x.requires_grad_() for x in tokens(device, 300, 300, dtype=dtype)]
        offsets = [integers(x, device) for x in pair]
        out, lse = tv.varlen_attention(*leaves, *offsets, causal=True, return_lse=True)
        assert out.isnan().all() and lse.isnan().all()
        if dtype == torch.bfloat16:
            assert all(x.isnan().all() for x in torch.autograd.grad(out.sum(), leaves))


@pytest.mark.kernels
def test_offsets_that_fall_stay_in_bounds(device):
    inputs = [x.transpose(0, 1)[None] for x in tokens(device, 300, 300)]
    offsets = integers(FALLING[1], device)
    with GuardedMemory() as memory:
        call = forward.definition.plan(Params(*inputs, True, q_offsets=offsets, kv_offsets=offsets))
    forward._choose(call, offsets.get_device(), ())(call, offsets.get_device())
    assert memory.intact()


def test_one_graph_trains_with_any_offsets(device):
    inputs = tokens(device, 400, 400)
    offsets, d_out = offsets_of([1, 0, 0], device), torch.randn_like(inputs[0])

    def step():
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = tv.varlen_attention(*leaves, offsets, offsets, causal=True)
        return out, *torch.autograd.grad(out, leaves, d_out)

    replay = captured(step)
    for lengths in ([0, 400, 0], [0, 0, 0], [63, 64, 65], [130, 1, 200]):
        offsets.copy_(offsets_of(lengths, device))
        found = replay()
        assert all(map(torch.equal, found, step()))
        sequences = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        assert_right(found[0].detach(), *inputs, plain_packed, causal=True, **sequences)


WRONG = {
    "tokens, heads, head size": lambda q, k, v, n: (q[None], k, v, n, n),
    "cu_seqlens_q must be int32 or int64": lambda q, k, v, n: (q, k, v, n.float(), n),
    "cu_seqlens_k must be a tensor": lambda q, k, v, n: (q, k, v, n, [0, 9]),
    "cu_seqlens_k is on meta": lambda q, k, v, n: (q, k, v, n, n.to("meta")),
    "one offset more than there are sequences": lambda q, k, v, n: (q, k, v, n, n[1:]),
    r"shapes \(0,\)": lambda q, k, v, n: (q, k, v, n[:0], n[:0]),
    "key has length 9, but value has length 8": lambda q, k, v, n: (q, k, v[1:], n, n),
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments_are_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        tv.varlen_attention(*WRONG[message](*tokens("cpu", 9, 9), offsets_of([9], "cpu")))


def jagged(x, offsets):
    return torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2)


def strided(x, lengths):
    return torch.nested.as_nested_tensor(list(x.split(lengths))).transpose(1, 2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("form", ["jagged", "compiled", "strided"])
def test_nested_tensors_follow_the_contract_of_sdpa(device, form):
    rows, keys = [70, 1, 130], [90, 40, 100]
    offsets = offsets_of(rows, device).long(), offsets_of(keys, device).long()
    sdpa = tv.scaled_dot_product_attention
    sdpa = torch.compile(sdpa, fullgraph=True, backend="aot_eager") if form == "compiled" else sdpa

    def ours(q, k, v):
        if form == "strided":
            inputs = strided(q, rows), strided(k, keys), strided(v, keys)
            return torch.cat(sdpa(*inputs, is_causal=True, enable_gqa=True).unbind(), 1).transpose(
                0, 1
            )
        q, k, v = jagged(q, offsets[0]), jagged(k, offsets[1]), jagged(v, offsets[1])
        out = sdpa(q, k, v, is_causal=True, enable_gqa=True)
        assert out.shape == q.shape
        return out.transpose(1, 2).values()

    def formula(q, k, v):
        sequences = zip(q.split(rows), k.split(keys), v.split(keys), strict=True)
        inputs = ([x.transpose(0, 1) for x in each] for each in sequences)
        return torch.cat(
            [math_sdpa(*x, is_causal=True, enable_gqa=True) for x in inputs], 1
        ).transpose(0, 1)

    q, k, v = tokens(device, sum(rows), sum(keys))
    assert_trains_alike(ours, formula, q=q, k=k, v=v)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_keys_and_values_must_share_their_offsets():
    q, k, v = tokens("cpu", 9, 9, key_heads=4)
    first, second = offsets_of([4, 5], "cpu"), offsets_of([5, 4], "cpu")
    with pytest.raises(ValueError, match="same tensor of offsets"):
        tv.scaled_dot_product_attention(jagged(q, first), jagged(k, first), jagged(v, second))
    with pytest.raises(ValueError, match="same lengths"):
        tv.scaled_dot_product_attention(strided(q, [4, 5]), strided(k, [4, 5]), strided(v, [5, 4]))


@pytest.mark.parametrize(("size", "causal"), [(64, True), (128, False)])
@every_pass
@pytest.mark.sampled(0)
def test_packed_configs_compile_cleanly(size, causal, kernel, of):
    assert_choice_compiles_cleanly(kernel, head_size=size, causal=causal, packed=True, **of)
