"""Telling the user that PyTorch, and not one of our kernels, is about to run on the GPU."""

import warnings

import torch

from torch_vidrial import settings


class FallbackWarning(UserWarning):
    """A CUDA call ran on PyTorch because no kernel covers it."""


class FallbackError(RuntimeError):
    """The same, with TORCH_VIDRIAL_STRICT=1."""


_announced: set[tuple[str, str]] = set()


def announce(op: str, reason: str) -> None:
    """Warns once for each op and reason, or raises in strict mode."""
    if settings.strict():
        raise FallbackError(f"no kernel runs {op} here: {reason}. TORCH_VIDRIAL_STRICT is set.")
    if (op, reason) not in _announced:
        _announced.add((op, reason))
        warnings.warn(f"{op} falls back to PyTorch: {reason}", FallbackWarning, stacklevel=2)


# torch.compile then calls it while tracing and leaves it out of the graph. This is all that
# torch.compiler.assume_constant_result does, less the second that it takes to import Dynamo.
announce._dynamo_marked_constant = True  # type: ignore[attr-defined]


def toolchain_gap() -> str | None:
    """Why no kernel at all can run with this build of PyTorch, if so."""
    version = torch.version.cuda
    if version is None or int(version.split(".")[0]) < 13:
        return f"kernels need a CUDA 13 build of PyTorch, and this is {torch.__version__}"
    return None
