"""The languages of a kernel's body. Each is imported only once a body is written in it."""

from typing import Any

from torch_vidrial.jit.bodies.interface import Body


def in_python(name: str, function: Any) -> Body:
    if type(function).__module__.startswith("triton."):
        from torch_vidrial.jit.bodies.triton import TritonBody

        return TritonBody(name, function)
    # The decorator's wrapper is a plain function, of the DSL's own module.
    if getattr(function, "__globals__", {}).get("__name__", "").startswith("cutlass."):
        from torch_vidrial.jit.bodies.cute_dsl import CuteBody

        return CuteBody(name, function)
    raise TypeError(
        f"the body of {name} must be a @triton.jit or a @cute.jit function, not {function!r}"
    )
