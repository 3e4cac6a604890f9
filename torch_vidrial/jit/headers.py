"""Where headers are, and digests of the toolchain's and of a kernel's own."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torch_vidrial import settings
from torch_vidrial.jit.toolchain import ToolchainError

_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]')
_THIRD_PARTY = Path(__file__).resolve().parent.parent / "third_party"  # setup.py fills it


@functools.cache
def own_dir() -> Path:
    """The folder that holds vidrial/: inside the package once installed, csrc/ in a checkout."""
    package = Path(__file__).resolve().parent.parent
    installed = package / "include"
    return installed if (installed / "vidrial").is_dir() else package.parent / "csrc"


def wheel_dirs(package: str, below: str) -> Iterator[Path]:
    """Not by import: CUDA 12's wheels make `nvidia` a package, which hides those elsewhere."""
    return (Path(root, package, below).absolute() for root in sys.path if root)


def _find(marker: str, candidates: Sequence[Path], requirement: str) -> Path:
    for folder in candidates:
        if (folder / marker).is_file():
            return folder
    raise ToolchainError(f"the header {marker} was not found: pip install '{requirement}'")


def _include_dirs(package: str, below: str) -> list[Path]:
    return [*wheel_dirs(package, below), settings.toolkit_dir() / "include"]


@functools.cache
def toolchain_dirs(cuda: Path) -> tuple[Path, ...]:
    """CuTe, CCCL, and CUDA's headers in `cuda`. The first two have wheels for a bare checkout."""
    cutlass = [_THIRD_PARTY, *_include_dirs("cutlass_library", "source/include")]
    cute = _find("cute/layout.hpp", cutlass, "nvidia-cutlass==4.2.*")
    around_cccl = [_THIRD_PARTY, *_include_dirs("nvidia", "cu13/include")]
    parent = _find("cccl/cuda/std/cstdint", around_cccl, "nvidia-cuda-cccl==13.0.*")
    # CuTe includes <cccl/...> too. `cuda` may hold another CCCL, and `parent` another CUDA.
    return tuple(dict.fromkeys((cute, parent / "cccl", cuda, parent)))


@functools.cache
def host_toolchain_dirs(cuda: Path) -> tuple[Path, ...]:
    """NVRTC has CUDA's keywords built in, and the host's compiler needs them from a header."""
    candidates = [cuda, *_include_dirs("nvidia", "cu13/include")]
    keywords = _find("crt/host_defines.h", candidates, "nvidia-cuda-crt")
    return tuple(dict.fromkeys((*toolchain_dirs(cuda), keywords)))


def _read(path: str) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    content = Path(path).read_bytes()
    return hashlib.sha256(content).digest(), _INCLUDE.findall(content)


def _digest(names: Iterable[bytes], folders: Sequence[Path]) -> str:
    """Of the named headers and those that they reach, as far as they lie within `folders`.

    Every #include counts, whatever #if surrounds it: too many headers is safe, too few is not.
    """
    digests, visited = set(), set()
    pending: list[tuple[str | None, bytes]] = [(None, name) for name in names]
    while pending:
        beside, name = entry = pending.pop()
        if entry in visited:
            continue
        visited.add(entry)
        roots = [Path(beside), *folders] if beside else folders
        paths = (os.path.join(root, os.fsdecode(name)) for root in roots)
        path = next(filter(os.path.isfile, paths), None)
        if path is None:
            continue
        digest, nested = _read(path)
        digests.add(name + b":" + digest)
        folder = os.path.realpath(os.path.dirname(path))
        pending += [(folder if quote == b'"' else None, inner) for quote, inner in nested]
    return hashlib.sha256(b"\n".join(sorted(digests))).hexdigest()


@functools.cache
def toolchain_digest(names: frozenset[bytes], cuda: Path) -> str:
    # Hundreds of files that only an install changes, so a process reads them once.
    return _digest(names, toolchain_dirs(cuda))


def local_digest(header: Path) -> str:
    """Covers a header and those that it includes from beside it. Stored records hold this value."""
    return _digest([os.fsencode(header.name)], [header.parent])
