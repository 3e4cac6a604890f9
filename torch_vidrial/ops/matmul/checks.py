"""Argument checks. Each error names its argument, and comes before any launch."""

from collections.abc import Sequence

from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.matmul.reference import ACTIVATIONS


def check_operands(a: Tensor, b: Tensor, name: str = "b") -> None:
    live_sizes.check_device(name, b, "a", a)
    if a.dtype != b.dtype or not a.is_floating_point():
        raise TypeError(
            f"a and {name} must have one floating-point dtype, but have {a.dtype} and {b.dtype}"
        )
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"a and {name} must be (..., M, K) and (..., K, N), but have shapes "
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


def new_product(a: Tensor, b: Tensor, *sizes: Tensor | None) -> Tensor:
    """Checks a call of the matmul op, and allocates its result."""
    check_operands(a, b)
    if a.dim() > 3 or a.shape[:-2] != b.shape[:-2]:
        raise ValueError(
            f"the op takes two matrices or two equal batches, not {a.shape} and {b.shape}"
        )
    check_sizes(sizes, a, tuple(a.shape[:-2]))
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


def check_dual(a: Tensor, b_gate: Tensor, b_up: Tensor, activation: str) -> None:
    check_operands(a, b_gate, "b_gate")
    check_operands(a, b_up, "b_up")
    if b_gate.dim() != 2 or b_gate.shape != b_up.shape:
        raise ValueError(
            "b_gate and b_up must be matrices of one shape, but have shapes "
            f"{tuple(b_gate.shape)} and {tuple(b_up.shape)}"
        )
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")


def check_groups(a: Tensor, b: Tensor, offs: Tensor) -> None:
    check_operands(a, b)
    if min(a.dim(), b.dim()) > 2 or max(a.dim(), b.dim()) > 3:
        raise ValueError(
            "with offs, one of a and b must have 2 dimensions and the other 2 or 3, but they have "
            f"shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )
    live_sizes.check_integers("offs", offs, "a", a)
    groups = tuple(a.shape[:-2] or b.shape[:-2])
    if offs.dim() != 1 or (groups and offs.shape != groups):
        raise ValueError(
            f"offs must hold one end for each group, {groups or '(groups,)'}, "
            f"but has shape {tuple(offs.shape)}"
        )
