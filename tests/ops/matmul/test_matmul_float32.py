"""`tv.matmul` in float32, at both of PyTorch's precisions."""

import math

import pytest
import torch
import torch.nn.functional as F
from config_checks import assert_shipped_configs_are_right
from devices import large
from products import assert_same_training, check_training, operands, sizes_of
from support import results_and_gradients

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.ops.matmul.kernels import float_configs
from torch_vidrial.ops.matmul.kernels.product import product
from torch_vidrial.ops.matmul.kernels.skinny import skinny
from torch_vidrial.ops.matmul.params import Params
from torch_vidrial.tuning import selection, tf32

pytestmark = [pytest.mark.kernels, pytest.mark.emulates(0)]
WHOLE, SKINNY = (200, 328, 104), (3, 200, 1064)


@pytest.fixture(params=["highest", "high"])
def precision(request, matmul_precision):
    matmul_precision(request.param)
    return request.param


def floats(device, *shape, **options):
    return operands(device, *shape, dtype=torch.float32, **options)


def test_shipped_configs_with_live_sizes(device, precision):
    a, b = floats(device, *WHOLE, batch=(4,))
    a[0, :, 97:], b[0, 97:] = math.nan, math.inf
    sizes = sizes_of(device, m=[200, 65, 1, 131], n=[328, 1, 328, 257], k=[97, 32, 0, 3])
    assert_shipped_configs_are_right(product, Params(a, b, **sizes))


def test_gradients(device):
    check_training(*floats(device, *WHOLE, batch=(2,)), **sizes_of(device, m=[200, 70], k=99))


def test_an_epilogue_and_its_gradients(device):
    (a, b), bias = floats(device, *WHOLE), torch.randn(WHOLE[1], device=device)

    def ours(a, b, bias):
        return tv.matmul(a, b, epilogue=lambda x, row, col: F.gelu(x + bias[col]))

    given = {"a": a, "b": b / 10, "bias": bias}
    assert_same_training(ours, lambda a, b, bias: F.gelu(a @ b + bias), given)
    # The erf that serves 16 bits would be too coarse.
    out = results_and_gradients(ours, given | {"a": 0 * a})["out"]
    assert (out - F.gelu(bias.double())).abs().max() < 1e-6


@pytest.mark.parametrize("shape", [SKINNY, WHOLE], ids=["skinny", "whole"])
def test_each_call_follows_the_precision_of_its_time(device, shape, matmul_precision):
    """With a diagonal `b` the result is `a`: rounded to TF32, or whole but for its last bit."""
    a, b = floats(device, *shape)[0], torch.eye(shape[2], shape[1], device=device)
    exact = (a.double() @ b.double()).float()
    compiled = torch.compile(tv.matmul, backend="aot_eager", fullgraph=True)
    for precision in ("highest", "high") * 2:
        matmul_precision(precision)
        expected, error = (exact, 2**-22) if precision == "highest" else (tf32.rounded(exact), 0)
        for matmul in tv.matmul, compiled:
            torch.testing.assert_close(matmul(a, b), expected, rtol=error, atol=0)


@pytest.mark.parametrize("cols", [64, large(4096)])
@pytest.mark.parametrize("rows", [3, 40])
def test_a_long_sum_of_one_sign(device, rows, cols):
    """Left to the tensor cores it would be thousands of ulps off, and with plain adds dozens."""
    a, b = (x.abs() for x in floats(device, rows, cols, 100_000))
    out, exact = tv.matmul(a, b), a.double() @ b.double()
    tv.testing.assert_accurate(out, exact=exact, plain=a @ b, inputs=[a, b])
    assert (out / exact - 1).abs().max() < 2**-21
    a[0, 5], b[7, 1] = math.inf, -math.inf
    assert (tv.matmul(a, b)[0, 2:] == math.inf).all() and (
        tv.matmul(a, b)[1:, 1] == -math.inf
    ).all()


def test_extreme_values(device):
    a, b = floats(device, *WHOLE)
    largest, b = torch.finfo(torch.float32).max, b.clamp(-1, 1)
    a[:5, 3] = torch.tensor([math.inf, -math.inf, math.nan, largest, -largest])
    a[6], b[3, 0], b[7, 2] = 1e6 * a[6], 0, -math.inf
    exact = (a[:, :, None].double() * b).sum(1).float()
    torch.testing.assert_close(tv.matmul(a, b), exact, rtol=1e-3, atol=1e-4, equal_nan=True)
    torch.testing.assert_close(tv.matmul(a, b)[3:5], exact[3:5], rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize("arch", ["sm_90", "sm_86"])
@pytest.mark.parametrize("orders", ["rc", "cr"])
@pytest.mark.parametrize("rows", [4096, 128, 32], ids=["whole", "split", "skinny"])
@pytest.mark.sampled(0)
def test_shipped_configs_compile_cleanly(precision, arch, orders, rows, some_of):
    kernel, gpu = (product if rows > 32 else skinny).definition, jit.target_named(arch)
    spec = kernel.plan(Params(*floats("meta", rows, 4096, 4096, orders=orders))).spec
    for tuning in some_of(selection.reachable(kernel, spec, gpu)):
        binary = jit.build(kernel.template.program(gpu, spec, tuning))
        assert binary.slowdowns == [], tuning
        if rows > 32:
            assert binary.facts["shared_bytes"] == float_configs.shared_bytes(spec, tuning, gpu)
