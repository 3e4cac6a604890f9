"""The names through which models reach PyTorch's attention, and how the stand-ins get them."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from torch_vidrial import _torch_compat
from torch_vidrial.integrations import fast_path, routing, stand_in
from torch_vidrial.integrations.routing import routed_multi_head_attention, routed_sdpa

Alias = tuple[dict[str, Any], str]
STAND_INS = {
    x.__name__: x for x in (routed_sdpa, routed_multi_head_attention, *fast_path.STAND_INS)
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
    """The class of torch.nn.functional under the patch."""

    # Multi-head attention calls the first of these globals, and hands the second to the modes.
    scaled_dot_product_attention = _attribute(routed_sdpa, routed_sdpa)
    multi_head_attention_forward = _attribute(
        routed_multi_head_attention, routed_multi_head_attention.original
    )


def _handles_functions(names: dict[str, Any]) -> bool:
    return any(
        issubclass(type(x), type)
        and "__torch_function__" in vars(x)
        and x.__module__ == names.get("__name__")
        for x in names.values()
    )


def find_aliases() -> list[Alias]:
    """The module globals that hold PyTorch's SDPA, bar those that it may be compared with."""
    aliases: list[Alias] = []
    theirs = _torch_compat.sdpa
    for module_name, module in sys.modules.copy().items():
        if module_name.partition(".")[0] in ("torch", "torch_vidrial"):
            continue
        if issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            found = [(names, name) for name, value in names.copy().items() if value is theirs]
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
def bound(aliases: list[Alias]) -> Iterator[None]:
    """Dynamo guards on these names, so compiled models follow both changes."""
    torch.compiler.allow_in_graph(routing.pinned_multi_head_attention)
    torch.overrides.get_overridable_functions()  # cached for good, so it must not see our names
    for ours in routed_sdpa, *fast_path.STAND_INS:  # TorchScript then takes it for the original
        _torch_compat.register_script_builtin(ours, f"aten::{ours.__name__}")
    with contextlib.ExitStack() as undo:
        undo.enter_context(_causal_bias_recognised())
        for names, name in [*aliases, (vars(F), routed_sdpa.__name__)]:
            undo.enter_context(_rebound(names, name, routed_sdpa))
        for ours in fast_path.STAND_INS:
            undo.enter_context(_rebound(vars(torch), ours.__name__, ours))
        undo.callback(setattr, F, "__class__", type(F))
        F.__class__ = _Functional
        yield
