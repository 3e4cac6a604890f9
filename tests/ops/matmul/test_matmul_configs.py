"""The matrix products' tuning spaces and their shipped table."""

from unittest import mock

import pytest
import torch
from config_checks import (
    assert_every_setting_is_right,
    assert_shipped_configs_are_right,
    assert_table_covers_its_cases,
    planned,
)
from devices import by_device, gpu_of
from products import assert_product, operands, sizes_of
from support import HOPPER

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.cli.naming import BUILT_IN
from torch_vidrial.emulator.launch import EmulatedKernel
from torch_vidrial.ops.matmul.kernels import configs, skinny
from torch_vidrial.ops.matmul.kernels.product import product
from torch_vidrial.ops.matmul.kernels.product_configs import Tuning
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
    if name == "matmul_skinny":
        assert binary.facts["shared_bytes"] == skinny.shared_bytes(call.spec, tuning)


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


SPLITTING = [
    Tuning(2, 128, 64, 3, 0, blocks_per_cluster=2),
    Tuning(3, 96, 64, 3, 0, blocks_per_cluster=3, split_by_cluster=True),
    Tuning(2, 128, 32, 3, 0, multistage=True),
]


def on_a_busy_gpu(tuning, p):
    """In the emulator, only one cluster of the grid is resident at a time."""
    launch = EmulatedKernel.launch

    def crowded(*given):
        with tv.emulate(gpu_of("cpu").arch, multiprocessors=tuning.blocks_per_cluster):
            launch(*given)

    with mock.patch.object(EmulatedKernel, "launch", crowded):
        return product.run_with(tuning, p)


@pytest.mark.kernels
def test_each_way_to_split_gives_the_same_bits_on_a_busy_gpu(device):
    a, b = operands(device, 139, 107, 3083, dtype=torch.float16)
    spec = KERNEL.plan(Params(a, b)).spec
    for tuning in (each for each in SPLITTING if KERNEL.can_run(spec, each, gpu_of(device))):
        for m, n, k in (139, 107, 3083), (130, 33, 65), (139, 107, 0):  # 65 leaves a block no part
            p = Params(a, b, **(sizes := sizes_of(device, m=m, n=n, k=k)))
            assert_product(out := product.run_with(tuning, p), a, b, **sizes)
            assert torch.equal(out, on_a_busy_gpu(tuning, p)), tuning


@pytest.mark.parametrize(
    ("m", "n", "k", "tile", "parts"),
    [
        (4096, 4096, 4096, (128, 256), 1),
        (1100, 4096, 4096, (192, 192), 1),
        (1500, 1504, 30000, (192, 192), 2),
        (1500, 1501, 30000, (128, 128), 1),  # whose rows cannot be staged
        (600, 600, 2000, (64, 64), 1),
        (64, 128, 2000, (64, 32), 8),
    ],
)
def test_the_choice_fills_the_gpu(no_records, m, n, k, tile, parts):
    tuning = selection.choose(KERNEL, planned(KERNEL, m=m, n=n, k=k), HOPPER).tuning
    assert ((tuning.rows, tuning.cols), tuning.cluster_parts) == (tile, parts)


@pytest.mark.parametrize(("size", "cols"), [(4096, 256), (3072, 128), (256, 128)])
def test_with_no_table_the_sizes_still_choose(no_records, size, cols):
    call = planned(KERNEL, m=size, n=size, k=size)
    assert selection.choose(KERNEL, call, jit.target_named("sm_86")).tuning.cols == cols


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
@pytest.mark.gpu_cases(0)
def test_autotune_reaches_each_variation(no_records):
    x, weight = torch.randn(2, 256, 256, device="cuda").bfloat16()
    with tv.autotune(seconds=200, progress=False) as session:
        tv.matmul(x[:3], weight.T)
        tv.dual_matmul(x, weight.T, weight.T)
        tv.nvfp4.matmul(x[:3], *tv.nvfp4.quantize(weight))
        tv.grouped_matmul(x, weight.T[None], offs=torch.tensor([200], device="cuda"))
    names = "_skinny_matmul", "dual_matmul", "nvfp4_matmul", "grouped_matmul"
    assert [record.kernel for record in session.records] == [f"vidrial::{name}" for name in names]
