"""The backward's tuning space and shipped table, and the configs of the variants."""

import itertools

import pytest
import torch
from config_checks import (
    assert_choice_compiles_cleanly,
    assert_every_setting_is_right,
    assert_shipped_configs_are_right,
    assert_table_covers_its_cases,
    every_pass,
    ragged_shape,
)
from devices import gpu_of
from support import HOPPER

from torch_vidrial.ops.attention.kernels import configs, rules
from torch_vidrial.ops.attention.kernels.backward import gradient_pass

pytestmark = pytest.mark.emulates(0)
KERNEL = gradient_pass.definition
table_specs = pytest.mark.parametrize(
    ("size", "of"),
    [(n, of) for n in configs.TABLE_HEAD_SIZES for of in ("q", *configs.key_passes(n, n))],
)


@table_specs
@pytest.mark.sampled(1)
def test_the_configs_of_long_causal_calls_compile_cleanly(size, of):
    assert_choice_compiles_cleanly(KERNEL, head_size=size, of=of, causal=True)


@pytest.mark.parametrize(
    "case",
    [
        {"head_size": 128, "mask": "padding"},
        {"head_size": 64, "mask": "bias"},
        {"head_size": 64, "causal": True, "dropout_p": 0.1},
        {"head_size": 128, "causal": True, "window": 100, "softcap": 30.0, "sinks": True},
        {"head_size": 72},
    ],
    ids=str,
)
@every_pass
@pytest.mark.sampled(0)
def test_variants_compile_cleanly(case, kernel, of):
    assert_choice_compiles_cleanly(kernel, **case, **of)


def test_the_table_covers_its_cases_at_this_revision(no_records):
    """A fused pass has hardly more valid configs than its heuristic's."""
    assert_table_covers_its_cases(KERNEL, [case for case in KERNEL.cases if case["of"] != "qkv"])


def test_every_spec_has_a_valid_config():
    sizes, flags = (16, 80, 128, 144, 240, 256), (False, True)
    masks = [(False, torch.bool), *((True, t) for t in (torch.bool, torch.float16, torch.float32))]
    for head, value, mask, softcap, dropout in itertools.product(sizes, sizes, masks, flags, flags):
        shared = torch.bfloat16, head, value, False, True, False, *mask, softcap, dropout
        spec = configs.ForwardSpec(*shared)
        assert rules.valid(spec, rules.heuristic(spec, HOPPER), HOPPER)
        for of in ("q", *configs.key_passes(head, value)):
            spec = configs.BackwardSpec(*shared, *(letter in of for letter in "qkv"))
            assert rules.valid(spec, rules.heuristic(spec, HOPPER), HOPPER)


@pytest.mark.kernels
@table_specs
def test_shipped_configs_are_right(device, size, of, exhaustive):
    for causal in (False, True):
        inputs = KERNEL.example_inputs(
            device, ragged_shape(device) | {"head_size": size, "of": of, "causal": causal}
        )
        assert_shipped_configs_are_right(gradient_pass, *inputs, all_of_them=exhaustive)


@pytest.mark.kernels
def test_every_setting_gives_a_right_kernel(device):
    """With a mask whose blocks most tiles straddle, and lengths unless they rule out stacks."""
    case = ragged_shape(device) | {
        "head_size": 64,
        "of": "kv",
        "mask": "documents",
        "length": 900,
        "keys": 830,
    }
    assert_every_setting_is_right(
        gradient_pass, *KERNEL.example_inputs(device, case | {"padded": gpu_of(device).hopper})
    )
