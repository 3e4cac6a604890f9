"""The masks that transformers builds for the back end: the cheapest that a model cannot misread."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from torch_vidrial.integrations.transformers import documents, models
from torch_vidrial.integrations.transformers.refusals import NAME, refusal

# Later releases count chunks from the start of each document that they find themselves.
_CHUNKS_FOLLOW_DOCUMENTS = hasattr(masking_utils, "remap_positions_for_packed_sequence")


def mask_function(
    batch_size: int, q_length: int, kv_length: int, *, config: object = None, **options: Any
) -> Tensor | None:
    """A bool mask, an empty one for causality alone, None, or else eager attention's own."""
    support = models.support(type(config))
    if support == "none":
        raise refusal(f"the models of {type(config).__name__}, which have their own attention")
    if (numbers := options.get("attention_mask")) is not None and numbers.dtype == torch.int32:
        options["mask_function"] = masking_utils.and_masks(
            options["mask_function"], masking_utils.packed_sequence_mask_function(numbers)
        )
        options["attention_mask"] = numbers > 0
        options["allow_is_causal_skip"] = options["allow_is_bidirectional_skip"] = False
    if support in ("eager", "unknown"):
        return masking_utils.eager_mask(batch_size, q_length, kv_length, config=config, **options)
    # None leaves causality to the modules' `is_causal`, which several stock models have wrong.
    # It cannot say either that a static cache's further slots are empty, since a model that drops
    # queries has more keys than queries too.
    trusted = support == "sdpa" or (support == "both" and not models.is_stock(type(config)))
    implied = q_length == 1 or (trusted and q_length == kv_length)
    if support == "sdpa" and not implied:
        options["allow_is_causal_skip"] = False  # it may read the mask, so an empty one will not do
    mask = masking_utils.sdpa_mask(batch_size, q_length, kv_length, config=config, **options)
    if mask is not None or implied or options.get("allow_is_bidirectional_skip"):
        return mask
    # Unlike an attribute, a shape outlasts a slice of the rows, a copy and a trace.
    shape = batch_size, 0 if q_length == kv_length else q_length, q_length, 0
    return torch.empty(shape, dtype=torch.bool, device=options.get("device"))


def causal_keys(mask: Tensor | None) -> slice | None:
    """A mask of (B, n, L, 0) stands for causal attention to the first n keys, or to all for 0."""
    if mask is None or mask.dim() != 4 or mask.shape[3] != 0:
        return None
    return slice(mask.shape[1] or None)


def with_documents(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the step in which transformers looks for documents, if there is no cache or padding.

    Some models give `position_ids` to nothing else. For our back end, the padding mask becomes
    int32: 0 for padding, and otherwise the number of the key's document.
    """

    def wrapped(*arguments: Any, **options: Any) -> Any:
        result = preprocess(*arguments, **options)
        if len(arguments) < 5 or arguments[0]._attn_implementation != NAME or result[0]:
            return result
        config, embeddings, _, cache, positions = arguments[:5]
        _, live, packed, rows, keys, first_key, key_offset = result
        if positions is None or positions.shape[1:] != (rows,) or rows == 1:
            return result
        keys += key_offset
        if live is None and cache is None:
            if packed is not None and not _CHUNKS_FOLLOW_DOCUMENTS:
                documents.check_chunks(config, packed > 0, keys)
            return result
        if documents.only_rise(positions):
            return result
        if live is None:
            live = embeddings.new_ones((embeddings.shape[0], keys), dtype=torch.bool)
        elif live.shape[1] < keys:  # a static cache
            live = F.pad(live, (0, keys - live.shape[1]))
        own = live[:, torch.arange(rows, device=live.device) + first_key]
        starts = documents.restarts(positions, own) & own & (own.cumsum(1) > 1)
        if not is_tracing(starts) and not starts.any():
            return result
        documents.check_chunks(config, starts, keys)
        numbers = (documents.of_keys(starts, first_key, live.shape[1]) + 1) * live
        return result[0], numbers.int(), *result[2:]

    return wrapped
