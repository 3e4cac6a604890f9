"""Puts the lines of a kernel's source into the runtime's report."""

import linecache
import re
import subprocess
from pathlib import Path

from torch_vidrial.jit import headers, toolchain

# Every kernel passes through these, so their lines tell nothing.
_PLUMBING = (
    "vidrial/emulator/",
    "vidrial/arch/host/",
    "vidrial/core/entry.cuh",
    "vidrial/core/layout.cuh",
)


class EmulatorError(RuntimeError):
    """A kernel did what is wrong on a GPU, or may be."""


def _source_lines(library: Path, offsets: list[str]) -> str:
    """The innermost first."""
    if not offsets:
        return ""
    command = ["addr2line", "--inlines", "--exe", str(library), *(f"{int(n):x}" for n in offsets)]
    places = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    others = headers.host_toolchain_dirs(toolchain.current().include_dir)
    hidden = (*(f"{headers.own_dir()}/{x}" for x in _PLUMBING), *others)
    lines = []
    for path, number in dict.fromkeys(re.findall(r"^(.+):(\d+)", places.stdout, re.MULTILINE)):
        linecache.checkcache(path)
        if not path.startswith(tuple(map(str, hidden))) and Path(path).is_file():
            lines.append(f"  {path}:{number}: {linecache.getline(path, int(number)).strip()}\n")
    return "".join(lines)


def error(name: str, library: Path, report: str) -> EmulatorError:
    def resolve(frames: re.Match[str]) -> str:
        return _source_lines(library, frames[1].split())

    return EmulatorError(f"{name}: " + re.sub(r"^@(.*)\n", resolve, report, flags=re.M).rstrip())
