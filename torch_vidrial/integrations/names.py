"""The names through which models reach PyTorch's functions, and how the stand-ins get them."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from torch_vidrial import _torch_compat
from torch_vidrial.integrations import conv_routing, fast_path, routing, stand_in, state
from torch_vidrial.integrations.routing import routed_multi_head_attention, routed_sdpa

Alias = tuple[dict[str, Any], str, stand_in.StandIn]
_FUNCTIONS = {state.SDPA: [routed_sdpa], state.CONV: conv_routing.STAND_INS}
STAND_INS = {
    x.__name__: x
    for x in (
        routed_sdpa,
        routed_multi_head_attention,
        *fast_path.STAND_INS,
        *conv_routing.STAND_INS,
    )
}


def _attribute(ours: stand_in.StandIn, as_global: object) -> property:
    """Another library's replacement is stored and shown as it is."""
    name = ours.__name__

    def fetch(module: types.ModuleType) -> Any:
        value, reader = vars(module)[name], sys._getframe(1)
        if ours != value:
            return value
        wants_original = (
            stand_in.this_thread.hidden
            or reader.f_code.co_name == "__torch_function__"
            or reader.f_globals.get("__name__", "").startswith("torch.jit.")
        )
        return ours.original if wants_original else ours

    def store(module: types.ModuleType, value: object) -> None:
        vars(module)[name] = as_global if ours == value else value

    return property(fetch, store)


class _Functional(types.ModuleType):
    """The class of torch.nn.functional under a patch. It has a property for each bound name."""


@contextlib.contextmanager
def with_attributes() -> Iterator[None]:
    """Is to be held exactly while any names are bound."""
    torch.overrides.get_overridable_functions()  # cached for good, so it must not see our names
    before, F.__class__ = type(F), _Functional
    try:
        yield
    finally:
        F.__class__ = before


def _handles_functions(names: dict[str, Any]) -> bool:
    return any(
        issubclass(type(x), type)
        and "__torch_function__" in vars(x)
        and x.__module__ == names.get("__name__")
        for x in names.values()
    )


def find_aliases(kind: str) -> list[Alias]:
    """The module globals that hold PyTorch's functions, bar those kept for a comparison."""
    aliases: list[Alias] = []
    ours = {id(x.original): x for x in _FUNCTIONS[kind]}
    for module_name, module in sys.modules.copy().items():
        if module_name.partition(".")[0] in ("torch", "torch_vidrial"):
            continue
        if issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            found = [
                (names, name, ours[id(x)]) for name, x in names.copy().items() if id(x) in ours
            ]
            if found and not _handles_functions(names.copy()):
                aliases += found
    return aliases


@contextlib.contextmanager
def _rebound(names: dict[str, Any], name: str, ours: stand_in.StandIn) -> Iterator[None]:
    """Leaves alone what somebody else has put there, before or since."""
    if names.get(name) is ours.original:
        names[name] = ours
    try:
        yield
    finally:
        if names.get(name) is ours:
            names[name] = ours.original


@contextlib.contextmanager
def _causal_bias_recognised() -> Iterator[None]:
    """Keeps a CausalBias working under Dynamo, which always finds the stand-in by SDPA's name.

    It acts on a call only if the function *is* `F.scaled_dot_product_attention`. Otherwise its
    uninitialised storage would be read as the mask.
    """
    from torch.nn.attention.bias import CausalBias  # not at the top, since it loads Dynamo

    before = vars(CausalBias)["__torch_function__"]

    def __torch_function__(cls: type, func: Any, *args: Any, **kwargs: Any) -> Any:
        func = F.scaled_dot_product_attention if func is _torch_compat.sdpa else func
        return before.__func__(cls, func, *args, **kwargs)

    CausalBias.__torch_function__ = classmethod(__torch_function__)  # type: ignore[assignment]
    try:
        yield
    finally:
        CausalBias.__torch_function__ = before  # type: ignore[method-assign]


@contextlib.contextmanager
def bound(kind: str, aliases: list[Alias]) -> Iterator[None]:
    """Dynamo guards on these names, so compiled models follow both changes."""
    places = [(vars(F), ours.__name__, ours) for ours in _FUNCTIONS[kind]]
    attributes = {name: _attribute(ours, ours) for _, name, ours in places}
    with contextlib.ExitStack() as undo:
        if kind == state.SDPA:
            torch.compiler.allow_in_graph(routing.pinned_multi_head_attention)
            undo.enter_context(_causal_bias_recognised())
            places += [(vars(torch), ours.__name__, ours) for ours in fast_path.STAND_INS]
            # Multi-head attention calls SDPA's global, and hands its own to the modes.
            multi_head = routed_multi_head_attention
            attributes[multi_head.__name__] = _attribute(multi_head, multi_head.original)
        for _, name, ours in places:  # TorchScript then takes it for the original
            _torch_compat.register_script_builtin(ours, f"aten::{name}")
        for alias in [*aliases, *places]:
            undo.enter_context(_rebound(*alias))
        for name, attribute in attributes.items():
            setattr(_Functional, name, attribute)
            undo.callback(delattr, _Functional, name)
        yield
