"""Writes a kernel's intermediate forms to a folder, for people to read."""

import os
import shutil
import subprocess
import warnings
from pathlib import Path

from torch_vidrial import settings
from torch_vidrial.jit.binary import Binary
from torch_vidrial.jit.headers import wheel_dirs
from torch_vidrial.jit.program import Program


def find_disassembler() -> str | None:
    """nvdisasm: on the path, in a toolkit, or in the wheel of Triton, which comes with torch."""
    folders = [settings.toolkit_dir() / "bin", *wheel_dirs("triton", "backends/nvidia/bin")]
    path = os.pathsep.join([*os.get_exec_path(), *map(str, folders)])
    return shutil.which("nvdisasm", path=path)


def write(folder: Path, program: Program, binary: Binary, ptx: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernel.cu").write_text(program.source)
    (folder / "kernel.ptx").write_text(ptx)
    (folder / "kernel.cubin").write_bytes(binary.cubin)
    (folder / "compiler.log").write_text(binary.log)
    if disassembler := find_disassembler():
        command = [disassembler, "--print-code", "--print-line-info", str(folder / "kernel.cubin")]
        listing = subprocess.run(command, capture_output=True, text=True, check=False)
        (folder / "kernel.sass").write_text(listing.stdout or listing.stderr)
    else:
        warnings.warn("nvdisasm was not found, so no SASS is kept", stacklevel=1)
