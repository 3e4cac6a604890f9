"""Attention for up to 16 queries, whose keys are split among the blocks."""

import math
import random

import pytest
import torch
from config_checks import assert_every_setting_is_right, planned
from devices import by_device
from ragged import assert_right, check_inference, filled_past, integers
from support import HOPPER, LAYOUTS, captured, check_sdpa, kernels_launched, qkv

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.ops.attention.kernels import decode_configs, key_mask
from torch_vidrial.ops.attention.kernels.decode import decode
from torch_vidrial.tuning import selection
from torch_vidrial.tuning.timing import Race

gpu = pytest.mark.gpu
KEYS = [3000, 0, 1, 127, 128, 129, 1500]


def ragged_call(device, heads=8, key_heads=2, rows=1, size=128, **shape):
    inputs = qkv(device, len(KEYS), heads, rows, size, keys=max(KEYS), key_heads=key_heads, **shape)
    return inputs, integers(KEYS, device)


@pytest.mark.parametrize(
    ("heads", "key_heads", "rows"),
    [(8, 2, 1), (3, 3, 1), (10, 2, 3), (7, 1, 16), (71, 1, 1), (2, 2, 16)],
)
def test_any_grouping(device, heads, key_heads, rows):
    inputs, lengths = ragged_call(device, heads, key_heads, rows)
    check_inference(*inputs, causal=True, kv_lengths=lengths)


@pytest.mark.parametrize(
    ("size", "value_size", "dtype"),
    [
        (64, 64, torch.float16),
        (256, 256, torch.bfloat16),
        (192, 128, torch.bfloat16),
        (7, 77, torch.bfloat16),
    ],
)
def test_head_sizes(device, size, value_size, dtype):
    inputs, lengths = ragged_call(device, rows=2, size=size, value_size=value_size, dtype=dtype)
    check_inference(*inputs, kv_lengths=lengths)


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (256, 256), (7, 77)])
def test_float32(device, size, value_size):
    inputs, lengths = ragged_call(
        device, rows=2, size=size, value_size=value_size, dtype=torch.float32
    )
    check_inference(*inputs, causal=True, kv_lengths=lengths)


@pytest.mark.parametrize("window", [None, (0, 0), (700, 2), (None, 1)])
def test_every_feature_together(device, window):
    inputs, lengths = ragged_call(device, rows=5)
    sinks = torch.randn(8, device=device).index_fill(0, integers([1], device).long(), -math.inf)
    rows = integers([2, 5, 5, 0, 4, 9, 5], device, torch.int64)
    check_inference(
        *inputs, window=window, softcap=4.0, sinks=sinks, q_lengths=rows, kv_lengths=lengths
    )


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e4])
def test_extreme_scores_survive_the_merge(device, scale):
    inputs, lengths = ragged_call(device)
    check_inference(*(x.sign() for x in inputs), scale=scale, kv_lengths=lengths)


