"""`tv.attention`."""

from torch import Tensor

from torch_vidrial.ops.attention import checks, op_inputs, pytorch, reference
from torch_vidrial.ops.attention.forward import forward
from torch_vidrial.ops.attention.options import Options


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
    q, k, v = op_inputs.as_autocast_would(q, k, v)
    if window is not None:
        checks.check_window(window)
    if sinks is not None:
        checks.check_sinks(sinks, q)
    if mask is not None:
        mask = op_inputs.mask_for_op("mask", mask, q)
    left, right = window or (None, None)
    seeds = op_inputs.seeds_for_op(q, dropout_p)
    rest = mask, left, right, softcap, sinks, dropout_p, seeds
    if q_lengths is None and kv_lengths is None and page_table is None:
        result: list[Tensor] = forward(q, k, v, causal, False, scale, return_lse, *rest)
        return (result[0], result[1]) if return_lse else result[0]

    options = Options(causal, False, scale, *rest)
    checks.check_tensors(q, k, v, paged=page_table is not None)
    sizes = {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "page_table": page_table}
    given = {name: x for name, x in sizes.items() if x is not None}
    for name, x in given.items():
        checks.check_per_sequence(name, x, q, rank=2 if name == "page_table" else 1)
    keys = k.shape[2] * (1 if page_table is None else page_table.shape[1])
    checks.check_options(options, q, (*q.shape[:3], keys))
    pytorch.announce(q, "no kernel takes " + " or ".join(given))
    out, lse = reference.attention(q, k, v, options, **given)
    return (out, lse.float()) if return_lse else out
