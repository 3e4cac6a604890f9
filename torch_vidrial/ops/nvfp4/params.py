"""The parameters of the NVFP4 product, and the validation of weights."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.nvfp4.reference import BLOCK
from torch_vidrial.runtime.roles import Role


class Params(NamedTuple):
    a: Annotated[Tensor, Role("mk", autocast=True)]
    codes: Annotated[Tensor, Role("nk")]
    scales: Annotated[Tensor, Role("nk")]  # as their bytes
    global_scale: Tensor


def check(p: Params) -> None:
    check_quantized(p.codes, p.scales, p.global_scale)
    check_activations(p.a, p.codes)
    if p.a.dim() != 2:
        raise ValueError(f"the op takes a matrix as a, not {tuple(p.a.shape)}")


def check_global_scale(global_scale: Tensor, first_name: str, first: Tensor) -> None:
    live_sizes.check_device("global_scale", global_scale, first_name, first)
    if global_scale.dtype != torch.float32:
        raise TypeError(f"global_scale must be float32, not {global_scale.dtype}")
    if global_scale.dim() > 1 or global_scale.numel() != 1:
        raise ValueError(
            f"global_scale must be one number, but has shape {tuple(global_scale.shape)}"
        )


def check_weight(weight: Tensor) -> None:
    if not weight.is_floating_point() or weight.element_size() < 2:
        raise TypeError(f"weight must have a float dtype of 16 bits or more, not {weight.dtype}")
    if weight.dim() != 2 or weight.shape[1] % BLOCK:
        raise ValueError(
            f"weight must be (N, K) with K a multiple of {BLOCK}, not {tuple(weight.shape)}"
        )


def check_quantized(codes: Tensor, scales: Tensor, global_scale: Tensor) -> None:
    live_sizes.check_device("scales", scales, "codes", codes)
    check_global_scale(global_scale, "codes", codes)
    if codes.dtype != torch.uint8:
        raise TypeError(f"codes must be uint8 or float4_e2m1fn_x2, not {codes.dtype}")
    if scales.dtype != torch.uint8:
        raise TypeError(f"scales must be float8_e4m3fn, or its bytes as uint8, not {scales.dtype}")
    if scales.dim() != 2 or codes.shape != (scales.shape[0], scales.shape[1] * BLOCK // 2):
        raise ValueError(
            f"codes and scales must be (N, K / 2) and (N, K / {BLOCK}), but have shapes "
            f"{tuple(codes.shape)} and {tuple(scales.shape)}"
        )


def check_activations(a: Tensor, codes: Tensor) -> None:
    live_sizes.check_device("a", a, "codes", codes)
    if not a.is_floating_point():
        raise TypeError(f"a must have a floating-point dtype, not {a.dtype}")
    if a.dim() < 1 or a.shape[-1] != 2 * codes.shape[1]:
        raise ValueError(
            f"a must be (..., {2 * codes.shape[1]}), as the weight's K is, not {tuple(a.shape)}"
        )
