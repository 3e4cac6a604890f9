"""From a call's params to the policies of csrc/vidrial/attention/variants/variants.cuh."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_vidrial import jit, settings
from torch_vidrial.jit.program import VOID, CppType
from torch_vidrial.ops import built_in
from torch_vidrial.ops.attention import dropout, remainders
from torch_vidrial.ops.attention.kernels import mask_summary, mods
from torch_vidrial.ops.attention.params import Params, Sizes

ROWS_PER_WARPGROUP = 64
_LOG2_E = math.log2(math.e)
_FLOAT32 = torch.finfo(torch.float32)


def is_split_d(dtype: torch.dtype, head_size: int, value_size: int) -> bool:
    """Whether a head's tiles and sums are too large for an SM: see split_d.py."""
    if head_size > 256 or value_size > 256:  # a branch, so that Dynamo gets a constant
        return True
    return dtype == torch.float32


@dataclass(frozen=True)
class Spec:
    """What the forward's and the backward's Specs share. A new field goes last, with a default."""

    dtype: torch.dtype
    head_size: int  # both sizes are rounded up to 16; TMA fills the rest with zeros
    value_size: int
    causal: bool  # whether the band has a right edge
    aligned_output: bool  # whether the rows of the results are multiples of 16 bytes
    windowed: bool = False  # whether the band has a left edge
    masked: bool = False
    mask_type: torch.dtype = torch.bool
    softcap: bool = False
    dropout: bool = False
    ragged: bool = False  # whether the device says where the sequences lie
    alibi: bool = False
    documents: bool = False
    score_mod: CppType = VOID
    mask_mod: CppType = VOID
    linear: bool = True  # whether the derivative of the score mod is a constant
    parts: int = 1  # of bfloat16, if float32 tensors are split into them to be streamed

    @property
    def split_d(self) -> bool:
        return is_split_d(self.dtype, self.head_size, self.value_size)

    def shared_sizes(self) -> tuple[int, int]:
        """The head and value sizes, as shared tiles pad them."""
        return -(-self.head_size // 32) * 32, -(-self.value_size // 32) * 32

    def shared_bytes(self, tuning: Any) -> int:
        """At most. Here, those of the barriers and of a bias."""
        bias = self.mask_type != torch.bool
        stage = tuning.warpgroups * ROWS_PER_WARPGROUP * tuning.tile * self.mask_type.itemsize
        if tuning.mma_m:
            return bias * 2 * stage
        # Each pipeline's barriers are padded to the tiles' alignment.
        return 3 * 1024 + bias * ((1 if tuning.tile == 16 else 2) * stage + 1024)

    def tile_registers(self, tuning: Any) -> int:
        """Of a consumer thread. Here, what the policies add."""
        return self.masked * 8 + self.dropout * 24 + self.alibi * 8


AnySpec = TypeVar("AnySpec", bound=Spec)


def spec_of(kind: type[AnySpec], p: Params, **own: Any) -> AnySpec:
    # A box of one key must fill a whole line of the swizzle.
    unit = 64 if own.get("page_rows") == 1 else 16
    float32 = p.q.dtype == torch.float32
    if is_split_d(p.q.dtype, p.q.shape[3], p.v.shape[3]):  # whose least chunk this is
        unit = 32 if float32 else 64
    if own.get("fp8_cache"):  # whose rows are half as long
        unit = 128 if own["page_rows"] == 1 else 64
    fields: dict[str, Any] = {
        "head_size": -(-int(p.q.shape[3]) // unit) * unit,
        "value_size": -(-int(p.v.shape[3]) // unit) * unit,
        "causal": p.reach is not None,
        "windowed": p.left is not None,
        "masked": p.masked,
        "mask_type": torch.bool if p.mask is None else p.mask.dtype,
        "softcap": p.softcap is not None,
        "dropout": p.seeds is not None,
        "ragged": p.ragged,
        "alibi": p.alibi_slopes is not None,
        "documents": p.documents is not None,
    }
    if float32 and p.page_table is None:  # a call reads few of a pool's pages
        fields["parts"] = 2 if settings.allows_tf32() else 3
    if p.mods is not None:
        fields |= mods.spec_fields(p.mods, precise=float32)
    return kind(p.q.dtype, **fields | own)


def unsupported_tensors(p: Params) -> str | None:
    if p.k_scale is not None and p.q.dtype not in built_in.DTYPES:
        return f"with an FP8 cache its kernels take bfloat16 and float16 queries, not {p.q.dtype}"
    return unsupported_heads(p.q.dtype, p.q.shape[3], p.v.shape[3])


def unsupported_heads(dtype: torch.dtype, head_size: int, value_size: int) -> str | None:
    if reason := built_in.unsupported_dtype(dtype, takes_float32=True):
        return reason
    head, value = (256, 256) if dtype == torch.float32 else (576, 512)
    if not (0 < head_size <= head and 0 < value_size <= value):
        return (
            f"in {dtype} its kernels take head sizes from 1 to {head} and value sizes from 1 to "
            f"{value}, not {head_size} and {value_size}"
        )
    return None


def unsupported_reason(p: Params) -> str | None:
    """The op leaves the lengths to the plans, for under torch.compile a test would be a guard."""
    batch, heads, rows, keys, *_ = p.sizes
    longest = torch.sym_max(rows, keys)
    tiles = heads * (batch * (longest // 64) + p.sequences)
    if torch.sym_max(longest, tiles) > built_in.LARGEST_COUNT:
        return "a length, or the number of tiles, is over 2^29"
    return unsupported_tensors(p)


def new_like(x: Tensor, heads: int, size: int) -> Tensor:
    """As with PyTorch, the heads and the length are ordered in memory as they are in x."""
    batch, _, rows, _ = x.shape
    _, head_stride, row_stride, _ = x.stride()
    if head_stride < row_stride:
        strides = (rows * heads * size, size, heads * size, 1)
    else:
        strides = (rows * heads * size, rows * size, size, 1)
    return x.new_empty_strided((batch, heads, rows, size), strides)


def new_results(p: Params) -> list[Tensor]:
    q, (batch, heads, rows, _) = p.q, p.q.shape
    results = [new_like(q, heads, p.v.shape[3])]
    if p.return_lse or p.for_backward:
        results.append(q.new_empty((batch, heads, rows), dtype=torch.float32))
    if p.for_backward:
        results.append(q.new_empty((batch, heads, 2, rows), dtype=torch.float32))
        results.append(q.new_empty(remainders.shape(results[0], q.dtype), dtype=torch.int8))
    return results


def signed_queries(p: Params) -> Tensor:
    """The kernels find a row's largest score before they scale it, so their scales are positive."""
    if p.scale is None or p.scale > 0:
        return p.q
    return -p.q if p.scale else p.q * 0


def unexpanded(mask: Tensor) -> Tensor:
    sizes = [1 if step == 0 else size for size, step in zip(mask.shape, mask.stride(), strict=True)]
    return mask.detach().as_strided(sizes, mask.stride())


def _mask_arguments(p: Params, by_keys: bool) -> tuple[Any, ...]:
    """The kinds of the mask's blocks, and its bits, its values or its function."""
    if p.mods is not None and p.mods.kinds is not None:
        kinds = p.mods.kinds.mT if by_keys else p.mods.kinds
        return kinds, kinds, *mods.mask_arguments(p.mods)
    if p.mask is None:
        return None, None
    mask, shape = unexpanded(p.mask), p.sizes[:4]
    one_block = [mask_summary.BLOCK if size == 1 else size for size in mask.shape[2:]]
    kinds, *bits = mask_summary.summarize(mask.expand(-1, -1, *one_block), by_keys)
    if by_keys:
        kinds, bits = kinds.mT, [x.transpose(2, 3) for x in bits]
    # Aligned before it is broadcast, or its copy would be as large as the scores.
    return kinds, bits[0] if bits else jit.aligned(mask.expand(-1, -1, -1, shape[3])).expand(shape)


def band_arguments(p: Params, ragged: bool, by_keys: bool = False) -> tuple[int, ...]:
    """Query i sees the keys from i + lower to i + upper, and stands at i + shift.

    The device shifts a ragged band itself.
    """
    _, _, rows, keys, *_ = p.sizes
    shift, widest = 0 if p.top_left or ragged else keys - rows, torch.sym_max(rows, keys)
    left, right = (widest if x is None else torch.sym_min(x, widest) for x in (p.left, p.reach))
    lower, upper = shift - left, shift + right
    return (-upper, -lower, -shift) if by_keys else (lower, upper, shift)


def score_arguments(p: Params) -> tuple[Any, ...]:
    """The parameters of ScoreMods, then the scales of the bias and of the exponent."""
    scale, bias_scale = abs(p.softmax_scale) or 1.0, 0.0
    own: tuple[Any, ...] = (0.0,)
    if p.mods is not None and p.mods.score is not None:
        own, scale = (scale, *mods.score_arguments(p.mods)), 1.0
    elif p.softcap is not None:
        own, scale = (min(scale / p.softcap, _FLOAT32.max),), p.softcap
    if p.alibi_slopes is not None:
        own += p.alibi_slopes, min(1 / scale, _FLOAT32.max)
    if p.mask is not None and p.mask.dtype != torch.bool:
        bias_scale, scale = scale, 1.0
    return *own, bias_scale, max(scale * _LOG2_E, _FLOAT32.tiny)


def arguments(p: Params, by_keys: bool = False) -> tuple[Any, ...]:
    """The parameters of Variants, and the first three of its sequences."""
    _, _, rows, keys, *_ = p.sizes
    return (
        *_mask_arguments(p, by_keys),
        p.seeds,
        *band_arguments(p, p.ragged, by_keys),
        *score_arguments(p),
        *(dropout.threshold(p.dropout_p), dropout.rescale(p.dropout_p)),
        *(() if p.documents is None else (p.documents,)),
        *((p.sequences, keys, rows) if by_keys else (p.sequences, rows, keys)),
    )


def typical(p: Params) -> Sizes:
    """For choosing a config, packed sequences count as a batch of equally long ones."""
    sizes, count = p.sizes, p.sequences
    rows, keys = (-(-length * sizes.batch // count) for length in (sizes.rows, sizes.keys))
    return sizes._replace(batch=count, rows=rows, keys=keys)
