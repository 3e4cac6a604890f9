"""The plain formula where TF32 is allowed: the same one, with each product's operands rounded."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import settings
from torch_vidrial._torch_compat import TorchDispatchMode

_aten = torch.ops.aten
# Every matmul, einsum and linear comes down to these. Their last two arguments are the factors.
_PRODUCTS = (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm, _aten.mv, _aten.addmv, _aten.dot)


def rounded(x: Tensor) -> Tensor:
    """To the nearest TF32, as `round_to_tf32` in core/tf32_gemm.cuh."""
    bits = x.resolve_neg().view(torch.int32)
    bits = torch.where(x.abs() < float.fromhex("0x1.ffep127"), bits + 0x1000, bits)
    return (bits & ~0x1FFF).view(torch.float32)


class _RoundedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _PRODUCTS and args[-1].dtype == torch.float32:
            args = (*args[:-2], *map(rounded, args[-2:]))
        with self:  # in inference mode, an op such as matmul arrives whole
            result = func.decompose(*args, **kwargs or {})
        return func(*args, **kwargs or {}) if result is NotImplemented else result


def at_matmul_precision() -> contextlib.AbstractContextManager[Any]:
    """Where TF32 is allowed, PyTorch's float32 products within it do use TF32, on any device.

    Left alone they may not: the CPU never does, and cuBLAS does only at some sizes.
    """
    return _RoundedProducts() if settings.allows_tf32() else contextlib.nullcontext()
