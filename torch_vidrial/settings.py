"""The environment variables and the setting of PyTorch that the package reads, each when needed."""

import os
from pathlib import Path

from torch_vidrial import _torch_compat


def _switch(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("", "0", "false", "no", "off"):
        return False
    raise ValueError(f"{name} must be 0 or 1, not {os.environ[name]!r}")


def _folder(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(value).expanduser() if value else None


def _count(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value and not value.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(value) if value else None


def strict() -> bool:
    """Whether a CUDA call that no kernel covers is an error."""
    return _switch("TORCH_VIDRIAL_STRICT")


@_torch_compat.constant_under_compile  # Dynamo has a guard of its own on it
def allows_tf32() -> bool:
    """Whether PyTorch's float32 matmul on CUDA may use TF32, whichever of its APIs said so."""
    return bool(_torch_compat.fp32_precision("cuda", "matmul") == "tf32")


def cache_dir() -> Path:
    user_cache = _folder("XDG_CACHE_HOME") or Path(os.path.expanduser("~/.cache"))
    return _folder("TORCH_VIDRIAL_CACHE") or user_cache / "torch_vidrial"


def compile_workers() -> int | None:
    """How many processes may compile kernels ahead of their calls."""
    return _count("TORCH_VIDRIAL_COMPILE_WORKERS")


def local_ranks() -> int | None:
    """How many processes torchrun or mpirun has started on this machine."""
    return _count("LOCAL_WORLD_SIZE") or _count("OMPI_COMM_WORLD_LOCAL_SIZE")


def run_as() -> str | None:
    """An architecture whose kernels and shared memory to use in place of the GPU's own."""
    return os.environ.get("TORCH_VIDRIAL_RUN_AS", "").strip() or None


def backward() -> str | None:
    """The form of attention's backward, in place of the one that suits each call."""
    value = os.environ.get("TORCH_VIDRIAL_BACKWARD", "").strip().lower()
    if value not in ("", "fused", "two_pass"):
        raise ValueError(f"TORCH_VIDRIAL_BACKWARD must be fused or two_pass, not {value!r}")
    return value or None


def always_fp8() -> bool:
    """Whether attention with precision="fp8" quantises even where that is slower."""
    return _switch("TORCH_VIDRIAL_ALWAYS_FP8")


def line_info() -> bool:
    """Whether kernels carry source lines, for Nsight Compute and compute-sanitizer."""
    return _switch("TORCH_VIDRIAL_LINEINFO")


def barrier_timeout() -> bool:
    """Whether a barrier that waits for a second traps."""
    return _switch("TORCH_VIDRIAL_BARRIER_TIMEOUT")


def keep_dir() -> Path | None:
    """Where to write the source, PTX and SASS of each kernel that is used."""
    return _folder("TORCH_VIDRIAL_KEEP")


def emulator_debug() -> bool:
    """Whether emulated kernels are built unoptimised, with their variables, for gdb."""
    return _switch("TORCH_VIDRIAL_EMULATOR_DEBUG")


def host_compiler() -> str:
    return os.environ.get("CXX", "").strip() or "g++"


def nvrtc_dir() -> Path | None:
    """Where to take NVRTC and CUDA's headers from, in place of those that came with PyTorch."""
    return _folder("TORCH_VIDRIAL_NVRTC")


def toolkit_dir() -> Path:
    return _folder("CUDA_HOME") or Path("/usr/local/cuda")
