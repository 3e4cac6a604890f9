"""The forward's tuning space and its shipped table."""

import random
from dataclasses import replace

import pytest
import torch
from config_checks import (
    assert_choice_compiles_cleanly,
    assert_compiles_cleanly,
    assert_every_setting_is_right,
    assert_shipped_configs_are_right,
    assert_table_covers_its_cases,
    planned,
    ragged_shape,
)
from devices import gpu_of
from support import HOPPER

from torch_vidrial import jit
from torch_vidrial.ops.attention.kernels import configs, rules, sm80
from torch_vidrial.ops.attention.kernels.forward import forward
from torch_vidrial.tuning import selection

pytestmark = pytest.mark.emulates(0)
KERNEL = forward.definition
table_specs = pytest.mark.parametrize(
    ("size", "causal"), [(size, c) for size in configs.TABLE_HEAD_SIZES for c in (False, True)]
)


@table_specs
@pytest.mark.sampled(1)
def test_shipped_configs_compile_cleanly(size, causal, some_of):
    spec = planned(KERNEL, head_size=size, causal=causal).spec
    for tuning in some_of(selection.reachable(KERNEL, spec, HOPPER)):
        assert_compiles_cleanly(KERNEL, spec, tuning)


@pytest.mark.parametrize(
    ("size", "value_size", "dtype"),
    [(40, 40, torch.float16), (72, 72, torch.bfloat16), (192, 128, torch.bfloat16),
     (7, 7, torch.float16), (250, 250, torch.float16), (128, 128, torch.float16)],
)  # fmt: skip
@pytest.mark.sampled(0)
def test_borrowed_configs_compile_cleanly(size, value_size, dtype):
    assert_choice_compiles_cleanly(
        KERNEL, head_size=size, value_size=value_size, dtype=dtype, causal=True
    )


@table_specs
@pytest.mark.parametrize("arch", ["sm_86", "sm_80", "sm_100"])
@pytest.mark.sampled(0)
def test_mma_sync_defaults_do_not_spill_on_hopper(size, causal, arch):
    """That is where they are timed. test_other_gpus.py bounds their spills elsewhere."""
    spec = planned(KERNEL, head_size=size, causal=causal).spec
    gpu = replace(jit.target_named(arch), real_capability=90)
    assert jit.build(KERNEL.template.program(gpu, spec, rules.heuristic(spec, gpu))).slowdowns == []


def test_eight_warps_of_an_sm_compute_within_99_kb():
    gpu = jit.target_named("sm_86")
    for size in configs.TABLE_HEAD_SIZES:
        spec = planned(KERNEL, head_size=size).spec
        tuning = rules.heuristic(spec, gpu)
        assert tuning.warpgroups // tuning.mma_m * sm80.blocks_per_sm(spec, tuning, gpu) == 2


def test_the_table_covers_its_cases_at_this_revision(no_records):
    assert_table_covers_its_cases(KERNEL)


def test_every_spec_gets_a_valid_config():
    for size in range(16, 257, 16):
        for value_size in (1, 8, 100, 128, 200, 256):
            call = planned(KERNEL, head_size=size, value_size=value_size)
            assert rules.valid(call.spec, selection.choose(KERNEL, call, HOPPER).tuning, HOPPER)


@pytest.mark.parametrize(
    ("batch", "length", "queries_a_block"), [(160, 100, 128), (24, 140, 192), (64, 197, 256)]
)
def test_a_short_sequence_gets_the_block_that_it_fills(batch, length, queries_a_block, no_records):
    call = planned(KERNEL, batch=batch, heads=32, length=length, head_size=64)
    assert 64 * selection.choose(KERNEL, call, HOPPER).tuning.warpgroups == queries_a_block


def test_a_hundred_lengths_need_a_handful_of_kernels():
    lengths = random.Random(0).sample(range(1, 100_000), 100)
    calls = [planned(KERNEL, batch=1, length=length) for length in lengths]
    assert len({(c.spec, selection.choose(KERNEL, c, HOPPER).tuning) for c in calls}) <= 5


@pytest.mark.kernels
@table_specs
def test_shipped_configs_are_right(device, size, causal, exhaustive):
    (p,) = KERNEL.example_inputs(
        device, ragged_shape(device) | {"head_size": size, "causal": causal}
    )
    assert_shipped_configs_are_right(forward, p._replace(return_lse=True), all_of_them=exhaustive)


@pytest.mark.kernels
def test_every_setting_gives_a_right_kernel(device):
    hopper = gpu_of(device).hopper  # elsewhere, lengths would rule out the stacked loop
    shape = ragged_shape(device) | {"head_size": 64}
    assert_every_setting_is_right(
        forward, *KERNEL.example_inputs(device, shape | {"causal": True, "padded": hopper})
    )
