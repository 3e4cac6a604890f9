"""What the built-in ops and kernels share."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_vidrial.jit import headers
from torch_vidrial.jit.call import Call
from torch_vidrial.runtime import short_form
from torch_vidrial.runtime.kernel import Kernel
from torch_vidrial.tuning.space import NoTuning

DTYPES = torch.bfloat16, torch.float16
E4M3 = torch.float8_e4m3fn
# Positions, their differences and counts of tiles are 32-bit in the kernels.
LARGEST_COUNT = 1 << 29
KERNELS: dict[str, Kernel] = {}  # by their names on the command line


def kernel(
    name: str, header: str, struct: str, listed_as: str = "", **options: Any
) -> Callable[[Callable[..., Call[Any]]], Kernel]:
    """`tv.kernel` within csrc/vidrial, by default for a kernel that an op of ours runs."""
    options = dict[str, Any](tuning=NoTuning, repeatable=True, register=False) | options
    path = headers.own_dir() / "vidrial" / header
    define = short_form.kernel(
        f"vidrial::{name}", header=path, struct=f"vidrial::{struct}", **options
    )
    return lambda plan: KERNELS.setdefault(listed_as or name.lstrip("_"), define(plan))


def example_of(params: Callable[..., Any]) -> Callable[..., tuple[Any]]:
    """For a kernel whose one input is its op's params."""
    return functools.wraps(params)(lambda *args, **case: (params(*args, **case),))


def unsupported_dtype(dtype: torch.dtype, takes_float32: bool = False) -> str | None:
    if dtype in DTYPES or (takes_float32 and dtype == torch.float32):
        return None
    names = "bfloat16, float16 and float32" if takes_float32 else "bfloat16 and float16"
    return f"its kernels take {names}, not {dtype}"


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """For a reference, which must compute in the dtypes that it is given."""
    if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
