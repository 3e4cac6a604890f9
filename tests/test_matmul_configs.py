"""The matrix product's tuning space and its shipped table."""

import pytest
import torch
from config_checks import (
    assert_every_setting_is_right,
    assert_shipped_configs_are_right,
    assert_table_covers_its_cases,
    planned,
)
from support import HOPPER

from torch_vidrial import jit
from torch_vidrial.ops.matmul import configs
from torch_vidrial.ops.matmul.product import product
from torch_vidrial.tuning import selection

KERNEL = product.definition
WHOLE, SPLIT = {"m": 520, "n": 776, "k": 400, "batch": 9}, {"m": 136, "n": 200, "k": 4000}
both_kinds = pytest.mark.parametrize("case", [WHOLE, SPLIT], ids=["whole", "split"])


def ragged_inputs(case):
    a, b, *_ = KERNEL.example_inputs("cuda", case)
    sizes = (torch.randint(case[name] // 2, case[name], (len(a),), device="cuda") for name in "mnk")
    return a, b, *sizes


@both_kinds
def test_shipped_configs_compile_cleanly(case):
    spec = planned(KERNEL, **case).spec
    for tuning in selection.reachable(KERNEL, spec, HOPPER):
        binary = jit.build(KERNEL.template.program(HOPPER, spec, tuning))
        assert binary.slowdowns == [], tuning
        assert binary.facts["shared_bytes"] == configs.shared_bytes(tuning)


def test_the_table_covers_its_cases_at_this_revision(no_records):
    assert_table_covers_its_cases(KERNEL)


@pytest.mark.gpu
@both_kinds
def test_shipped_configs_are_right(case):
    assert_shipped_configs_are_right(product, *ragged_inputs(case))


@pytest.mark.gpu
def test_every_setting_gives_a_right_kernel():
    orders = {"column_major_a": True, "column_major_b": True}
    assert_every_setting_is_right(product, *ragged_inputs(WHOLE | orders))
