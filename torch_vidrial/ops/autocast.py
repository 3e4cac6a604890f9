"""Autocast does not cast for custom ops, so their functions do."""

import contextlib

import torch
from torch import Tensor


def as_autocast_would(*inputs: Tensor) -> tuple[Tensor, ...]:
    device_type = "cuda" if inputs[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return inputs
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in inputs
    )


def disabled(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """For a reference, which must compute in the dtypes that it is given."""
    if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
