"""Inputs for the command line and the tests."""

import torch
from torch import Tensor

from torch_vidrial.ops.causal_conv1d import reference
from torch_vidrial.ops.causal_conv1d.params import Params, UpdateParams, new_like


def offsets(device: str, length: int = 32768, sequences: int = 16) -> Tensor:
    cuts = torch.randint(length + 1, (sequences + 1,), generator=torch.Generator().manual_seed(0))
    cuts[0], cuts[-1] = 0, length
    return cuts.sort()[0].to(device, torch.int32)


def params(
    device: str,
    batch: int = 4,
    channels: int = 4096,
    length: int = 8192,
    width: int = 4,
    channels_last: bool = True,
    silu: bool = True,
    sequences: int = 0,
    dtype: torch.dtype = torch.bfloat16,
) -> Params:
    """With `sequences`, the batch is packed and cut into so many."""
    batch, length = (1, batch * length) if sequences else (batch, length)
    shape = (batch, length, channels) if channels_last else (batch, channels, length)
    x, weight, bias = (
        torch.randn(s, device=device, dtype=dtype) for s in (shape, (channels, width), (channels,))
    )
    cuts = offsets(device, length, sequences) if sequences else None
    return Params(x.mT if channels_last else x, weight / 2, bias, "silu" if silu else None, cuts)


def with_reaches(p: Params) -> tuple[Params, Tensor | None]:
    if p.cu_seqlens is None:
        return p, None
    return p, reference.stored_reaches(p.cu_seqlens, p.x)


def for_backward(p: Params) -> tuple[Params, Tensor | None, Tensor]:
    return *with_reaches(p), new_like(p.x).normal_()


def update_params(
    device: str,
    batch: int = 64,
    channels: int = 4096,
    length: int = 1,
    width: int = 4,
    dtype: torch.dtype = torch.bfloat16,
) -> UpdateParams:
    x, weight, bias, activation, _ = params(device, batch, channels, length, width, dtype=dtype)
    state = torch.randn(batch, channels, width, device=device, dtype=dtype)
    return UpdateParams(x, state, weight, bias, activation)
