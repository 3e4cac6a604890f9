"""Argument checks. Each error names its argument, and comes before any launch."""

from collections.abc import Sequence

from torch import Tensor

from torch_vidrial.ops import live_sizes


def check_operands(a: Tensor, b: Tensor) -> None:
    live_sizes.check_device("b", b, "a", a)
    if a.dtype != b.dtype or not a.is_floating_point():
        raise TypeError(
            f"a and b must have one floating-point dtype, but have {a.dtype} and {b.dtype}"
        )
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            "a and b must be (..., M, K) and (..., K, N), but have shapes "
            f"{tuple(a.shape)} and {tuple(b.shape)}"
        )


def check_sizes(sizes: Sequence[Tensor | None], a: Tensor, batch: tuple[int, ...]) -> None:
    for name, size in zip("mnk", sizes, strict=True):
        if size is not None:
            live_sizes.check_integers(name, size, "a", a)
            if size.dim() and tuple(size.shape) != batch:
                each = f", or one for each product, {batch}" if batch else ""
                raise ValueError(
                    f"{name} must be one size with no dimensions{each}, "
                    f"but has shape {tuple(size.shape)}"
                )
