"""Telling the user that PyTorch, and not one of our kernels, is about to run on the GPU."""

import warnings
from typing import Any

from torch_vidrial import _torch_compat, settings
from torch_vidrial.jit.call import tensors_in
from torch_vidrial.runtime import reporting

NO_BACKWARD = "gradients are needed, and it has no backward kernel"


class FallbackWarning(UserWarning):
    """A CUDA call ran on PyTorch because no kernel covers it."""


class FallbackError(RuntimeError):
    """The same, with TORCH_VIDRIAL_STRICT=1."""


_announced: set[tuple[str, str]] = set()


@_torch_compat.constant_under_compile  # which then calls it while tracing
def announce(op: str, reason: str) -> None:
    """Warns once for each op and reason, or raises in strict mode."""
    if settings.strict():
        raise FallbackError(f"no kernel runs {op} here: {reason}. TORCH_VIDRIAL_STRICT is set.")
    reporting.note(op, reason)
    warn(op, reason)


@_torch_compat.constant_under_compile
def warn(op: str, reason: str) -> None:
    if (op, reason) not in _announced:
        _announced.add((op, reason))
        warnings.warn(f"{op} falls back to PyTorch: {reason}", FallbackWarning, stacklevel=3)


def filled(op: str, planned: Any, values: Any) -> Any:
    """A reference's values in the planned results, whose strides the fake function has promised."""
    for result, value in zip(tensors_in(planned), tensors_in(values), strict=True):
        if result.shape != value.shape:
            raise RuntimeError(
                f"the reference of {op} gave the shape {tuple(value.shape)}, "
                f"but its Call has {tuple(result.shape)}"
            )
        result.copy_(value)
    return planned
