"""What the ops whose sizes live on the device share."""

import torch
from torch import Tensor

# Scratch memory is planned for this many blocks, one for each SM of the largest Hopper chip.
MOST_BLOCKS = 144


def check_device(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != first.device:
        raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")


def check_integers(name: str, integers: Tensor, first_name: str, first: Tensor) -> None:
    check_device(name, integers, first_name, first)
    if integers.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {integers.dtype}")


def new_counters(like: Tensor, count: int) -> Tensor:
    """For csrc/vidrial/core/counter.cuh, which needs no zeros in them."""
    return like.new_empty((count, 4), dtype=torch.int32)
