"""What a model's classes declare about its attention. transformers lets any take our name."""

import inspect
import sys
from typing import Any, Literal

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

Support = Literal[
    "sdpa",  # takes bool masks, and its modules' `is_causal` can stand in for a causal one
    "fused",  # supports FlashAttention or FlexAttention, so it hands on a mask without reading it
    "both",  # of the above
    "eager",  # may add the mask to anything, and never needed a true `is_causal`
    "unknown",  # no model class names its config, or it calls some fused attention itself
    "none",  # has eager attention of its own, and would never call ours
]
_HONOURED = {"dropout", "scaling", "is_causal", "sliding_window", "softcap", "s_aux"}
_HONOURED |= {"position_bias", "output_attentions"}
# These declare `is_causal`, though they attend both ways in eager attention.
_NOT_CAUSAL = {"Phi4MultimodalVisionAttention", "Phi4MultimodalAudioAttention"}
# In transformers 5.17 it declares SDPA, but builds a bias in place of a missing causal mask.
_READS_ITS_MASK = {"DogeModel"}

_support: dict[type, Support] = {}
_eager_arguments: dict[type, tuple[str, ...]] = {}


def _descendants(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return children + [below for child in children for below in _descendants(child)]


def _namespaces(kind: type) -> list[dict[str, object]]:
    """The globals of the files that define a class and its bases, less the generic ones."""
    own = (base for base in kind.__mro__ if base not in PreTrainedModel.__mro__)
    return [vars(sys.modules[base.__module__]) for base in own if base.__module__ in sys.modules]


def _configs_of(model: Any) -> tuple[object, object]:
    """A tower may inherit the whole model's `config_class`."""
    return model.config_class, getattr(model.__init__, "__annotations__", {}).get("config")


def _uses_the_registry(model: type) -> bool:
    files = _namespaces(model)
    if not is_stock(model):  # it may be made of stock layers
        classes = [x for names in files for x in list(names.values()) if isinstance(x, type)]
        files += [names for x in classes if is_stock(x) for names in _namespaces(x)]
    return any("ALL_ATTENTION_FUNCTIONS" in names for names in files)


def _declared_by(models: list[Any]) -> Support:
    sdpa, flash, flex = (
        all(getattr(model, f"_supports_{name}", False) for model in models)
        for name in ("sdpa", "flash_attn", "flex_attn")
    )
    if not any(map(_uses_the_registry, models)):
        return "unknown" if sdpa or flash or flex else "none"
    if any(model.__name__ in _READS_ITS_MASK for model in models):
        return "eager"
    if flash or flex:
        return "both" if sdpa else "fused"
    return "sdpa" if sdpa else "eager"


@torch.compiler.assume_constant_result
def support(config_class: type) -> Support:
    if config_class not in _support:
        known = _descendants(PreTrainedModel)
        bases = (base for base in config_class.__mro__ if base not in PreTrainedConfig.__mro__)
        users = ([x for x in known if base in _configs_of(x)] for base in bases)
        _support[config_class] = next(map(_declared_by, filter(None, users)), "unknown")
    return _support[config_class]


@torch.compiler.assume_constant_result
def further_eager_arguments(module_class: type) -> tuple[str, ...]:
    """The keywords that the eager function beside a module's class takes, and that we do not."""
    if module_class not in _eager_arguments:
        found = {
            parameter.name
            for names in _namespaces(module_class)
            for name, function in list(names.items())
            if name.endswith("eager_attention_forward") and callable(function)
            # The first five are the module, the three tensors and the mask.
            for parameter in list(inspect.signature(function).parameters.values())[5:]
            if parameter.kind is not parameter.VAR_KEYWORD
        }
        _eager_arguments[module_class] = tuple(found - _HONOURED)
    return _eager_arguments[module_class]


@torch.compiler.assume_constant_result
def is_stock(kind: type) -> bool:
    """In transformers' own models, eager attention hides only what the mask hides."""
    return kind.__module__.startswith("transformers.models.")


def is_causal(module: nn.Module, passed: bool | None) -> bool:
    """Whether the lack of a mask stands for a causal one."""
    stock = is_stock(type(module))
    eager_only = support(type(getattr(module, "config", None))) == "eager"
    if stock and (eager_only or type(module).__name__ in _NOT_CAUSAL):
        return False
    return getattr(module, "is_causal", not stock) if passed is None else passed


def takes_sdpa(module: nn.Module) -> bool:
    return support(type(getattr(module, "config", None))) in ("sdpa", "both")


def attends_within_text(module: nn.Module) -> bool:
    """Whether a module that is not causal is a text encoder's self-attention."""
    config = getattr(module, "config", None)
    has_a_source = any(getattr(config, f"is_{x}", False) for x in ("decoder", "encoder_decoder"))
    crosses = has_a_source or "Cross" in type(module).__name__
    return hasattr(config, "vocab_size") and not crosses
