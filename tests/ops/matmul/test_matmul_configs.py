"""The matrix products' tuning spaces and their shipped table."""

import pytest
import torch
from config_checks import (
    assert_every_setting_is_right,
    assert_shipped_configs_are_right,
    assert_table_covers_its_cases,
    planned,
)
from devices import by_device
from support import HOPPER

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.cli.naming import BUILT_IN
from torch_vidrial.ops.matmul.kernels import configs
from torch_vidrial.ops.matmul.kernels.product import product
from torch_vidrial.ops.matmul.params import Params
from torch_vidrial.tuning import selection

pytestmark = pytest.mark.emulates(0)
KERNEL = product.definition
WHOLE, SPLIT = {"m": 520, "n": 776, "k": 400, "batch": 9}, {"m": 136, "n": 200, "k": 4000}
both_kinds = pytest.mark.parametrize("case", [WHOLE, SPLIT], ids=["whole", "split"])


def ragged_inputs(device, case):
    case = case | by_device(device, {}, {"batch": 1})
    ((a, b, *_),) = KERNEL.example_inputs(device, case)
    sizes = (torch.randint(case[name] // 2, case[name], (len(a),), device=device) for name in "mnk")
    return (Params(a, b, *sizes),)


@both_kinds
@pytest.mark.sampled(1)
def test_shipped_configs_compile_cleanly(case, some_of):
    spec = planned(KERNEL, **case).spec
    for tuning in some_of(selection.reachable(KERNEL, spec, HOPPER)):
        binary = jit.build(KERNEL.template.program(HOPPER, spec, tuning))
        assert binary.slowdowns == [], tuning
        assert binary.facts["shared_bytes"] == configs.shared_bytes(tuning)


@pytest.mark.parametrize(
    ("name", "case"),
    [("matmul_dual", {"for_backward": True}), ("matmul_grouped", {}), ("matmul_skinny", {})]
    + [("matmul_grouped", {name: True}) for name in ("along_k", "bias", "float_output")]
    + [("nvfp4_matmul", {"m": m}) for m in (1, 128)],
    ids=str,
)
@pytest.mark.sampled(0)
def test_the_variations_compile_cleanly(name, case):
    kernel = BUILT_IN[name].definition
    call = planned(kernel, **case)
    tuning = selection.choose(kernel, call, HOPPER).tuning
    binary = jit.build(kernel.template.program(HOPPER, call.spec, tuning))
    assert binary.slowdowns == []
    if space := getattr(kernel.valid, "__self__", None):
        assert binary.facts["shared_bytes"] == space.shared_bytes(call.spec, tuning)


@pytest.mark.parametrize("name", ["matmul", "matmul_dual", "matmul_grouped"])
def test_the_table_covers_its_cases_at_this_revision(no_records, name):
    assert_table_covers_its_cases(BUILT_IN[name].definition)


@pytest.mark.kernels
@both_kinds
def test_shipped_configs_are_right(device, case):
    assert_shipped_configs_are_right(product, *ragged_inputs(device, case))


@pytest.mark.kernels
def test_every_setting_gives_a_right_kernel(device):
    orders = {"column_major_a": True, "column_major_b": True}
    assert_every_setting_is_right(product, *ragged_inputs(device, WHOLE | orders))


GROUPS = {"groups": 5, "tokens": 777, "n": 520, "k": 264}
VARIATIONS = [
    ("matmul_dual", {"m": 300, "n": 1000, "k": 200, "for_backward": True}),
    ("matmul_grouped", GROUPS),
    ("matmul_grouped", GROUPS | {"along_k": True}),
    ("matmul_skinny", {"m": 3, "n": 1000, "k": 2104}),
    *(("nvfp4_matmul", {"m": m, "n": 1000, "k": 2096}) for m in (3, 30)),
]


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "case"), VARIATIONS, ids=str)
def test_the_variations_are_right_as_shipped_and_in_every_setting(device, name, case):
    kernel = BUILT_IN[name]
    inputs = kernel.definition.example_inputs(device, case)
    assert_shipped_configs_are_right(kernel, *inputs)
    assert_every_setting_is_right(kernel, *inputs)


@pytest.mark.gpu
@pytest.mark.slow
def test_autotune_reaches_each_variation(no_records):
    x, weight = torch.randn(2, 256, 256, device="cuda").bfloat16()
    with tv.autotune(seconds=200, progress=False) as session:
        tv.matmul(x[:3], weight.T)
        tv.dual_matmul(x, weight.T, weight.T)
        tv.nvfp4.matmul(x[:3], *tv.nvfp4.quantize(weight))
        tv.grouped_matmul(x, weight.T[None], offs=torch.tensor([200], device="cuda"))
    names = "_skinny_matmul", "dual_matmul", "nvfp4_matmul", "grouped_matmul"
    assert [record.kernel for record in session.records] == [f"vidrial::{name}" for name in names]
