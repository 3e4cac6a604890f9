"""Reads the functions of indices with which transformers describes a mask.

They are closures, whose cells Dynamo cannot read. So their factories are wrapped to label them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

_FACTORIES = (
    *("and_masks", "sliding_window_overlay", "sliding_window_bidirectional_overlay"),
    *("chunked_overlay", "packed_sequence_mask_function", "remap_positions_for_packed_sequence"),
)


class Terms(NamedTuple):
    """A query sees the keys that pass them all."""

    causal: bool = False
    window: tuple[int, int | None] | None = None
    chunks: tuple[int, Tensor] | None = None  # their size, and each row's left padding
    packed: Tensor | None = None  # each token's document
    positions: Tensor | None = None  # within its document, from which chunks are then counted


def terms_of(function: Any, found: Terms) -> Terms | None:
    """Adds those of `function`, or gives None if it has one of another kind."""
    if function is masking_utils.causal_mask_function:
        return found._replace(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return found
    factory, arguments = getattr(function, "vidrial_made_by", (None, ()))
    if not arguments:
        return None
    if factory == "and_masks":
        terms: Terms | None = found
        for part in arguments:
            terms = None if terms is None else terms_of(part, terms)
        return terms
    first = arguments[0]
    if factory == "remap_positions_for_packed_sequence":
        return terms_of(first, found._replace(positions=arguments[1]))
    if factory == "packed_sequence_mask_function":
        return found._replace(packed=first) if found.packed is None else None
    if not isinstance(first, int) or first < 1:
        return None
    if factory == "chunked_overlay":
        known = found.chunks is None and len(arguments) == 2
        return found._replace(chunks=(first, arguments[1])) if known else None
    window = (first - 1, None) if factory == "sliding_window_overlay" else (first, first)
    return found._replace(window=window) if found.window is None else None


def _labelling(name: str, factory: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*arguments: Any, **named: Any) -> Any:
        function = factory(*arguments, **named)
        function.vidrial_made_by = name, () if named else arguments
        return function

    return wrapped


def label() -> None:
    for name in _FACTORIES:
        if factory := getattr(masking_utils, name, None):  # the last came after transformers 5.17
            setattr(masking_utils, name, _labelling(name, factory))
