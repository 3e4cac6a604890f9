"""From the log of NVRTC or GCC to the message that a kernel's author reads."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch_vidrial.jit import headers
from torch_vidrial.jit.program import Program

# NVRTC lists the instantiations that led to an error below it, and GCC above. Both go outwards.
_NVRTC_ERROR = re.compile(
    r"^(\S.*?)\((\d+)\): (?:catastrophic )?error: (.*)((?:\n .*|\n.*: note #.*)*)", re.M
)
_NVRTC_CALLER = re.compile(r" at line (?P<line>\d+) of (?P<path>.*)")
_GCC_ERROR = re.compile(r"^(\S.*?):(\d+):\d+: (?:fatal )?error: (.*)", re.M)
_GCC_CALLER = re.compile(r"^(?P<path>\S.*?):(?P<line>\d+):\d+:   (?:required|in) ", re.M)
_ASSERTION = re.compile(r'static assertion failed(?: with "(.+)"|: (.+))')


class Error(NamedTuple):
    message: str
    places: list[tuple[str, int]]  # its own file and line, and then those of its callers

    @property
    def sentence(self) -> str | None:
        """That of a static_assert."""
        found = _ASSERTION.fullmatch(self.message)
        return found and (found[1] or found[2])


def errors_in(log: str) -> Iterator[Error]:
    def error(found: re.Match[str], callers: Iterator[re.Match[str]]) -> Error:
        places = [(found[1], found[2]), *(each.group("path", "line") for each in callers)]
        return Error(found[3], [(path, int(line)) for path, line in places])

    for found in _NVRTC_ERROR.finditer(log):
        yield error(found, _NVRTC_CALLER.finditer(found[4]))
    start = 0
    for found in _GCC_ERROR.finditer(log):
        yield error(found, _GCC_CALLER.finditer(log, start, found.start()))
        start = found.end()


def _failed_assertion(program: Program, log: str) -> str | None:
    """If the first error is a static_assert's, its sentence and the kernel's lines that led to it.

    Later errors mostly follow from it. The toolchain's own assertions make no sense without them.
    """
    first = next(errors_in(log), None)
    if first is None or not first.sentence:
        return None
    generated, *included = map(os.fsdecode, program.read().paths)
    if first.places[0][0] not in (generated, *included):
        return None
    core = tuple(str(headers.own_dir() / "vidrial" / name) + os.sep for name in ("core", "arch"))
    lines = [f"static assertion failed: {first.sentence}"]
    for path, line in dict.fromkeys(first.places):
        if path in included and not path.startswith(core):
            source = b"".join(Path(path).read_bytes().splitlines()[line - 1 : line]).strip()
            lines += [f"  {path}:{line}", f"    {source.decode(errors='replace')}"]
    return "\n".join(lines)


def _stray_character(log: str) -> str:
    """Code pasted from a page may hold a character that looks like a space, a quote or a minus."""
    found = re.search(r"unrecognized token\n.*?([^\0-\x7f])", log)
    if not found:
        return ""
    name = unicodedata.name(found[1], "a control character")
    return f"\nThat line holds U+{ord(found[1]):04X}, {name}: retype it in ASCII."


class CompileError(RuntimeError):
    """`log` is all that the compiler said."""

    def __init__(self, name: str, config: str, log: str, first_error: str, shown: str = "") -> None:
        super().__init__(f"{name} did not compile with\n{config}\n\n{shown or log.strip()}")
        self.log, self.first_error = log, first_error

    @staticmethod
    def of(program: Program, log: str) -> "CompileError":
        assertion = _failed_assertion(program, log)
        shown = assertion or log.strip() + _stray_character(log)
        lines = shown.splitlines()
        first = next((line for line in lines if assertion or "error" in line), lines[0])
        return CompileError(program.name, program.config, log, first, shown)
