"""From flash-attn's way of saying things to ours, and back."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

Result = Tensor | tuple[Tensor, Tensor, Tensor]
DENSE = "batch", "length", "heads", "head size"
PACKED = "tokens", "heads", "head size"
PAGED = "pages", "page size", "heads", "head size"


def window_of(window_size: Sequence[int]) -> tuple[int | None, int | None]:
    """A negative side is open."""
    if not isinstance(window_size, tuple | list) or len(window_size) != 2 or None in window_size:
        raise TypeError(f"window_size must be two ints, -1 for an open side, not {window_size!r}")
    left, right = window_size
    return None if left < 0 else left, None if right < 0 else right


def softcap_of(softcap: float) -> float | None:
    return None if softcap <= 0 else float(softcap)


def options_of(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
) -> dict[str, Any]:
    """As `tv.attention` and `tv.varlen_attention` take them."""
    if return_attn_probs and dropout_p > 0:
        raise NotImplementedError(
            "return_attn_probs with dropout_p asks for the dropped weights, which are never stored"
        )
    return {
        "dropout_p": float(dropout_p),
        "scale": softmax_scale,
        "causal": causal,
        "window": window_of(window_size),
        "softcap": softcap_of(softcap),
        "alibi_slopes": alibi_slopes,
        "return_lse": return_attn_probs,
    }


def check_rank(layout: Sequence[str], **tensors: Tensor) -> None:
    for name, x in tensors.items():
        if x.dim() != len(layout):
            raise ValueError(f"{name} must be ({', '.join(layout)}), not {tuple(x.shape)}")


def unpacked(name: str, x: Tensor, layout: Sequence[str]) -> tuple[Tensor, ...]:
    """Views of "qkv" or "kv", whose letters are stacked in front of the heads."""
    if x.dim() != len(layout) + 1 or x.shape[-3] != len(name):
        packed = *layout[:-2], str(len(name)), *layout[-2:]
        raise ValueError(f"{name} must be ({', '.join(packed)}), not {tuple(x.shape)}")
    return x.unbind(-3)


def flash_lse(lse: Tensor) -> Tensor:
    """There a row with no key has +inf."""
    return lse.nan_to_num(math.nan, math.inf, math.inf)


def with_probabilities(out: Tensor, lse: Tensor) -> Result:
    """Without dropout, flash-attn's third result is empty too."""
    return out, flash_lse(lse), out.new_empty(0)
