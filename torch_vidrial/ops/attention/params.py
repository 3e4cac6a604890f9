"""The parameters of torch.ops.vidrial.attention, and their one validation."""

import collections
import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from torch_vidrial.ops.attention import dropout
from torch_vidrial.ops.attention.mods import Mods
from torch_vidrial.ops.built_in import E4M3
from torch_vidrial.ops.live_sizes import check_device, check_float32, check_integers
from torch_vidrial.runtime.roles import Role

# A scale beyond this overflows float32 once the kernel has multiplied it by log2(e).
_LARGEST_SCALE = 1e38
MASK_DTYPES = (torch.bool, torch.bfloat16, torch.float16, torch.float32)


class Sizes(NamedTuple):
    batch: int
    heads: int
    rows: int
    keys: int
    head_size: int
    value_size: int


class Params(NamedTuple):
    """docs/attention.md has their meaning. A new one goes last, with a default."""

    q: Annotated[Tensor, Role("bh--", grad=True, autocast=True)]
    k: Annotated[Tensor, Role("bh--", grad=True, autocast=True, shared="h")]
    v: Annotated[Tensor, Role("bh--", grad=True, autocast=True, shared="h")]
    causal: bool = False
    top_left: bool = False  # whether positions count from the first key, or back from the last
    scale: float | None = None
    return_lse: bool = False
    mask: Annotated[Tensor | None, Role("bh--", grad=True, shared="bh")] = None
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    sinks: Annotated[Tensor | None, Role("h", grad=True)] = None
    dropout_p: float = 0.0
    seeds: Annotated[Tensor | None, Role("b", from_start=("h", dropout.from_head), random=True)] = (
        None
    )
    q_lengths: Annotated[Tensor | None, Role("b")] = None
    kv_lengths: Annotated[Tensor | None, Role("b")] = None
    page_table: Annotated[Tensor | None, Role("b-")] = None
    q_offsets: Tensor | None = None  # of sequences that are packed into a batch of one
    kv_offsets: Tensor | None = None
    for_backward: bool = False  # also returns the log-sum-exp, the statistics and the remainder
    alibi_slopes: Annotated[Tensor | None, Role("bh", shared="b")] = None
    # (batch, keys, 2): the begin and the end of each key's document, to which its queries keep.
    documents: Annotated[Tensor | None, Role("b--", shared="b")] = None
    precision: str | None = None
    # Of keys and values in e4m3: one for all the key heads, or for each.
    k_scale: Annotated[Tensor | None, Role("h", shared="h")] = None
    v_scale: Annotated[Tensor | None, Role("h", shared="h")] = None

    @property
    def mods(self) -> Mods | None:
        return None

    @property
    def masked(self) -> bool:
        return self.mask is not None or (self.mods is not None and self.mods.mask is not None)

    @property
    def sizes(self) -> Sizes:
        batch, heads, rows, head_size = self.q.shape
        pages = 1 if self.page_table is None else self.page_table.shape[1]
        return Sizes(batch, heads, rows, self.k.shape[2] * pages, head_size, self.v.shape[3])

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.q_offsets is None else self.q_offsets.shape[0] - 1

    @property
    def ragged(self) -> bool:
        """Whether the device says where the sequences lie. An FP8 cache takes the same kernels."""
        on_device = self.q_lengths, self.kv_lengths, self.page_table, self.q_offsets, self.k_scale
        return any(x is not None for x in on_device)

    @property
    def reach(self) -> int | None:
        """How far to the right of its position a query sees."""
        return 0 if self.causal else self.right

    @property
    def softmax_scale(self) -> float:
        if self.scale is not None:
            return self.scale
        return 1 / math.sqrt(self.q.shape[3]) if self.q.shape[3] else 1.0

    def uses_only(self, *names: str) -> bool:
        """Whether the other options have their defaults. So what lists them refuses a new one."""
        others = ((getattr(self, n), x) for n, x in self._field_defaults.items() if n not in names)
        return all(x is None if default is None else x == default for x, default in others)


_new_tuple: Any = collections.namedtuple
_OneMore: Any = _new_tuple(
    "_OneMore", (*Params._fields, "mods"), defaults=(*Params._field_defaults.values(), None)
)


