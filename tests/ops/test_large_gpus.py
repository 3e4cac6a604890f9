"""Kernels that split their work use every SM, however many there are."""

import pytest
import torch
from support import qkv

import torch_vidrial as tv
from torch_vidrial.emulator.launch import EmulatedKernel
from torch_vidrial.ops.attention.kernels.decode import decode
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.matmul.kernels.product import product
from torch_vidrial.ops.matmul.kernels.skinny import skinny
from torch_vidrial.ops.matmul.params import Params as Product

MULTIPROCESSORS = 200


def operands(rows, cols, depth):
    return Product(torch.randn(rows, depth).bfloat16(), torch.randn(cols, depth).bfloat16().T)


CALLS = {
    "decode": lambda: (decode, Params(*qkv("cpu", 8, 2, 1, keys=6400, key_heads=1))),
    "split-K": lambda: (product, operands(640, 1280, 2048)),
    "stream-K": lambda: (skinny, operands(4, 1280, 8192)),
}


@pytest.mark.parametrize("arch", ["sm_90", "sm_86"])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.sampled(1)
def test_grids_and_scratch_follow_the_device(monkeypatch, name, arch):
    grids, launch = [], EmulatedKernel.launch
    monkeypatch.setattr(
        EmulatedKernel, "launch", lambda *given: (grids.append(given[1]), launch(*given))[1]
    )
    kernel, p = CALLS[name]()
    with tv.emulate(arch, multiprocessors=MULTIPROCESSORS) as gpu:
        tuning = kernel.definition.untuned(kernel.definition.plan(p).spec, gpu)
        tv.testing.check_configs(kernel, p, tunings=[tuning])
    assert {grid[0] for grid in grids} == {MULTIPROCESSORS}
