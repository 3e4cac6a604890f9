"""NVRTC itself.

Run as a script, this file compiles one pickled request from standard input. It imports nothing
from the package, so such a worker starts without loading torch.
"""

import pickle
import sys
from typing import Any


def _checked(status: int, *values: Any) -> Any:
    if status != 0:
        raise RuntimeError(f"NVRTC failed: {status!r}")
    return values[0] if len(values) == 1 else values


def _ask(question: str) -> Any:
    try:
        from cuda.bindings import nvrtc

        return _checked(*getattr(nvrtc, question)())
    except (ImportError, RuntimeError) as error:
        advice = "pip install 'cuda-bindings>=13,<14' 'nvidia-cuda-nvrtc>=13,<14'"
        raise RuntimeError(f"NVRTC cannot be loaded ({error}): {advice}") from error


def version() -> tuple[int, int]:
    major, minor = _ask("nvrtcVersion")
    return major, minor


def capabilities() -> list[int]:
    """Those that it compiles for, such as 90."""
    return list(_ask("nvrtcGetSupportedArchs"))


def compile_source(files: dict[bytes, bytes], options: list[str]) -> tuple[bytes, str, str]:
    """Compiles the first of the named files, which may include the others.

    Returns the cubin, the PTX and the log. The first two are empty after an error.
    """
    from cuda.bindings import nvrtc

    (name, *names), (source, *headers) = files, files.values()
    program = _checked(*nvrtc.nvrtcCreateProgram(source, name, len(names), headers, names))

    def fetch(what: str) -> bytes:
        buffer = bytearray(_checked(*getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        _checked(*getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    def fetch_text(what: str) -> str:
        return fetch(what).rstrip(b"\0").decode(errors="replace")

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = fetch_text("ProgramLog")
        if status != 0:
            log = log.replace(f' in the compilation of "{name.decode()}"', "")
            return b"", "", log or repr(status)
        return fetch("CUBIN"), fetch_text("PTX"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


if __name__ == "__main__":
    sys.path[:], request = pickle.load(sys.stdin.buffer)
    pickle.dump(compile_source(*request), sys.stdout.buffer)
