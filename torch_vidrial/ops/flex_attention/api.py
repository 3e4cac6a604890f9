"""`tv.flex_attention` and `tv.ScoreMod`."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import tracing
from torch_vidrial.ops.attention import params
from torch_vidrial.ops.flex_attention import bands
from torch_vidrial.ops.flex_attention import block_mask as block_masks
from torch_vidrial.ops.flex_attention.op import Params, op, start_compiling
from torch_vidrial.tracing import Traced

Mod = Callable[..., Any]
# Of scores that are so much larger, the log-sum-exp is the maximum to within 1e-6.
_SHARPNESS = 2.0**24


class ScoreMod:
    """A score_mod in C++. `reference` is its meaning, and takes the tensors after the indices."""

    def __init__(
        self, header: str | os.PathLike[str], struct: str, reference: Mod, *tensors: Tensor
    ) -> None:
        self.header, self.struct = str(Path(header).resolve()), struct
        self.reference, self.tensors = reference, tensors
        if not os.path.isfile(self.header):
            raise FileNotFoundError(f"the header of {struct}, {self.header}, does not exist")
        if re.search(r'["\\\n]', self.header) or not re.fullmatch(r"[\w:<>, -]+", struct):
            raise ValueError(f"C++ cannot name the struct {struct!r} in the file {self.header!r}")

    def __call__(self, *score_and_indices: Tensor) -> Any:
        return self.reference(*score_and_indices, *self.tensors)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
    mask_mod: Mod | None = None,
) -> Any:
    """torch.nn.attention.flex_attention.flex_attention, with or without torch.compile.

    `mask_mod` needs no BlockMask, for its blocks are found on the device. `kernel_options` tune
    PyTorch's own kernels, and have no effect. docs/flex_attention.md has the rest.
    """
    key, value = _checked(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("pass return_lse or return_aux, not both")
    lists = block_masks.Lists()
    if block_mask is not None:
        if mask_mod is not None:
            raise ValueError("pass block_mask or mask_mod, not both")
        mask_mod, lists = block_masks.unpacked(block_mask, query, key)

    common = query, key, value, scale, mask_mod, tuple(lists)
    out, *lse = _traced(
        score_mod, return_lse or (return_aux is not None and return_aux.lse), *common
    )
    if return_aux is None:
        return (out, lse[0]) if return_lse else out

    from torch.nn.attention.flex_attention import AuxOutput

    def sharpened(score: Tensor, *at: Tensor) -> Any:
        return (score if score_mod is None else score_mod(score, *at)) * _SHARPNESS

    with torch.no_grad():  # the kernels' own running maximum lags
        top = _traced(sharpened, True, *common)[1] / _SHARPNESS if return_aux.max_scores else None
    return out, AuxOutput(lse[0] if lse else None, top)


def _checked(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor]:
    """The keys and the values, which a batch may share. The op checks the rest."""
    for name, x in ("query", q), ("key", k), ("value", v):
        if not isinstance(x, Tensor) or x.is_nested or hasattr(x, "placements"):
            raise TypeError(f"{name} must be a tensor, and neither a nested one nor a DTensor")
        if x.dim() != 4:
            raise ValueError(f"{name} must be (batch, heads, length, head size), not {x.dim()}-D")
    if not enable_gqa and q.shape[1] != k.shape[1]:
        raise ValueError(f"query has {q.shape[1]} heads and key has {k.shape[1]}: set enable_gqa")
    if k.shape[0] == v.shape[0] == 1 != q.shape[0]:
        return k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    return k, v


def _traced(
    score_mod: Mod | None, return_lse: bool, q: Tensor, k: Tensor, v: Tensor, scale: float | None,
    mask_mod: Mod | None, lists: tuple[Any, ...],
) -> list[Tensor]:  # fmt: skip
    score, mask = None, None
    first, in_cpp = [], []
    if isinstance(score_mod, ScoreMod):
        first, in_cpp = list(score_mod.tensors), [score_mod.header, score_mod.struct]
    if score_mod is not None:
        score = tracing.trace(score_mod, "score_mod", "fiiii", torch.float32, q, first)
    if mask_mod is not None:
        mask = tracing.trace(mask_mod, "mask_mod", "iiii", torch.bool, q)
    return _attend((score, mask), q, k, v, scale, return_lse, lists, in_cpp, len(first))


@tracing.takes_traced
def _attend(
    functions: tuple[Traced | None, Traced | None], q: Tensor, k: Tensor, v: Tensor,
    scale: float | None, return_lse: bool, lists: tuple[Any, ...], in_cpp: list[str],
    arguments: int,
) -> list[Tensor]:  # fmt: skip
    score, mask = functions
    band = None if mask is None or lists[0] is not None else bands.of(mask, q.shape[2], k.shape[2])
    mask = None if band else mask
    extents = ("b", q.shape[0]), ("h", q.shape[1]), ("q_idx", q.shape[2]), ("kv_idx", k.shape[2])
    texts = [None if x is None else x.text for x in (score, mask)]
    p = op.autocast(
        Params(q, k, v, scale, return_lse, texts[0], texts[1], None, [], [], [], *(band or ()))
    )
    if score is not None and score.graph.partials:
        if in_cpp:
            raise NotImplementedError("the tensors of a ScoreMod get no gradient: detach them")
        if sum(score.tensors[i].numel() for i in score.graph.differentiable_tensors) >= 1 << 31:
            raise ValueError("the tensors that score_mod learns have 2^31 elements or more")
    if score is not None and in_cpp:
        p = p._replace(header=in_cpp[0], struct=in_cpp[1], arguments=arguments)
    for name, traced in ("score_mod", score), ("mask_mod", mask):
        if traced is not None:
            traced.check(name, extents, q.device)
            if any(hasattr(x, "placements") for x in traced.tensors):
                raise TypeError(f"{name} captures a DTensor: give it the local part")
            p.captured.extend(traced.tensors)
            p.integers.extend(traced.integers)
            p.reals.extend(traced.reals)
    if mask is not None:
        params.check(params.Params(p.q, p.k, p.v, scale=scale))  # before the first launch
        start_compiling(p)
        p = p._replace(kinds=block_masks.kinds_of(mask, block_masks.Lists(*lists), q, k))
    results: list[Tensor] = op.dispatch(p)
    return results
