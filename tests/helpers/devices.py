"""Where a test runs: on the reference, in the emulator as either generation, or on a GPU."""

import pytest
import torch

from torch_vidrial import jit

# With so few, small inputs give a block several jobs.
MULTIPROCESSORS = 5
EMULATED = [pytest.param(arch, marks=pytest.mark.emulated(arch)) for arch in ("sm_90", "sm_86")]
DEVICES = [
    pytest.param("cpu", marks=pytest.mark.reference),
    *EMULATED,
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def emulating():
    return jit.on_gpu(torch.empty(0, device="cpu"))


def on_kernels(device):
    return device == "cuda" or emulating()


def gpu_of(device):
    return jit.target_of(0 if device == "cuda" else -1)


def by_device(device, on_a_gpu, otherwise):
    return on_a_gpu if device == "cuda" else otherwise


def large(*values):
    """A case that the emulator would take too long for."""
    return pytest.param(*values, marks=pytest.mark.not_emulated)
