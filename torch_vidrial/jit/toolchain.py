"""Which NVRTC compiles the kernels: the one that the user names, or else PyTorch's own."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from torch_vidrial import settings
from torch_vidrial.jit import nvrtc

OLDEST = 12, 8
# The folders of the library and of CUDA's headers: in wheels, in a toolkit, and in conda's form.
_LAYOUTS = [
    ("nvidia/cu13/lib", "nvidia/cu13/include"),
    ("nvidia/cuda_nvrtc/lib", "nvidia/cuda_runtime/include"),
    ("lib64", "include"),
    ("lib", f"targets/{os.uname().machine}-linux/include"),
    ("lib", "include"),
]
_HASHED_BYTES = 1 << 16


class ToolchainError(RuntimeError):
    pass


@dataclass(frozen=True)
class Toolchain:
    library: str
    include_dir: Path  # CUDA's headers, of the same major version
    version: tuple[int, int]
    capabilities: tuple[int, ...]
    digest: str  # of the library, for `version` is the same in all its patch releases

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)


def _digest(library: Path) -> str:
    """Of its size and its two ends, at one of which lies the linker's build ID."""
    size = library.stat().st_size
    with library.open("rb") as file:
        ends = [os.pread(file.fileno(), _HASHED_BYTES, at) for at in (0, size - _HASHED_BYTES)]
    return hashlib.sha256(b"%d" % size + b"".join(ends)).hexdigest()


def _candidates(roots: Iterable[Path], major: str) -> Iterator[tuple[Path, Path]]:
    """The wheels of a library and of its headers need not be installed in one place."""
    for root in (roots := list(roots)):
        for libraries, headers in _LAYOUTS:
            places = roots if headers.startswith("nvidia") else [root]
            for library in sorted((root / libraries).glob(f"libnvrtc.so.{major}")):
                folders = (place / headers for place in (root, *places))
                yield from ((library, x) for x in folders if (x / "cuda_bf16.h").is_file())


@functools.cache
def _find(chosen: Path | None, torch_cuda: str | None) -> Toolchain:
    if chosen:
        found = next(_candidates([chosen], "[0-9][0-9]"), None)
        if not found:
            raise ValueError(
                f"TORCH_VIDRIAL_NVRTC is {chosen}, which does not hold libnvrtc and CUDA's headers"
            )
    else:
        # The driver may be too old for the binaries of a later major version than PyTorch's.
        major = torch_cuda.split(".")[0] if torch_cuda else "13"
        roots = [*(Path(x) for x in sys.path if x), Path(sys.prefix), settings.toolkit_dir()]
        if not (found := next(_candidates(roots, major), None)):
            suffix = "-cu12" if major == "12" else f"=={major}.*"
            raise ToolchainError(
                f"NVRTC {major} and its headers were not found: set TORCH_VIDRIAL_NVRTC, or "
                f"pip install 'nvidia-cuda-nvrtc{suffix}' 'nvidia-cuda-runtime{suffix}'"
            )
    library, include_dir = (path.absolute() for path in found)
    try:
        version, capabilities = nvrtc.version(str(library)), nvrtc.capabilities(str(library))
    except OSError as error:
        raise ToolchainError(f"NVRTC cannot be loaded: {error}") from error
    return Toolchain(str(library), include_dir, version, tuple(capabilities), _digest(library))


def current() -> Toolchain:
    return _find(settings.nvrtc_dir(), torch.version.cuda)


def unsupported_reason(capability: int | None = None) -> str | None:
    """Why no kernel at all can run with this PyTorch and NVRTC, or on a GPU of this capability."""
    if torch.version.cuda is None:
        return f"kernels need a CUDA build of PyTorch, and this is {torch.__version__}"
    try:
        found = current()
    except ToolchainError as error:
        return str(error)
    advice = "install a newer CUDA build of PyTorch, or set TORCH_VIDRIAL_NVRTC"
    if found.version < OLDEST:
        return "kernels need NVRTC {}.{} or newer, ".format(*OLDEST) + f"not {found}: {advice}"
    if capability is not None and capability not in found.capabilities:
        return f"{found} does not know sm_{capability}: {advice}"
    return None
