"""`tv.attention`."""

from typing import Any

from torch import Tensor

from torch_vidrial.ops.attention import checks, pytorch, reference
from torch_vidrial.ops.attention.autocast import as_autocast_would
from torch_vidrial.ops.attention.library import forward


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over (batch, heads, length, head size) tensors with any strides.

    Key and value may have fewer heads than query. `causal` aligns the last query with the last key.
    With `return_lse`, the float32 log-sum-exp of each row is returned too. docs/attention.md
    describes the other arguments.
    """
    q, k, v = as_autocast_would(q, k, v)
    variants: dict[str, Any] = {
        "window": window,
        "mask": mask,
        "softcap": softcap,
        "sinks": sinks,
        "dropout_p": dropout_p or None,
        "q_lengths": q_lengths,
        "kv_lengths": kv_lengths,
        "page_table": page_table,
    }
    variants = {name: value for name, value in variants.items() if value is not None}
    if not variants:
        result: list[Tensor] = forward(q, k, v, causal, False, scale, return_lse)
        return (result[0], result[1]) if return_lse else result[0]

    checks.check_tensors(q, k, v, paged=page_table is not None)
    checks.check_scale(scale)
    checks.check_dropout(dropout_p)
    keys = k.shape[2]
    if page_table is not None:
        checks.check_per_sequence("page_table", page_table, q, rank=2)
        keys = keys * page_table.shape[1]
    for name in ("q_lengths", "kv_lengths"):
        if name in variants:
            checks.check_per_sequence(name, variants[name], q, rank=1)
    if mask is not None:
        checks.check_mask("mask", mask, q, (*q.shape[:3], keys))
    if window is not None:
        checks.check_window(window)
    if sinks is not None:
        checks.check_sinks(sinks, q)
    if softcap is not None and not 0 < softcap < float("inf"):
        raise ValueError(f"softcap must be positive and finite, not {softcap}")

    pytorch.announce(q, "no kernel takes " + " or ".join(variants))
    out, lse = reference.attention(q, k, v, causal=causal, scale=scale, **variants)
    return (out, lse.float()) if return_lse else out
