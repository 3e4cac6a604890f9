"""The masks that transformers builds for the back end: the cheapest that a model cannot misread."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from torch_vidrial.integrations.transformers import documents, models, patterns
from torch_vidrial.integrations.transformers.lazy_mask import LazyMask
from torch_vidrial.integrations.transformers.mask_functions import Terms, terms_of
from torch_vidrial.integrations.transformers.patterns import Pattern
from torch_vidrial.integrations.transformers.refusals import NAME, refusal

# Later releases count chunks from the start of each document that they find themselves.
_CHUNKS_FOLLOW_DOCUMENTS = hasattr(masking_utils, "remap_positions_for_packed_sequence")


class _Searched(NamedTuple):
    """Travels as `q_offset`, which transformers hands to the mask function untouched."""

    q_offset: int | Tensor
    numbers: Tensor | None = None  # of each key's document
    by_transformers: bool = False  # which then has them in its function of indices already


def mask_function(
    batch_size: int, q_length: int, kv_length: int, *, config: object = None, **options: Any
) -> Tensor | LazyMask | None:
    """A bool mask, lazy where it can be, or None, or else eager attention's own."""
    support, sizes = models.support(type(config)), (batch_size, q_length, kv_length)
    if support == "none":
        raise refusal(f"the models of {type(config).__name__}, which have their own attention")
    searched = options.get("q_offset")
    if isinstance(searched, _Searched):
        options["q_offset"] = searched.q_offset
    else:
        searched = None

    # None leaves causality to the modules' `is_causal`, which several stock models have wrong.
    # It cannot say either that a static cache's further slots are empty, since a model that drops
    # queries has more keys than queries too.
    stock = models.is_stock(type(config))
    trusted = support == "sdpa" or (support == "both" and not stock)
    implied = q_length == 1 or (trusted and q_length == kv_length)
    # For one query, the mask itself is linear in the length.
    if q_length != 1 and (support in ("fused", "both") or (support == "sdpa" and stock)):
        pattern = _pattern(*sizes, searched, **options)
        if pattern is not None:
            skip = "causal" if pattern.causal else "bidirectional"
            may_skip = options.get(f"allow_is_{skip}_skip") and (implied or not pattern.causal)
            if may_skip and pattern.is_causal_at_most:
                return None
            return LazyMask(pattern, *sizes, torch.device(options.get("device", "cpu")))

    if searched is not None and searched.numbers is not None and not searched.by_transformers:
        options["mask_function"] = masking_utils.and_masks(
            options["mask_function"], masking_utils.packed_sequence_mask_function(searched.numbers)
        )
        options["allow_is_causal_skip"] = options["allow_is_bidirectional_skip"] = False
    if support in ("eager", "unknown"):
        return masking_utils.eager_mask(*sizes, config=config, **options)
    if not implied:
        options["allow_is_causal_skip"] = False
    return masking_utils.sdpa_mask(*sizes, config=config, **options)


def _pattern(
    batch: int, rows: int, keys: int, searched: _Searched | None, *, q_offset: Any = 0,
    kv_offset: int = 0, mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None, device: Any = "cpu", **others: Any,
) -> Pattern | None:  # fmt: skip
    """Or None, if only a dense mask can say it."""
    terms = terms_of(mask_function, Terms())
    numbers = None if searched is None else searched.numbers
    # A model's own numbers for its documents need not rise.
    if terms is None or (terms.packed is not None and terms.packed is not numbers):
        return None
    if attention_mask is not None and attention_mask.dim() != 2:
        return None
    chunks = terms.chunks if terms.chunks and terms.chunks[0] < kv_offset + keys else None
    window = terms.window if terms.window and terms.window[0] < keys - 1 else None

    end, filled, lengths = q_offset + (rows - kv_offset), keys, None
    if terms.causal or terms.window is not None or chunks is not None or numbers is not None:
        if isinstance(end, Tensor) and is_tracing(end):
            if not terms.causal:
                return None
            lengths = end.expand(batch)
        else:
            filled = int(end) if isinstance(end, Tensor) else end
            if not rows <= filled <= keys or (filled != keys and not terms.causal):
                return None

    own = slice(kv_offset, kv_offset + filled)
    live = masking_utils.prepare_padding_mask(attention_mask, keys, kv_offset)
    if live is not None:
        live = live[:, None, None, own].bool()
        live = live if is_tracing(live) or not live.all() else None
    groups = [] if numbers is None else [numbers[:, own]]
    if chunks is not None:
        at = terms.positions
        at = torch.arange(own.start, own.stop, device=device) if at is None else at
        groups.append((at - chunks[1][:, None]) // chunks[0])
    found = None
    if groups:
        starts = [(x != x.roll(1, 1)).expand(batch, -1) for x in groups]
        found = patterns.documents_from(starts[0] | starts[-1])
    left, right = window or (None, None)
    cut = None if filled == keys else filled
    return Pattern(terms.causal, left, right, cut, lengths, live, found, searched is not None)


def with_documents(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the step in which transformers looks for documents, if there is no cache or padding.

    Some models give `position_ids` to nothing else.
    """

    def wrapped(*arguments: Any, **options: Any) -> Any:
        given = arguments[2] if len(arguments) > 2 else options.get("attention_mask")
        if isinstance(given, LazyMask):  # `generate` makes them ahead for a static cache
            return True, given, *[None] * 5
        result = preprocess(*arguments, **options)
        if len(arguments) < 5 or arguments[0]._attn_implementation != NAME or result[0]:
            return result
        config, embeddings, _, cache, positions = arguments[:5]
        _, live, packed, rows, keys, first_key, key_offset = result
        if positions is None or positions.shape[1:] != (rows,) or rows == 1:
            return result
        if live is None and cache is None:
            if packed is not None and not _CHUNKS_FOLLOW_DOCUMENTS:
                documents.check_chunks(config, packed > 0, keys + key_offset)
            searched = _Searched(first_key, packed, by_transformers=True)
        elif documents.only_rise(positions):
            searched = _Searched(first_key)
        else:
            if live is None:
                live = embeddings.new_ones((embeddings.shape[0], keys + key_offset), dtype=bool)
            numbers = _numbers(config, positions, live, first_key, keys + key_offset)
            searched = _Searched(first_key, numbers)
        return *result[:5], searched, key_offset

    return wrapped


def _numbers(
    config: object, positions: Tensor, live: Tensor, first_key: int | Tensor, keys: int
) -> Tensor | None:
    if live.shape[1] < keys:  # a static cache
        live = F.pad(live, (0, keys - live.shape[1]))
    own = live[:, torch.arange(positions.shape[1], device=live.device) + first_key]
    starts = documents.restarts(positions, own) & own & (own.cumsum(1) > 1)
    if not is_tracing(starts) and not starts.any():
        return None
    documents.check_chunks(config, starts, keys)
    return documents.of_keys(starts, first_key, live.shape[1])