class _WithMods(_OneMore, Params):
    pass


def with_mods(p: Params, mods: Mods) -> Params:
    """What flex attention gives the kernels. No op's schema could hold this last field."""
    return _WithMods(*p, mods)  # type: ignore[call-arg]


def check(p: Params) -> None:
    """Each error names its argument, and comes before any launch."""
    q = p.q
    _check_tensors(q, p.k, p.v, p.page_table)
    _check_sequences(p)
    _check_fp8(p)
    if p.scale is not None and not -_LARGEST_SCALE <= p.scale <= _LARGEST_SCALE:
        raise ValueError(f"scale must be finite and at most {_LARGEST_SCALE:g}, not {p.scale}")
    if (mask := p.mask) is not None:
        check_mask("mask", mask, q, tuple(p.sizes)[:4])
        if mask.dim() != 4 or mask.dtype not in (*MASK_DTYPES, q.dtype):
            raise ValueError(
                f"the op takes a 4-D mask of {MASK_DTYPES}, not {mask.dim()}-D of {mask.dtype}"
            )
    for side in p.left, p.right:
        if side is not None and (not isinstance(side, int | torch.SymInt) or side < 0):
            raise ValueError(f"each side of window must be None or an int from 0, not {side!r}")
    if p.softcap is not None and not 0 < p.softcap <= _LARGEST_SCALE:
        raise ValueError(
            f"softcap must be positive and at most {_LARGEST_SCALE:g}, not {p.softcap}"
        )
    if (sinks := p.sinks) is not None:
        check_device("sinks", sinks, "query", q)
        if sinks.shape != q.shape[1:2] or not sinks.is_floating_point():
            raise ValueError(
                f"sinks must be {q.shape[1]} floats, one for each query head, "
                f"but is {sinks.dtype} of shape {tuple(sinks.shape)}"
            )
    if p.alibi_slopes is not None:
        _check_slopes(p.alibi_slopes, p)
    if p.documents is not None:
        _check_documents(p.documents, p)
    if p.dropout_p or p.seeds is not None:
        dropout.check(p.dropout_p)
        if p.seeds is None or p.seeds.dtype != torch.int64:
            raise TypeError("with dropout_p, the op needs int64 seeds")
        _check_per_sequence("seeds", p.seeds, q, p.sequences)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, page_table: Tensor | None) -> None:
    if not q.dim() == k.dim() == v.dim() == 4:
        raise ValueError(
            "query, key and value must be (batch, heads, length, head size), but have shapes "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    is_wide = q.is_floating_point() and q.element_size() > 1
    if not is_wide or k.dtype != v.dtype or k.dtype not in (q.dtype, E4M3):
        raise TypeError(
            "query, key and value must have one floating-point dtype of 16 bits or more, or else "
            f"key and value both be {E4M3}, but have {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not q.device == k.device == v.device:
        raise ValueError(
            "query, key and value must be on one device, but are on "
            f"{q.device}, {k.device} and {v.device}"
        )
    batch, heads, _, head_size = q.shape
    key_batch, key_heads, keys, key_size = k.shape
    value_batch, value_heads, values, _ = v.shape
    if head_size != key_size:
        raise ValueError(f"query has head size {head_size}, but key has {key_size}")
    if keys != values:
        raise ValueError(f"key has length {keys}, but value has length {values}")
    if key_batch != value_batch or (page_table is None and batch != key_batch):
        raise ValueError(
            "query, key and value must have one batch size, but have "
            f"{batch}, {key_batch} and {value_batch}"
        )
    if key_heads != value_heads:
        raise ValueError(f"key has {key_heads} heads, but value has {value_heads}")
    check_grouping(heads, key_heads, "key")
    if page_table is not None:
        _check_per_sequence("page_table", page_table, q, batch, rank=2)


def check_precision(precision: str | None) -> None:
    if precision not in (None, "fp8"):
        raise ValueError(f'precision must be None or "fp8", not {precision!r}')


def _check_fp8(p: Params) -> None:
    check_precision(p.precision)
    for name, scale, tensor in ("k_scale", p.k_scale, "key"), ("v_scale", p.v_scale, "value"):
        if scale is None and p.k.dtype == E4M3:
            raise ValueError(f"{tensor} is {E4M3}, and so needs {name}")
        if scale is None:
            continue
        if p.k.dtype != E4M3:
            raise ValueError(f"{name} is for a {tensor} of {E4M3}, not of {p.k.dtype}")
        check_float32(name, scale, "query", p.q)
        if scale.dim() != 1 or (scale.shape[0] != 1 and scale.shape[0] != p.k.shape[1]):
            raise ValueError(
                f"{name} must be one number, or one for each of the {p.k.shape[1]} key heads, "
                f"but has shape {tuple(scale.shape)}"
            )


def _check_slopes(slopes: Tensor, p: Params) -> None:
    check_float32("alibi_slopes", slopes, "query", p.q)
    shape, heads = slopes.shape, p.q.shape[1]
    if len(shape) != 2 or shape[1] != heads or (shape[0] != 1 and shape[0] != p.sequences):
        raise ValueError(
            f"alibi_slopes must have one slope for each of the {heads} query heads, once or for "
            f"each of the {p.sequences} sequences, but has shape {tuple(shape)}"
        )


def _check_documents(bounds: Tensor, p: Params) -> None:
    check_device("documents", bounds, "query", p.q)
    shape, (batch, _, _, keys, *_) = bounds.shape, p.sizes
    if bounds.dtype != torch.int32 or shape[1:] != (keys, 2) or shape[0] not in (1, batch):
        raise ValueError(
            f"documents must be int32 of shape {(batch, keys, 2)}, "
            f"but is {bounds.dtype} of shape {tuple(shape)}"
        )
    if p.top_left or p.q_offsets is not None:
        raise ValueError("with documents, the op takes neither top_left nor offsets")


def check_grouping(query_heads: int, heads: int, name: str) -> None:
    if query_heads != heads and (heads == 0 or query_heads % heads != 0):
        raise ValueError(f"query's {query_heads} heads are not a multiple of {name}'s {heads}")


def check_mask(name: str, mask: Tensor, q: Tensor, scores_shape: tuple[int, ...]) -> None:
    check_device(name, mask, "query", q)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be bool or floating-point, not {mask.dtype}")
    pairs = zip(reversed(mask.shape), reversed(scores_shape), strict=False)
    if mask.dim() > len(scores_shape) or any(have != 1 and have != want for have, want in pairs):
        raise ValueError(
            f"{name} of shape {tuple(mask.shape)} does not broadcast to {scores_shape}"
        )


def _check_per_sequence(name: str, integers: Tensor, q: Tensor, count: int, rank: int = 1) -> None:
    check_integers(name, integers, "query", q)
    if integers.dim() != rank or integers.shape[0] != count:
        raise ValueError(
            f"{name} must have {rank} dimensions, the first of them the batch size {count}, "
            f"but has shape {tuple(integers.shape)}"
        )


def check_offsets(offsets: Mapping[str, Any], q: Tensor) -> int:
    """Of the queries and of the keys. Returns the number of sequences."""
    for name, x in offsets.items():
        check_integers(name, x, "query", q)
    first, second = (tuple(x.shape) for x in offsets.values())
    if len(first) != 1 or first != second or first[0] == 0:
        raise ValueError(
            f"{' and '.join(offsets)} must each hold one offset more than there are sequences, "
            f"but have shapes {first} and {second}"
        )
    count: int = first[0] - 1
    return count


def _check_sequences(p: Params) -> None:
    lengths = {"q_lengths": p.q_lengths, "kv_lengths": p.kv_lengths}
    if p.q_offsets is None and p.kv_offsets is None:
        for name, x in lengths.items():
            if x is not None:
                _check_per_sequence(name, x, p.q, p.q.shape[0])
        return
    if p.q.shape[0] != 1 or any(x is not None for x in (*lengths.values(), p.page_table, p.mask)):
        raise ValueError("with offsets, the op takes a batch of one, and no mask, lengths or pages")
    check_offsets({"q_offsets": p.q_offsets, "kv_offsets": p.kv_offsets}, p.q)
