"""What the ops whose sizes live on the device share."""

import math

import torch
from torch import Tensor

from torch_vidrial import jit


def multiprocessors(like: Tensor) -> int:
    """The blocks to plan scratch memory for. Off a GPU nothing is launched, so one will do."""
    return jit.target_of(like.get_device()).multiprocessors if jit.on_gpu(like) else 1


def check_device(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != first.device:
        raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")


def check_integers(name: str, integers: Tensor, first_name: str, first: Tensor) -> None:
    check_device(name, integers, first_name, first)
    if integers.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {integers.dtype}")


def check_float32(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    check_device(name, tensor, first_name, first)
    if tensor.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, not {tensor.dtype}")


def nan_if_falling(name: str, offsets: Tensor, capacity: int) -> Tensor:
    """A factor for a reference's results: 1, or NaN. Where the host can tell, it raises instead."""
    falls = offsets.long().clamp(0, capacity).diff() < 0
    on_host = not torch.compiler.is_compiling() and type(falls) is Tensor and jit.on_host(falls)
    if on_host and torch.func.debug_unwrap(offsets) is offsets and falls.any():
        at = int(falls.nonzero()[0])
        raise ValueError(
            f"{name} must not fall, but has {int(offsets[at])} at index {at} and then "
            f"{int(offsets[at + 1])}. It takes offsets: the running sum of the counts"
        )
    return torch.where(falls.any(), math.nan, 1.0)


def new_counters(like: Tensor, count: int) -> Tensor:
    """For csrc/vidrial/core/counter.cuh, which needs no zeros in them."""
    return like.new_empty((count, 2), dtype=torch.int32)
