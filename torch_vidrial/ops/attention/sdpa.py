"""`tv.scaled_dot_product_attention`: PyTorch's contract, on the attention op."""

from torch import Tensor

from torch_vidrial.ops.attention import dropout, nested
from torch_vidrial.ops.attention.api import mask_for_op, with_rank
from torch_vidrial.ops.attention.op import op
from torch_vidrial.ops.attention.params import Params, check_grouping, check_mask


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str | None = None,
) -> Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`.

    As there, `is_causal` aligns the first query with the first key. A mask together with
    `is_causal` applies both. `precision` is that of `tv.attention`.
    """
    if query.is_nested or key.is_nested or value.is_nested:
        return nested.sdpa(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, precision
        )
    p = op.autocast(Params(query, key, value, is_causal, True, scale, precision=precision))
    in_op_form = _in_op_form(query, key, value, enable_gqa)
    if in_op_form and attn_mask is None and dropout_p == 0:
        out: Tensor = op.dispatch(p)[0]
        return out

    q, k, v, leading = (
        (p.q, p.k, p.v, p.q.shape[:2]) if in_op_form else _broadcast(p.q, p.k, p.v, enable_gqa)
    )
    rows, keys = q.shape[-2], k.shape[-2]
    top_left = True
    # A CausalBias is a tensor only in name: its storage is uninitialised.
    if attn_mask is not None and hasattr(attn_mask, "variant"):
        bias_top_left = _is_top_left(attn_mask, rows, keys)
        # Of two causal masks, the narrower one holds.
        top_left = bias_top_left or (is_causal and rows <= keys)
        attn_mask, is_causal = None, True
    if attn_mask is not None:
        check_mask("attn_mask", attn_mask, q, (*leading, rows, keys))
        if q.dim() > 4:
            attn_mask = with_rank(attn_mask, q.dim())
            attn_mask = attn_mask.expand(*q.shape[:-3], -1, -1, -1).flatten(0, -4)
        attn_mask = mask_for_op(attn_mask, q)

    if not in_op_form:
        q, k, v = (x.flatten(0, -4) for x in (q, k, v))
    seeds = dropout.seeds_for(q, dropout_p)
    p = Params(
        q, k, v, is_causal, top_left, scale, mask=attn_mask, dropout_p=dropout_p, seeds=seeds,
        precision=precision,
    )  # fmt: skip
    out = op.dispatch(p)[0]
    return out if in_op_form else out.view(*leading, rows, v.shape[-1])


def _in_op_form(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    return (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (enable_gqa or q_shape[1] == k_shape[1])
    )


def _is_top_left(bias: object, rows: int, keys: int) -> bool:
    # Imported here because it loads Dynamo. Whoever holds a CausalBias has paid for that already.
    from torch.nn.attention.bias import CausalBias, CausalVariant

    if not isinstance(bias, CausalBias):
        raise TypeError(f"attn_mask must be a tensor or a CausalBias, not {type(bias).__name__}")
    if (bias.seq_len_q, bias.seq_len_kv) != (rows, keys):
        raise ValueError(
            f"attn_mask is causal for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {rows} and {keys}"
        )
    return bias.variant == CausalVariant.UPPER_LEFT


def _broadcast(
    q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Views of at least four dimensions with equal batches, and the output's leading sizes."""
    shapes = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    if min(q.dim(), k.dim(), v.dim()) < 2:
        raise ValueError(f"query, key and value need two dimensions or more, but are {shapes}")
    rank = max(q.dim(), k.dim(), v.dim())
    q, k, v = (with_rank(x, max(rank, 4)) for x in (q, k, v))

    def common(dim: int, hint: str = "") -> int:
        sizes = [x.shape[dim] for x in (q, k, v) if x.shape[dim] != 1] or [1]
        if any(size != sizes[0] for size in sizes):
            raise ValueError(f"query, key and value do not broadcast: they are {shapes}{hint}")
        return sizes[0]

    batch = [common(dim) for dim in range(q.dim() - 3)]
    if enable_gqa:
        heads = q.shape[-3]
        check_grouping(heads, k.shape[-3], "key")
        check_grouping(heads, v.shape[-3], "value")
    else:
        heads = common(-3, "; for grouped heads, pass enable_gqa=True")
    if k.shape[-3] != v.shape[-3] and k.shape[-3] != 1 and v.shape[-3] != 1:
        k, v = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (k, v))
    key_heads = v.shape[-3] if k.shape[-3] == 1 else k.shape[-3]

    q = q.expand(*batch, heads, -1, -1)
    k, v = (x.expand(*batch, key_heads, -1, -1) for x in (k, v))
    return q, k, v, (*batch, heads)[q.dim() - rank :]
