"""Which GPU, real or emulated, runs the kernels of a tensor."""

import torch

from torch_vidrial.emulator import context
from torch_vidrial.jit import target


def on_gpu(x: torch.Tensor) -> bool:
    return x.is_cuda or (x.is_cpu and context.this_thread.number != 0)


def on_host(x: torch.Tensor) -> bool:
    """Whether the reference serves it, so that no launch need be planned."""
    return x.is_cpu and context.this_thread.emulation is None


def target_of(device: int) -> target.Target:
    """`device` is a tensor's `get_device()`, so -1 is the emulated GPU."""
    return target.installed(device) if device >= 0 else context.current().gpu
