"""The configs that the FP8 products choose among."""

import itertools

import pytest
import torch
from config_checks import assert_shipped_configs_are_right, planned
from devices import gpu_of
from support import HOPPER

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.cli.naming import BUILT_IN
from torch_vidrial.ops.matmul.fp8.kernels import configs
from torch_vidrial.tuning import selection

pytestmark = pytest.mark.emulates(0)
SCALINGS = "block", "row", "tensor"
CASES = [
    *(("matmul_fp8", {"m": m, "live_k": 1031}) for m in (300, 5, 40, 90, 170)),
    ("matmul_fp8_dual", {"m": 300}),
    ("matmul_fp8_grouped", {"groups": 3, "tokens": 500}),
]
every_case = pytest.mark.parametrize(("name", "case"), CASES, ids=str)


@pytest.mark.kernels
@pytest.mark.gpu_cases(0)
@every_case
@pytest.mark.parametrize("scaling", SCALINGS)
def test_shipped_configs_are_right(device, name, case, scaling):
    kernel, case = BUILT_IN[name], case | {"n": 600, "k": 1200, "scaling": scaling}
    assert_shipped_configs_are_right(kernel, *kernel.definition.example_inputs(device, case))


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["block", "row"])
def test_a_product_of_several_waves_of_the_widest_tile(scaling):
    kernel, case = BUILT_IN["matmul_fp8"], {"m": 4000, "n": 4088, "k": 2000, "scaling": scaling}
    inputs = kernel.definition.example_inputs("cuda", case)
    assert_shipped_configs_are_right(kernel, *inputs, all_of_them=False)


@pytest.mark.kernels
@pytest.mark.parametrize("scaling", SCALINGS)
def test_three_warpgroups(device, scaling):
    if not gpu_of(device).generation.has_wgmma:
        pytest.skip("only WGMMA has such tiles")
    kernel = BUILT_IN["matmul_fp8"]
    case = {"m": 170, "n": 200, "k": 1200, "live_k": 1031, "scaling": scaling}
    inputs = kernel.definition.example_inputs(device, case)
    tunings = configs.heuristic(kernel.definition.plan(*inputs).spec, gpu_of(device))
    tall = [tuning for tuning in tunings if tuning.warpgroups == 3]
    assert tv.testing.check_configs(kernel, *inputs, tunings=tall) >= 2


@pytest.mark.sampled(0)
@every_case
@pytest.mark.parametrize("scaling", SCALINGS)
def test_shipped_configs_compile_cleanly(name, case, scaling, some_of):
    kernel = BUILT_IN[name].definition
    spec = planned(kernel, **case, scaling=scaling).spec
    for tuning in some_of(selection.reachable(kernel, spec, HOPPER)):
        binary = jit.build(kernel.template.program(HOPPER, spec, tuning))
        assert binary.slowdowns == [], tuning
        assert binary.facts["shared_bytes"] <= configs.shared_bytes(spec, tuning)


@pytest.mark.parametrize("arch", ["sm_90", "sm_86", "sm_80", "sm_120"])
def test_every_spec_has_a_config_with_a_cost(arch):
    gpu, sizes = jit.target_named(arch), {"m": 100, "n": 10, "k": 1000, "batch": 3}
    forms = [{}, {"weights": 2}, {"grouped": True}, {"skinny": True}, {"short_rows": 48}]
    scales = itertools.product((0, 1, 128), (0, 1, 128), [False])
    for dtype, kinds, form in itertools.product((torch.half, torch.float), scales, forms):
        spec = configs.Spec(dtype, *kinds, "skinny" not in form, **form)
        tunings = configs.heuristic(spec, gpu)
        assert min(configs.cost(spec, t, sizes, gpu) for t in tunings) > 0


def test_the_estimate_fills_the_gpu():
    def chosen(m, n, k, gpu=HOPPER):
        kernel = BUILT_IN["matmul_fp8"].definition
        return selection.choose(kernel, planned(kernel, m=m, n=n, k=k), gpu).tuning

    assert chosen(8192, 8192, 8192).cols == 256 and chosen(512, 6144, 4096).cols == 192
    assert chosen(1, 512, 16384).stream_k and not chosen(1, 8192, 4096).stream_k
    assert chosen(192, 8192, 8192).rows == 192 and chosen(64, 6144, 4096).cols == 64
    assert chosen(128, 128, 65536).blocks_per_cluster == 8
    ada = jit.target_named("sm_89")
    assert [chosen(m, 8192, 8192, ada).rows for m in (64, 128, 8192)] == [64, 128, 128]
