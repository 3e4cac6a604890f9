"""The kernels that a model will probably need next, to compile while it waits for one."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import torch

from torch_vidrial.ops.attention.kernels import configs, key_mask, mask_summary, variants
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.built_in import KERNELS
from torch_vidrial.runtime.kernel import Kernel

Guesses = Iterator[tuple[Kernel, Any]]


def after_forward(spec: configs.ForwardSpec, p: Params) -> Guesses:
    """A causal model also generates, and its batches come both with padding and without."""
    yield from _passes(spec, p.for_backward)
    if not spec.causal or spec.mask_type != torch.bool:
        return
    ragged = spec.ragged and not p.for_backward  # packing is for training
    prefill = replace(spec, dropout=False, documents=False, ragged=ragged)
    prefills = [prefill] if ragged else [prefill, replace(prefill, masked=not spec.masked)]
    for each in prefills:
        yield KERNELS["attention_decode"], replace(each, windowed=True, ragged=True)
        yield from ((key_mask.pack, key_mask.Spec(vector)) for vector in (1, 16) if each.masked)
    if not spec.ragged:
        yield from _passes(replace(spec, masked=not spec.masked), p.for_backward)
    for each in prefills:
        yield from _passes(each, training=False)


def after_backward(spec: configs.BackwardSpec, *inputs: Any) -> Guesses:
    """For when the forward was in the cache, as after inference."""
    shared = {field.name: getattr(spec, field.name) for field in fields(variants.Spec)}
    for of in ("q", *configs.key_passes(spec.head_size, spec.value_size)):
        own: dict[str, Any] = {field: letter in of for letter, field in configs.PASS_FIELDS.items()}
        yield KERNELS["attention_backward"], configs.BackwardSpec(**shared, **own)
    yield from _summaries(spec, by_keys=True)


def _passes(spec: Any, training: bool) -> Guesses:
    yield KERNELS["attention"], spec
    if training:
        yield from after_backward(spec)
    yield from _summaries(spec, by_keys=False)


def _summaries(spec: variants.Spec, by_keys: bool) -> Guesses:
    """The length decides whether a mask is read in vectors."""
    is_bool = spec.mask_type == torch.bool
    for vector in (1, 16 // spec.mask_type.itemsize) if spec.masked else ():
        dtype = torch.uint8 if is_bool else spec.mask_type
        yield mask_summary.summarize, mask_summary.Spec(dtype, vector, by_keys and is_bool)
