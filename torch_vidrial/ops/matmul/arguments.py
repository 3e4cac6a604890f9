"""From a caller's batches to the one batch, or the groups, that the ops take."""

import torch
from torch import Tensor

from torch_vidrial.ops.matmul import derivatives, params
from torch_vidrial.tracing import Traced


def with_one_batch(p: params.Params) -> tuple[params.Params, tuple[int, ...]]:
    """Or with none, where it folds into the rows. The shape is the result's."""
    a, b, m, n, k = p
    params.check_operands(a, b)
    batch = tuple(a.shape[:-2]) if b.dim() == 2 else _common_batch(a, b)
    params.check_sizes((m, n, k), a, batch)
    shape = (*batch, a.shape[-2], b.shape[-1])
    # A DTensor cannot fold every sharded dimension into the rows.
    whole = all(getattr(x, "dim", a.dim()) >= a.dim() - 1 for x in getattr(a, "placements", ()))
    folds = b.dim() == 2 and m is None and whole
    if folds and all(size is None or size.dim() == 0 for size in (n, k)):
        # As one product, the gradient of b is summed in float32 and needs no copy for each batch.
        return params.Params(a.flatten(0, -2), b, None, n, k), shape
    a, b = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
    sizes = (x if x is None or x.dim() < 2 else x.flatten() for x in (m, n, k))
    return params.Params(a, b, *sizes), shape


def matrix_rows(traced: Traced, p: params.Params, shape: tuple[int, ...]) -> int:
    """For the result of `with_one_batch`. Each value has a replay of its own, so 0 if it can be."""
    uses_row = any(derivatives.ROW in x for x in traced.graph.dependencies[3:])
    return shape[-2] if p.a.dim() == 2 and uses_row else 0


def as_equal_groups(
    a: Tensor, b: Tensor, bias: Tensor | None
) -> tuple[params.GroupedParams, tuple[int, int, int]]:
    """Of two batches. The shape is the result's."""
    params.check_operands(a, b)
    shape = count, rows, _ = a.shape[0], a.shape[1], b.shape[-1]
    offs = torch.arange(1, count + 1, device=a.device) * rows
    if bias is not None:
        params.check_bias(bias, a, shape)
        if bias.shape[1] != 1:
            bias = bias.expand(count, -1, -1).flatten(0, 1)[None]
    return params.GroupedParams(a.flatten(0, 1), b, offs, bias), shape


def _common_batch(a: Tensor, b: Tensor) -> tuple[int, ...]:
    pairs = zip(reversed(a.shape[:-2]), reversed(b.shape[:-2]), strict=False)
    if any(x != y and x != 1 and y != 1 for x, y in pairs):
        raise ValueError(
            f"the batches of a and b do not broadcast: {tuple(a.shape)} and {tuple(b.shape)}"
        )
    return tuple(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
