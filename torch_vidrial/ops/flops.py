"""What torch.utils.flop_counter counts for our ops.

As for PyTorch's own, that is the matrix products at the tensors' full shapes, whatever a mask or a
size on the device skips. The kernels that an op launches are counted with it, and not again.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import imports
from torch_vidrial.ops.attention import checks
from torch_vidrial.ops.retention import states


def _product(a: Tensor, b: Tensor, **_: Any) -> int:
    return 2 * a.numel() * b.shape[-1]


def _dual(a: Tensor, b_gate: Tensor, **_: Any) -> int:
    return 2 * _product(a, b_gate)


def _grouped(a: Tensor, b: Tensor, **_: Any) -> int:
    """In each form the groups divide one dimension of a single product."""
    return 2 * a.shape[-2] * a.shape[-1] * b.shape[-1]


def _nvfp4(a: Tensor, codes: Tensor, **_: Any) -> int:
    return 2 * a.numel() * codes.shape[0]


def _per_score(head_size: int, value_size: int, backward: bool) -> int:
    """A backward finds the scores again, and two gradients for each product of the forward."""
    return 2 * (3 * head_size + 2 * value_size if backward else head_size + value_size)


def _packed_scores(q_offsets: Tensor, kv_offsets: Tensor, queries: int, keys: int) -> int:
    """The offsets are read, as for PyTorch's op. If they cannot be, lengths count as equal."""
    has_values = all(type(x) is Tensor and not x.is_meta for x in (q_offsets, kv_offsets))
    if not has_values or (q_offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        return queries * keys // torch.sym_max(q_offsets.shape[0] - 1, 1)
    rows, cols = (
        x.clamp(0, most).diff().tolist() for x, most in ((q_offsets, queries), (kv_offsets, keys))
    )
    return sum(m * n for m, n in zip(rows, cols, strict=True))


def _attention(q: Tensor, k: Tensor, v: Tensor, *, backward: bool = False, **options: Any) -> int:
    batch, heads, queries, keys, *sizes = checks.check_tensors(q, k, v, options.get("page_table"))
    scores = queries * keys
    if options.get("q_offsets") is not None:
        scores = _packed_scores(options["q_offsets"], options["kv_offsets"], queries, keys)
    return batch * heads * scores * _per_score(sizes[0], sizes[1], backward)


def _with_state(x: Tensor, v: Tensor) -> int:
    """For every query in `x` to read a state, or for every key to add to one."""
    batch, length, heads, head_size = x.shape
    *_, features, columns = states.shape(batch, heads, head_size, v.shape[3])
    return 2 * batch * length * heads * features * columns


def _retention(
    q: Tensor, k: Tensor, v: Tensor, deg: int, *, backward: bool = False, **options: Any
) -> int:
    """The cheaper of the attention form and the recurrent form, whatever the chunks are."""
    batch, length, heads, head_size = q.shape
    attention = batch * heads * length * length * _per_score(head_size, v.shape[3], backward)
    if deg != 2:
        return attention
    reads, adds = (_with_state(x, v) * (1 + backward) for x in (q, k))
    if options.get("initial_state") is not None:
        attention += reads
    if options.get("return_final_state") or options.get("d_final") is not None:
        attention += adds
    return torch.sym_min(attention, reads + adds)


def _step(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> int:
    return _with_state(q, v) + _with_state(k, v)


# Each gets its op's arguments by name.
FORMULAS: dict[str, Callable[..., int]] = {
    "attention": _attention,
    "_attention_decode": _attention,
    "_attention_backward": functools.partial(_attention, backward=True),
    "matmul": _product,
    "_skinny_matmul": _product,
    "dual_matmul": _dual,
    "grouped_matmul": _grouped,
    "nvfp4_matmul": _nvfp4,
    "power_retention": _retention,
    "_power_retention_backward": functools.partial(_retention, backward=True),
    "power_retention_step": _step,
}


def _count(name: str, *inputs: Any, out_val: Any = None, **named: Any) -> int:
    parameters = getattr(torch.ops.vidrial, name).default._schema.arguments
    return FORMULAS[name](**{p.name: x for p, x in zip(parameters, inputs, strict=False)}, **named)


def _register(flop_counter: ModuleType) -> None:
    for name in FORMULAS:
        register = flop_counter.register_flop_formula(getattr(torch.ops.vidrial, name), True)
        register(functools.partial(_count, name))


def install() -> None:
    """The counter imports Triton, so the formulas wait for it."""
    imports.when_imported("torch.utils.flop_counter", _register)
