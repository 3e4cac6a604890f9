"""The configs of the implicit GEMMs."""

import pytest
import torch
import torch.nn.functional as F
from config_checks import assert_every_setting_is_right, planned
from support import HOPPER

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.ops.conv import params
from torch_vidrial.ops.conv.kernels import cases, forward, gradients, planning
from torch_vidrial.tuning import selection

pytestmark = pytest.mark.emulates(0)
every_gemm = pytest.mark.parametrize(
    "kernel", [forward.convolution, gradients.of_weight], ids=["forward", "weight"]
)


def test_fast_divmod_is_exact():
    for divisor in 1, 2, 3, 7, 58, 641, 2**16 + 1, 2**29 - 1, 2**29:
        _, multiplier, shift = planning.fast_divmod(divisor)
        last = (2**30 - 1) // divisor * divisor
        assert multiplier < 2**31
        for n in 0, divisor - 1, divisor, last - 1, last, 2**30 - 1:
            assert 4 * n * multiplier >> 32 + shift == n // divisor


@every_gemm
@pytest.mark.parametrize("channels", [8, 64, 96, 256, 320, 1280])
def test_the_default_config_ignores_the_image_s_size(kernel, channels):
    definition, chosen = kernel.definition, set()
    for batch, size in (1, 1), (2, 7), (128, 14), (3, 101), (1, 2048):
        call = planned(definition, batch=batch, channels=channels, size=size)
        chosen.add((call.spec, selection.choose(definition, call, HOPPER).tuning))
    assert len(chosen) == 1


def with_residual(p):
    residual = p.input.new_empty(params.output_pixels(p), len(p.weight))
    traced = tv.tracing.trace(
        lambda x, row, col: F.silu(x) + residual[row, col], "", "fii", torch.float32, p.input
    )
    return params.FusedParams(*p, *traced)


@pytest.mark.sampled(0)
@pytest.mark.parametrize("channels", [96, 128, 256])
@pytest.mark.parametrize("form", ["forward", "fused", "weight"])
def test_shipped_configs_compile_cleanly(form, channels):
    kernel = (gradients.of_weight if form == "weight" else forward.convolution).definition
    p = cases.example("meta", channels=channels)
    spec = kernel.plan(
        {"fused": with_residual(p), "weight": cases.of_gradients(p)}.get(form, p)
    ).spec
    for tuning in selection.reachable(kernel, spec, HOPPER):
        binary = jit.build(kernel.template.program(HOPPER, spec, tuning))
        # The widest tile leaves an epilogue too few registers.
        known = ["8 bytes of local memory"] if (form, tuning.cols) == ("fused", 160) else []
        assert binary.slowdowns in ([], known), tuning


@pytest.mark.kernels
@pytest.mark.gpu_cases(0)
@every_gemm
@pytest.mark.parametrize("taps", [2, 3])
def test_every_setting_is_right(device, kernel, taps):
    case = {"batch": 3, "channels": 128, "out_channels": 168, "size": 17, "taps": taps}
    assert_every_setting_is_right(kernel, *kernel.definition.example_inputs(device, case))
