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


def version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        major, minor = _checked(*nvrtc.nvrtcVersion())
    except (ImportError, RuntimeError) as error:
        advice = "pip install 'cuda-bindings>=13,<14' 'nvidia-cuda-nvrtc>=13,<14'"
        raise RuntimeError(f"NVRTC cannot be loaded ({error}): {advice}") from error
    return major, minor


def compile_source(name: str, source: str, options: list[str]) -> tuple[bytes, str, str]:
    """Returns the cubin, the PTX and the log. The first two are empty after an error."""
    from cuda.bindings import nvrtc

    program = _checked(*nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], []))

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
            return b"", "", log or repr(status)
        return fetch("CUBIN"), fetch_text("PTX"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


if __name__ == "__main__":
    sys.path[:], request = pickle.load(sys.stdin.buffer)
    pickle.dump(compile_source(*request), sys.stdout.buffer)
