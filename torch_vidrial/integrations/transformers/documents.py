"""Keeps apart the documents that `cu_seq_lens_q` or restarting `position_ids` pack into a row.

transformers itself masks them only by `position_ids`, and only with no cache and no padding.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils.import_utils import is_tracing

from torch_vidrial import _torch_compat
from torch_vidrial.integrations.transformers import models, patterns
from torch_vidrial.integrations.transformers.lazy_mask import LazyMask
from torch_vidrial.integrations.transformers.patterns import Documents
from torch_vidrial.integrations.transformers.refusals import refusal, refuse_if

_HIDDEN = -1e4  # the mildest number with which float masks hide a key


class _Tokens(NamedTuple):
    """This call's tokens. They stand among the keys, and the last of them are the queries."""

    first_key: Tensor | int
    live: Tensor  # (B, tokens): is not padding
    sees_previous: Tensor  # (B, tokens): attends to the live token before it


def _but_first(x: Tensor, first: int) -> Tensor:
    """Replaces the first column. A slice would make torch.export rule out a length of 2."""
    return x.masked_fill(torch.arange(x.shape[1], device=x.device) == 0, first)


def _tokens_of_pattern(mask: LazyMask, count: int) -> _Tokens:
    pattern, (batch, _, _, keys) = mask.pattern, mask.shape
    end = (pattern.filled or keys) if pattern.lengths is None else pattern.lengths[0]
    index = torch.arange(count, device=mask.device).expand(batch, count)
    live = index >= 0
    if pattern.live is not None:
        live = pattern.live[:, 0, 0].expand(batch, -1).gather(1, index + (end - count))
    return _Tokens(end - count, live, live & (live.cumsum(1) > 1))


def _tokens_of_mask(mask: Tensor, shape: tuple[int, ...], count: int) -> _Tokens:
    batch, rows, keys = shape
    index = torch.arange(count, device=mask.device).expand(batch, count)
    visible = mask if mask.dtype == torch.bool else mask > _HIDDEN
    visible = visible[(None,) * (4 - visible.dim())]
    visible = (visible[:, 0] if visible.shape[1] == 1 else visible.any(1)).expand(shape)
    seen, dropped = visible.any(1), count - rows
    first_key: Tensor | int = 0
    if keys > count:  # a cache: of earlier tokens, of empty slots, or of both
        sees_any, from_the_end = visible.flip(2).max(2)
        lead = (keys - 1 - from_the_end - index[:, dropped:]).where(sees_any, 0).amax()
        has_earlier = (seen & (torch.arange(keys, device=seen.device) >= count)).any()
        first_key = lead.clamp(0, keys - count) * has_earlier
    live = seen.gather(1, index + first_key)
    previous = _but_first(index.where(live, -1).cummax(1).values.roll(1, 1), -1)
    sees = visible.gather(2, (previous[:, dropped:, None] + first_key).clamp(min=0))[..., 0]
    sees = F.pad(sees, (dropped, 0), value=True)
    return _Tokens(first_key, live, live & (previous >= 0) & sees)


def only_rise(positions: Tensor) -> bool:
    """The quick answer for the usual call. A graph cannot know."""
    return not is_tracing(positions) and bool((positions.diff() > 0).all())


def restarts(positions: Tensor, live: Tensor) -> Tensor:
    """Padding often has position 0, and some models count from 2."""
    positions = positions.to(live.device)
    return positions == positions.where(live, positions.amax()).amin(1, keepdim=True)


def of_keys(starts: Tensor, first_key: Tensor | int, keys: int) -> Tensor:
    """Each key's document. The keys of earlier calls belong to that of the first token."""
    token = torch.arange(keys, device=starts.device) - first_key
    return starts.cumsum(1)[:, token.clamp(0, starts.shape[1] - 1)]


def check_chunks(config: object, starts: Tensor, keys: int) -> None:
    """Chunks that are counted from the start of the row would cut a later document wrongly."""
    if (size := getattr(config, "attention_chunk_size", None)) and keys > size:
        refuse_if(starts.any(), "packed documents in a row longer than attention_chunk_size")


def _named_starts(offsets: Tensor, key_offsets: Tensor | None, live: Tensor) -> Tensor:
    offsets = offsets.to(live.device)
    if key_offsets is not None:
        what = "a cu_seq_lens_k that differs from cu_seq_lens_q"
        if key_offsets.shape != offsets.shape:
            raise refusal(what)
        refuse_if((key_offsets.to(live.device) != offsets).any(), what)
    # Offsets that end early are clear only if all that they leave out is one row's right padding.
    padded = live[0, 0] & (offsets[-1] < live.numel()) & (live.shape[0] == 1)
    fits = (
        (offsets[0] == 0) & (offsets.diff() >= 0).all() & (padded | (offsets[-1] == live.numel()))
    )
    refuse_if(~fits, "a cu_seq_lens_q that does not rise from 0 to the number of tokens")
    starts = live.new_zeros(live.numel() + 1)
    return starts.index_fill(0, offsets.long().clamp(0, live.numel()), True)[:-1].view(live.shape)


