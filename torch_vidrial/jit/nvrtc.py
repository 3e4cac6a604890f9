"""NVRTC itself, through ctypes: cuda-bindings loads only the major version that it was built for.

Run as a script, this file compiles one pickled request from standard input. It imports nothing
from the package, so such a worker starts without loading torch.
"""

import ctypes
import functools
import os
import pickle
import sys
from ctypes import byref


@functools.cache
def _load(library: str) -> ctypes.CDLL:
    loaded = ctypes.CDLL(library)
    loaded.nvrtcGetErrorString.restype = ctypes.c_char_p
    return loaded


def _call(library: str, function: str, *arguments: object) -> None:
    if status := getattr(_load(library), function)(*arguments):
        raise RuntimeError(f"{function} failed: {_load(library).nvrtcGetErrorString(status)!r}")


def version(library: str) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call(library, "nvrtcVersion", byref(major), byref(minor))
    return major.value, minor.value


def capabilities(library: str) -> list[int]:
    """Those that it compiles for, such as 90."""
    count = ctypes.c_int()
    _call(library, "nvrtcGetNumSupportedArchs", byref(count))
    found = (ctypes.c_int * count.value)()
    _call(library, "nvrtcGetSupportedArchs", found)
    return list(found)


def _load_builtins(library: str) -> None:
    """NVRTC opens them by name alone, and not every release then looks in its own folder."""
    name = "libnvrtc-builtins.so.{}.{}".format(*version(library))
    if os.path.isfile(path := os.path.join(os.path.dirname(library), name)):
        ctypes.CDLL(path)


def compile_source(
    library: str, files: dict[bytes, bytes], options: list[str]
) -> tuple[bytes, str, str]:
    """Compiles the first of the named files, which may include the others.

    Returns the cubin, the PTX and the log. The first two are empty after an error.
    """
    (name, *names), (source, *headers) = files, files.values()
    program, call = ctypes.c_void_p(), functools.partial(_call, library)

    def array(strings: list[bytes]) -> object:
        return (ctypes.c_char_p * len(strings))(*strings)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        call(f"nvrtcGet{what}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def fetch_text(what: str) -> str:
        return fetch(what).rstrip(b"\0").decode(errors="replace")

    _load_builtins(library)
    included = len(names), array(headers), array(names)
    call("nvrtcCreateProgram", byref(program), source, name, *included)
    try:
        call("nvrtcCompileProgram", program, len(options), array([*map(os.fsencode, options)]))
    except RuntimeError as error:
        log = fetch_text("ProgramLog").replace(f' in the compilation of "{name.decode()}"', "")
        return b"", "", log or str(error)
    else:
        return fetch("CUBIN"), fetch_text("PTX"), fetch_text("ProgramLog")
    finally:
        call("nvrtcDestroyProgram", byref(program))


if __name__ == "__main__":
    pickle.dump(compile_source(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
