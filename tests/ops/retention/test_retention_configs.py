"""The retention kernels one by one, each against its own formula."""

import pytest
import torch
from config_checks import assert_every_setting_is_right, assert_shipped_configs_are_right, planned
from support import HOPPER

from torch_vidrial import jit
from torch_vidrial.cli.naming import BUILT_IN
from torch_vidrial.tuning import selection

pytestmark = pytest.mark.emulates(0)
SMALL = {"batch": 2, "heads": 4, "key_heads": 2, "length": 700, "chunk_size": 256}
TUNED = [
    ("sums", {"keys": True}),
    ("far", {}),
    ("far", {"keys": True, "backward": True}),
    ("forward", {"backward": True}),
    ("backward", {}),
    ("backward", {"keys": True}),
]
OTHERS = [
    *((name, {}) for name in ("gates", "operands", "scan", "first_queries", "last_keys", "step")),
    *((name, {"keys": True}) for name in ("operands", "scan", "repair_backward")),
    *((name, {}) for name in ("centers", "repair_forward", "repair_backward")),
]
OTHER_SHAPES = [("first_queries", {"head_size": 128}), ("step", {"key_heads": 4})]


def kernel_and_inputs(device, name, case):
    kernel = BUILT_IN[f"retention_{name}"]
    return kernel, *kernel.definition.example_inputs(device, SMALL | case)


WIDEST = [(name, case | {"head_size": 128, "dtype": torch.float16}) for name, case in TUNED]


@pytest.mark.parametrize(("name", "case"), TUNED + WIDEST + OTHERS + OTHER_SHAPES, ids=str)
@pytest.mark.sampled(1)
def test_default_configs_compile_cleanly(name, case):
    kernel = BUILT_IN[f"retention_{name}"].definition
    call = planned(kernel, **SMALL | case)
    tuning = selection.choose(kernel, call, HOPPER).tuning
    binary = jit.build(kernel.template.program(HOPPER, call.spec, tuning))
    assert binary.slowdowns == [] and len(binary.facts["parameters"]) == len(call.arguments)


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "case"), TUNED, ids=str)
def test_every_setting_gives_a_right_kernel(device, name, case):
    assert_every_setting_is_right(*kernel_and_inputs(device, name, case))


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "case"), OTHER_SHAPES, ids=str)
def test_other_shapes_of_the_kernels_with_one_config(device, name, case):
    assert_shipped_configs_are_right(*kernel_and_inputs(device, name, case))
