"""Compiled kernels on disk. Entries are disposable: any that cannot be read is compiled again.

There are no locks. Processes that miss together each compile, and publish the same entry.
"""

import io
import tempfile
import warnings
import zipfile
from pathlib import Path

from torch_vidrial import files, settings
from torch_vidrial.jit.binary import Binary


def _path(name: str, key: str) -> Path:
    return settings.cache_dir() / "kernels" / f"{name}-{key}.zip"


def unwritable_reason() -> str | None:
    try:
        settings.cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=settings.cache_dir()).close()
    except OSError as error:
        return str(error.strerror)
    return None


def load(name: str, key: str) -> Binary | None:
    try:
        with zipfile.ZipFile(_path(name, key)) as entry:  # reading checks each member's CRC
            return Binary(name, entry.read("kernel.cubin"), entry.read("compiler.log").decode())
    except Exception:  # a damaged archive raises many kinds of error
        return None


def save(binary: Binary, key: str) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as entry:
        entry.writestr("kernel.cubin", binary.cubin)
        entry.writestr("compiler.log", binary.log)
    try:
        files.publish(_path(binary.name, key), content.getvalue())
    except OSError as error:
        warnings.warn(
            f"torch_vidrial cannot write to {settings.cache_dir()} ({error.strerror}), so every "
            "process compiles its kernels again. Set TORCH_VIDRIAL_CACHE to a writable folder.",
            stacklevel=1,
        )