def _as_mask(starts: Tensor, first_key: Tensor | int, mask: Tensor, rows: int, keys: int) -> Tensor:
    same = (
        starts.cumsum(1)[:, None, -rows:, None] == of_keys(starts, first_key, keys)[:, None, None]
    )
    return mask & same if mask.dtype == torch.bool else mask.where(same, -math.inf)


def _as_documents(starts: Tensor, first_key: Tensor | int, mask: LazyMask) -> Documents | None:
    pattern = mask.pattern
    numbers = of_keys(starts, first_key, pattern.filled or mask.shape[3])
    starts = numbers != numbers.roll(1, 1)
    known = pattern.documents
    return patterns.documents_from(starts if known is None else starts | known.starts)


class _Found(NamedTuple):
    finder: int
    mask: Callable[[], object]
    version: int | None
    result: Any


_found = WeakIdKeyDictionary()


def _once_per_forward(
    module: nn.Module, source: Tensor, mask: object, sizes: object, find: Callable[[], Any]
) -> Any:
    """The layers share their arguments, so only the first waits for the device.

    That layer looks again each time, since an inference tensor does not count its changes.
    """
    if is_tracing(source) or getattr(mask, "requires_grad", False):
        return find()
    known = _found.setdefault(source, {})
    version = None if source.is_inference() else _torch_compat.version_of(source)
    key = id(mask), id(getattr(module, "config", module)), sizes
    old = known.get(key)
    if old is None or old.finder == id(module) or old.mask() is not mask or old.version != version:
        held = (lambda: None) if mask is None else weakref.ref(mask, lambda _: known.pop(key, None))
        old = known[key] = _Found(id(module), held, version, find())
    return old.result


def kept_apart(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    mask: Tensor | LazyMask,
    is_causal: bool | None,
    options: dict[str, Any],
) -> Tensor | LazyMask:
    """The mask, with the documents that only the attention function is told of."""
    positions, offsets = options.get("position_ids"), options.get("cu_seq_lens_q")
    if offsets is not None and len(offsets) <= 2:
        offsets = None
    if offsets is None and getattr(positions, "shape", ())[-1:] == (1,):  # a step of decode
        return mask
    shape = batch, rows, keys = query.shape[0], query.shape[2], key.shape[2]
    causal = models.is_causal(module, is_causal)
    pattern = mask.pattern if isinstance(mask, LazyMask) else None
    if pattern is not None:
        causal, keys = causal or pattern.causal, pattern.filled or keys
    # Other shapes are coordinates in an image. A model may have dropped its earlier queries.
    if not (
        isinstance(positions, Tensor)
        and positions.dim() == 2
        and positions.shape[1] > 1
        and positions.shape[0] in (1, batch)
        and rows <= positions.shape[1] <= keys
        and (causal or (rows == keys and models.attends_within_text(module)))
    ):
        positions = None
    searched = pattern is not None and pattern.searched
    source = offsets if offsets is not None or searched else positions
    if source is None or not query.numel():
        return mask
    if rows > keys or (not causal and rows != keys):
        raise refusal("cu_seq_lens_q in cross-attention")

    def find() -> Tensor | Documents | None:
        if offsets is None and only_rise(source):
            return None
        count = rows if positions is None else positions.shape[1]
        if isinstance(mask, LazyMask):
            tokens = _tokens_of_pattern(mask, count)
        else:
            tokens = _tokens_of_mask(mask, shape, count)
        if offsets is None:
            # A mask that already cuts at a restart is left to say what else the token sees: it may
            # be the caller's own, for a tree of drafts or a shared prefix.
            starts = restarts(source, tokens.live) & tokens.sees_previous
        else:
            starts = _named_starts(offsets, options.get("cu_seq_lens_k"), tokens.live)
            starts = _but_first(starts, False)
        if not is_tracing(starts) and not starts.any():
            return None
        new = starts & tokens.sees_previous
        if pattern is not None and pattern.documents is not None:
            at = torch.arange(count, device=new.device) + tokens.first_key
            new = new & ~pattern.documents.starts[:, at]
        check_chunks(getattr(module, "config", None), new, keys)
        if isinstance(mask, LazyMask):
            return _as_documents(starts, tokens.first_key, mask)
        return _as_mask(starts, tokens.first_key, mask, rows, keys)

    # A lazy mask that stands for the lack of one is made anew in each layer.
    plain = pattern is not None and pattern.filled is None and pattern.is_causal_at_most
    found = _once_per_forward(module, source, None if plain else mask, shape, find)
    if found is None or pattern is None:
        return mask if found is None else found
    return LazyMask(pattern._replace(documents=found), *shape, query.device)
