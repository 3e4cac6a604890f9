"""Builds the emulator's runtime and its kernels as shared libraries, with ninja and GCC."""

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from torch_vidrial import settings
from torch_vidrial.jit import headers, snapshot

RUNTIME = "vidrial_emulator"
# Fortified code refuses to jump to another stack, and calls other functions than those wrapped.
_FLAGS = (
    *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE", "-fcf-protection=none"),
    *("-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-DNDEBUG", "-w", "-Wno-psabi"),
)
RUNTIME_FLAGS = (*_FLAGS, "-O2")
# This sanitizer has no library: each load, store and index calls runtime/sanitizer.h.
_KERNEL_FLAGS = (
    *_FLAGS,
    *("-fsanitize=kernel-address,bounds-strict,alignment", "-fno-sanitize-recover=bounds-strict"),
    *("--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0"),
    *("--param=asan-globals=0", "-fstack-clash-protection", "-fno-stack-protector"),
    *("-fno-extern-tls-init", "-fno-threadsafe-statics", "-fno-exceptions", "-fno-plt"),
    *("-fno-builtin-printf", "-fno-optimize-sibling-calls", "-gdwarf-4", "-DVIDRIAL_EMULATED"),
    "--param=ggc-min-heapsize=1048576",  # in KiB. GCC's collections take a tenth, and free little.
)
_LINK_RUNTIME = ("-Wl,-Bsymbolic-functions", f"-Wl,-soname,lib{RUNTIME}.so", "-ldl", "-lrt")
_LINK_KERNEL = ("-Wl,-z,defs,--wrap=memcpy,--wrap=memset,--wrap=printf", f"-l{RUNTIME}")
_precompiling = threading.Lock()


def kernel_flags() -> tuple[str, ...]:
    return (*_KERNEL_FLAGS, *(("-O0", "-g") if settings.emulator_debug() else ("-O1", "-g1")))


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="vidrial-emulator-")


def folder() -> Path:
    """This process's. Loaded libraries stay in it, for gdb and for reports."""
    with _precompiling:
        return Path(_folder().name)


@functools.cache
def _version_of(compiler: str) -> str:
    if not shutil.which(compiler):
        raise RuntimeError(f"tv.emulate needs GCC 11 or later, and {compiler} was not found")
    asked = subprocess.run([compiler, "--version"], capture_output=True, text=True, check=False)
    if "Free Software Foundation" not in asked.stdout:
        raise RuntimeError(f"tv.emulate needs GCC 11 or later, and {compiler} is not GCC: set CXX")
    return asked.stdout + os.uname().machine


def version() -> str:
    return _version_of(settings.host_compiler())


def _ninja(where: Path, output: str, source: str, arguments: Sequence[str]) -> tuple[bool, str]:
    """Whether `output` is up to date, and what the compiler said."""
    import ninja

    command = shlex.join([settings.host_compiler(), source, "-o", output, *arguments])
    rules = f"rule gcc\n  command = {ninja.escape(command)}\nbuild {output}: gcc {source}\n"
    (where / "build.ninja").write_bytes(os.fsencode(rules))
    run = subprocess.run(
        [Path(ninja.BIN_DIR, "ninja"), "--quiet"],
        cwd=where,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    lines = (run.stdout + run.stderr).splitlines()
    said = [line for line in lines if line != command and not line.startswith(("FAILED", "ninja"))]
    return run.returncode == 0, "\n".join(said or lines * run.returncode)


def _toolchain_header(flags: Sequence[str]) -> Path:
    """GCC takes the precompiled form beside it. That takes two compiles' time, so it waits for a
    second kernel."""
    where = folder() / f"toolchain{hash(tuple(flags)):x}"
    header = where / "toolchain.h"
    with _precompiling:
        if header.exists():
            _ninja(where, "toolchain.h.gch", header.name, flags)
        else:
            where.mkdir()
            shutil.copyfile(headers.own_dir() / "vidrial/emulator/toolchain.h", header)
    return header


def compile_source(files: dict[bytes, bytes], flags: Sequence[str]) -> tuple[bytes, str, str]:
    """As NVRTC's, with a library in place of the cubin, and no PTX. A kernel needs the runtime in
    `folder()`."""
    link: Sequence[str] = _LINK_RUNTIME
    if "-DVIDRIAL_EMULATED" in flags:
        link = ("-include", str(_toolchain_header(flags)), f"-L{folder()}", *_LINK_KERNEL)
    with tempfile.TemporaryDirectory(dir=folder()) as name:
        where = Path(name)
        for position, text in enumerate(files.values()):
            text = text.replace(b'"%s/' % snapshot.NOWHERE, b'"')
            (where / f"{position}.cu").write_bytes(text)
        (where / "library.cpp").write_text('#include "0.cu"\n')
        built, log = _ninja(where, "library.so", "library.cpp", ["-shared", *flags, *link])
        return (where / "library.so").read_bytes() if built else b"", "", log
