"""A digest of a Python function's source, and of what it uses of its author's other code.

Triton's own key covers line numbers and Triton's library, and so would outdate records too often.
"""

import ast
import contextlib
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

_LIBRARIES = {"cuda", "cutlass", "numpy", "torch", "triton", *sys.stdlib_module_names}


def undecorated(x: Any) -> Any:
    if type(x).__module__.startswith("triton."):  # perhaps a kernel or a tl.constexpr
        own = getattr(x, "__dict__", {})
        return own.get("fn", own.get("value", x))
    return inspect.unwrap(x) if inspect.isfunction(x) else x


def _is_constant(x: Any) -> bool:
    if isinstance(x, tuple | list):
        return all(map(_is_constant, x))
    return isinstance(x, int | float | str) or type(x).__name__ == "dtype"


def _scope_of(x: Any) -> dict[str, Any]:
    if inspect.isclass(x):
        return vars(sys.modules[x.__module__])
    scope = dict(x.__globals__)
    for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            scope[name] = cell.cell_contents
    return scope


def _used(tree: ast.AST, scope: dict[str, Any]) -> Iterator[Any]:
    """The values of its global names, and of the attributes of modules."""
    nodes = list(ast.walk(tree))
    local = {x.arg for x in nodes if isinstance(x, ast.arg)}
    local |= {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}

    def value_of(node: ast.AST) -> Any:
        if isinstance(node, ast.Name) and node.id not in local:
            return scope.get(node.id)
        if isinstance(node, ast.Attribute) and inspect.ismodule(module := value_of(node.value)):
            return vars(module).get(node.attr)
        return None

    return map(value_of, nodes)


def _texts(x: Any, seen: set[Any]) -> Iterator[str]:
    if _is_constant(x := undecorated(x)):
        yield repr(x)
    elif (inspect.isfunction(x) or inspect.isclass(x)) and x not in seen:
        seen.add(x)
        if str(x.__module__).partition(".")[0] in _LIBRARIES:
            return
        # Some have no source of their own, such as a lambda within an expression.
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            source = textwrap.dedent(inspect.getsource(x))
            tree: Any = ast.parse(source).body[0]
            # Once the CuTe DSL has traced a function, its source begins after the decorators.
            tree.decorator_list = []
            yield from source.splitlines()[tree.lineno - 1 :]
            for used in _used(tree, _scope_of(x)):
                yield from _texts(used, seen)


def digest(function: Any) -> str:
    """Neither the function's place in its file nor the rest of that file enters it."""
    return hashlib.sha256("\n".join(_texts(function, set())).encode()).hexdigest()