def test_what_lies_past_a_length_changes_no_bit(device):
    (q, k, v), keys = ragged_call(device, rows=3)
    rows = integers([3, 1, 2, 0, 3, 3, 1], device)

    def run(garbage):
        inputs = [filled_past(x, n, garbage) for x, n in ((q, rows), (k, keys), (v, keys))]
        return tv.attention(*inputs, q_lengths=rows, kv_lengths=keys, return_lse=True)

    assert all(map(torch.equal, run(0), run(math.nan)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    inputs, lengths = ragged_call(device, rows=2)
    check_inference(*map(LAYOUTS[layout], inputs), kv_lengths=lengths)


@pytest.mark.kernels
@pytest.mark.emulates(2)
def test_random_batches(device):
    choose = random.Random(0).choice
    runs, batches = by_device(device, (25, [1, 2, 33, 70]), (8, [1, 2, 7]))
    for _ in range(runs):
        batch, keys, key_heads = choose(batches), choose([5, 300, 2100]), choose([1, 3])
        shape = batch, key_heads * choose([1, 4, 6]), choose([1, 2, 11]), 128
        lengths = (torch.rand(batch, device=device) ** choose([0, 1, 6]) * keys).int()
        check_inference(
            *qkv(device, *shape, keys=keys, key_heads=key_heads), causal=True, kv_lengths=lengths
        )


def test_one_graph_serves_every_length(device):
    q, k, v = qkv(device, 2, 8, 1, 128, keys=4096, key_heads=2)
    lengths = integers([1, 1], device)
    replay = captured(lambda: tv.attention(q, k, v, kv_lengths=lengths, return_lse=True))
    for length in (4096, 0, 63, 64, 65, 2000, 4096):
        lengths.copy_(integers([length, length // 3], device))
        assert_right(replay(), q, k, v, kv_lengths=lengths)


@gpu
def test_graphs_on_two_streams_keep_to_themselves():
    calls = [ragged_call("cuda") for _ in range(2)]
    runs = [lambda x=x, n=n: tv.attention(*x, kv_lengths=n) for x, n in calls]
    expected, replays = [run() for run in runs], [captured(run) for run in runs]
    streams, differ = [torch.cuda.Stream() for _ in runs], []
    torch.cuda.synchronize()
    for _ in range(300):
        for stream, replay, first in zip(streams, replays, expected, strict=True):
            with torch.cuda.stream(stream):
                differ.append((replay() != first).any())
    torch.cuda.synchronize()
    assert not torch.stack(differ).any()


@pytest.mark.parametrize(("batch", "rows", "keys"), [(3, 1, 2048), (1, 1, 1001), (3, 4, 1001)])
def test_sdpa_with_a_bool_mask(device, batch, rows, keys):
    q, k, v = qkv(device, 3, 8, 4, 128, keys=keys, key_heads=2)
    mask = torch.rand(batch, 1, rows, keys, device=device) < 0.7
    mask[0, ..., :300] = mask[0, ..., 900:] = mask[2:] = False
    check_sdpa(q, k, v, mask, enable_gqa=True)
    check_sdpa(q, k, v, mask[..., :1], enable_gqa=True)
    check_inference(q, k, v, mask=mask, causal=True, kv_lengths=integers([700, 5, keys], device))


@pytest.mark.kernels
@pytest.mark.parametrize("keys", [1, 1001, 70_000])
def test_packing_a_mask(device, keys):
    mask = torch.rand(3, 1, 2, keys, device=device) < 0.01
    mask[1] = False
    assert tv.testing.check_configs(key_mask.pack, mask) == 1


@gpu
def test_a_static_cache_costs_what_its_mask_keeps():
    q, k, v = qkv("cuda", 4, 32, 1, 128, keys=32768, key_heads=8)
    race = Race()
    for live in (512, 32768):
        mask = (torch.arange(32768, device="cuda") < live).expand(4, 1, 1, -1)

        def run(mask=mask):
            return tv.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

        race.enter(live, run)
    assert kernels_launched(run) == ["vidrial_attention_key_mask", "vidrial_attention_decode"]
    # The least of several, for other tests share the GPU.
    times = [race.run([512, 32768], 1) for _ in range(9)]
    assert 3 * min(t[512] for t in times) < min(t[32768] for t in times)


@pytest.mark.kernels
@pytest.mark.emulates(0)
def test_every_setting_gives_a_right_kernel(device):
    case = {"batch": 3, "padded": True, "length": 2} | by_device(device, {}, {"keys": 700})
    inputs = decode.definition.example_inputs(device, case)
    assert_every_setting_is_right(decode, *inputs)


@pytest.mark.parametrize(
    "case",
    [
        {"head_size": 256, "sinks": True, "softcap": 9.0},
        {"head_size": 256, "page_size": 16},
        {"head_size": 64, "mask": "padding"},
        {"sinks": True, "softcap": 9.0},
        {"page_size": 16},
        *({"head_size": 576, "value_size": 512, "latent": True, "page_size": n} for n in (1, 16)),
        {"head_size": 576, "value_size": 512, "latent": True, "mask": "padding", "softcap": 9.0},
        {"head_size": 576, "value_size": 256, "page_size": 64},
        {"head_size": 512},
        *({"head_size": size, "dtype": torch.float32} for size in (64, 128, 256)),
        *decode.definition.cases,
    ],
)
@pytest.mark.sampled(1)
def test_default_configs_compile_cleanly(case):
    call = planned(decode.definition, **case)
    tuning = selection.choose(decode.definition, call, HOPPER).tuning
    binary = jit.build(decode.definition.template.program(HOPPER, call.spec, tuning))
    assert binary.slowdowns == []
    assert binary.facts["shared_bytes"] == decode_configs.shared_bytes(call.spec, tuning, HOPPER)


def test_every_spec_gets_a_valid_config():
    for size in range(16, 257, 16):
        for value_size in (1, 100, 200, 256):
            spec = planned(decode.definition, head_size=size, value_size=value_size).spec
            assert decode_configs.valid(spec, decode_configs.heuristic(spec, HOPPER), HOPPER)
