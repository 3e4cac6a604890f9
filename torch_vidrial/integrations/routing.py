"""The names through which models reach PyTorch's SDPA, and what stands in for each."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.ops.attention import pytorch
from torch_vidrial.ops.attention.sdpa import scaled_dot_product_attention

Alias = tuple[dict[str, Any], str]
_on = False
_multi_head_attention = F.multi_head_attention_forward


def routed_sdpa(*args: Any, **kwargs: Any) -> Tensor:
    """`F.scaled_dot_product_attention` under `tv.patch_sdpa()`."""
    # A reference that was taken under the patch may outlive it.
    if _on:
        return scaled_dot_product_attention(*args, **kwargs)
    return pytorch.sdpa(*args, **kwargs)


def routed_multi_head_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """`F.multi_head_attention_forward` under `tv.patch_sdpa()`: the same, by another name.

    Dynamo records that function as one node and never sees which SDPA it calls. Under its own
    name, the graphs of the two would pass each other's guards and share one entry in the caches.
    """
    return _multi_head_attention(*args, **kwargs)


def find_aliases() -> list[Alias]:
    """The module globals that hold PyTorch's SDPA, bar PyTorch's own and our fallback's."""
    aliases: list[Alias] = []
    theirs = pytorch.sdpa
    for module_name, module in sys.modules.copy().items():
        if module_name.partition(".")[0] in ("torch", "torch_vidrial"):
            continue
        if issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            aliases += [(names, name) for name, value in names.copy().items() if value is theirs]
    return aliases


@contextlib.contextmanager
def _rebound(names: dict[str, Any], name: str, value: object) -> Iterator[None]:
    before, names[name] = names[name], value
    try:
        yield
    finally:
        if names.get(name) is value:  # or else somebody has since put their own there
            names[name] = before


@contextlib.contextmanager
def _causal_bias_recognised() -> Iterator[None]:
    """Keeps a CausalBias working for callers that still hold PyTorch's function.

    It acts on a call only if the function *is* `F.scaled_dot_product_attention`. Otherwise its
    uninitialised storage would be read as the mask.
    """
    from torch.nn.attention.bias import CausalBias  # not at the top, since it loads Dynamo

    before = vars(CausalBias)["__torch_function__"]

    def __torch_function__(cls: type, func: Any, *args: Any, **kwargs: Any) -> Any:
        func = F.scaled_dot_product_attention if func is pytorch.sdpa else func
        return before.__func__(cls, func, *args, **kwargs)

    CausalBias.__torch_function__ = classmethod(__torch_function__)  # type: ignore[assignment]
    try:
        yield
    finally:
        CausalBias.__torch_function__ = before  # type: ignore[method-assign]


@contextlib.contextmanager
def routed(aliases: list[Alias]) -> Iterator[None]:
    """Dynamo guards on these names, so compiled models follow both changes."""
    torch.compiler.allow_in_graph(routed_multi_head_attention)  # Dynamo cannot trace its checks
    torch.overrides.get_overridable_functions()  # cached for good, so it must not see our names
    with contextlib.ExitStack() as undo:
        undo.enter_context(_causal_bias_recognised())
        for names, name in aliases:
            if names.get(name) is pytorch.sdpa:
                undo.enter_context(_rebound(names, name, routed_sdpa))
        undo.enter_context(_rebound(vars(F), "scaled_dot_product_attention", routed_sdpa))
        undo.enter_context(
            _rebound(vars(F), "multi_head_attention_forward", routed_multi_head_attention)
        )
        undo.enter_context(_rebound(globals(), "_on", True))
        # The fast path of nn.MultiheadAttention and nn.TransformerEncoder never calls SDPA's name.
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        yield
