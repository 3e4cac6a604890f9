"""`tv.attention` and `tv.varlen_attention`."""

from torch import Tensor

from torch_vidrial.ops import autocast
from torch_vidrial.ops.attention import checks, op_inputs
from torch_vidrial.ops.attention.forward import forward
from torch_vidrial.ops.live_sizes import check_integers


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
    q, k, v = autocast.as_autocast_would(q, k, v)
    left, right = window_sides(window)
    if sinks is not None:
        checks.check_sinks(sinks, q)
    if mask is not None:
        mask = op_inputs.mask_for_op("mask", mask, q)
    sizes = {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "page_table": page_table}
    for name, integers in sizes.items():
        if integers is not None:
            check_integers(name, integers, "query", q)
    seeds = op_inputs.seeds_for_op(q, dropout_p)
    rest = mask, left, right, softcap, sinks, dropout_p, seeds, *sizes.values()
    result: list[Tensor] = forward(q, k, v, causal, False, scale, return_lse, *rest)
    return (result[0], result[1]) if return_lse else result[0]


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` within each of the sequences that are packed into (tokens, heads, head size).

    Sequence i has the queries from `cu_seqlens_q[i]` to `cu_seqlens_q[i + 1]`, and its keys
    likewise. The offsets are never read on the host. The log-sum-exp is (heads, tokens).
    """
    if not q.dim() == k.dim() == v.dim() == 3:
        raise ValueError(
            "query, key and value must be (tokens, heads, head size), but have shapes "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    sequences = checks.check_offsets(
        {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}, q
    )
    q, k, v = (x.transpose(0, 1)[None] for x in autocast.as_autocast_would(q, k, v))
    left, right = window_sides(window)
    if sinks is not None:
        checks.check_sinks(sinks, q)
    seeds = op_inputs.seeds_for_op(q, dropout_p, sequences)
    rest = None, left, right, softcap, sinks, dropout_p, seeds, None, None, None
    out, *lse = forward(
        q, k, v, causal, False, scale, return_lse, *rest, cu_seqlens_q, cu_seqlens_k
    )
    # Unlike indexing, `squeeze` has a gradient that copies nothing.
    packed: Tensor = out.squeeze(0).transpose(0, 1)
    return (packed, lse[0].squeeze(0)) if return_lse else packed


def window_sides(window: tuple[int | None, int | None] | None) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    checks.check_window(window)
    return window[0], window[1]
