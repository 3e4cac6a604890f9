"""The kernels that a model will probably need next, to compile while it waits for one."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import torch

from torch_vidrial.ops.attention.kernels import (
    configs,
    decode_configs,
    deltas,
    key_mask,
    mask_summary,
    split_operand,
    variants,
)
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.built_in import KERNELS
from torch_vidrial.runtime.kernel import Kernel

Guesses = Iterator[tuple[Kernel, Any]]


def after_forward(spec: configs.ForwardSpec, p: Params) -> Guesses:
    if p.mods is not None:
        yield from _passes(spec, p.for_backward, with_bias=p.mods.learns)
        return
    yield from _passes(spec, p.for_backward)
    yield from _other_calls(spec, p)
    if p.for_backward:  # last, for only long calls need it
        yield from _fused(spec)


def after_backward(spec: configs.BackwardSpec, *inputs: Any) -> Guesses:
    """For when the forward was in the cache, as after inference."""
    yield from _two_passes(spec, spec.of_bias)
    yield from _fused(spec)


def _other_calls(spec: configs.ForwardSpec, p: Params) -> Guesses:
    """A causal model also generates, and its batches come both with padding and without."""
    if not spec.causal or spec.mask_type != torch.bool:
        return
    ragged = spec.ragged and not p.for_backward  # packing is for training
    prefill = replace(spec, dropout=False, documents=False, ragged=ragged)
    prefills = [prefill] if ragged else [prefill, replace(prefill, masked=not spec.masked)]
    for each in prefills:
        yield KERNELS["attention_decode"], decode_configs.spec_like(each)
        yield from ((key_mask.pack, key_mask.Spec(vector)) for vector in (1, 16) if each.masked)
    if not spec.ragged:
        yield from _passes(replace(spec, masked=not spec.masked), p.for_backward)
    for each in prefills:
        yield from _passes(each, training=False)


def _gradient_pass(spec: variants.Spec, of: str) -> tuple[Kernel, Any]:
    shared = {field.name: getattr(spec, field.name) for field in fields(variants.Spec)}
    return KERNELS["attention_backward"], configs.BackwardSpec(**shared, **configs.pass_fields(of))


def _two_passes(spec: variants.Spec, with_bias: bool) -> Guesses:
    for of in (
        "q" + "b" * with_bias,
        *configs.key_passes(spec.head_size, spec.value_size, spec.dtype),
    ):
        yield _gradient_pass(spec, of)
    yield from _preparations(spec, by_keys=True)


def _fused(spec: variants.Spec) -> Guesses:
    if not (spec.masked or spec.documents or spec.ragged or spec.score_mod or spec.split_d):
        yield _gradient_pass(spec, "qkv")
        yield deltas.with_deltas, deltas.spec_of(spec.dtype, spec.value_size)


def _passes(spec: Any, training: bool, with_bias: bool = False) -> Guesses:
    yield KERNELS["attention"], spec
    if training:
        yield from _two_passes(spec, with_bias)
    yield from _preparations(spec, by_keys=False)


def _preparations(spec: variants.Spec, by_keys: bool) -> Guesses:
    """The passes ahead of a kernel. The length decides whether a mask is read in vectors."""
    if spec.parts > 1:
        yield split_operand.split, split_operand.Spec(spec.parts, True)
    is_bool = spec.mask_type == torch.bool
    for vector in (1, 16 // spec.mask_type.itemsize) if spec.masked and not spec.mask_mod else ():
        dtype = torch.uint8 if is_bool else spec.mask_type
        yield mask_summary.summarize, mask_summary.Spec(dtype, vector, by_keys and is_bool)
