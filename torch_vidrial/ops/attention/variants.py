"""From a call's options to the policies of csrc/vidrial/attention/variants.cuh."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops.attention import dropout, mask_summary, mma_sync, sequences
from torch_vidrial.ops.attention.options import Options, scale_for

ROWS_PER_WARPGROUP = 64
TABLE_HEAD_SIZES = (64, 96, 128, 192, 256)
# Positions, their differences and tile counts are 32-bit in the kernels.
_LARGEST_COUNT = 1 << 29
_LOG2_E = math.log2(math.e)
_FLOAT32 = torch.finfo(torch.float32)
_DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Spec:
    """What the forward's and the backward's Specs share."""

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

    @property
    def has_bias(self) -> bool:
        return self.mask_type != torch.bool

    def bias_bytes(self, tuning: Any, tile: int) -> int:
        """The shared memory of the bias's ring."""
        stage = tuning.warpgroups * ROWS_PER_WARPGROUP * tile * self.mask_type.itemsize
        if tuning.stack:
            return self.has_bias * 2 * stage
        return self.has_bias * ((1 if tile == 16 else 2) * stage + 1024)

    def policy_registers(self) -> int:
        """An estimate of what the policies add to a consumer thread's registers."""
        return self.masked * 8 + self.dropout * 24

    def shared_sizes(self) -> tuple[int, int]:
        """The head and value sizes, as shared tiles pad them."""
        return -(-self.head_size // 32) * 32, -(-self.value_size // 32) * 32


class Sizes(NamedTuple):
    batch: int
    heads: int
    rows: int
    keys: int
    head_size: int
    value_size: int


class Traits(NamedTuple):
    """The options with no tensor left in them, and so fit to be the key of a cache."""

    causal: bool
    top_left: bool
    scale: float | None
    mask_type: torch.dtype | None
    left: int | None
    right: int | None
    softcap: float | None
    dropout_p: float | None
    ragged_sequences: int | None  # how many


AnySpec = TypeVar("AnySpec", bound=Spec)


def traits_of(options: Options, batch: int) -> Traits:
    causal, top_left, scale, mask, left, right, softcap, _, dropout_p, seeds = options[:10]
    mask_type, dropped = None if mask is None else mask.dtype, None if seeds is None else dropout_p
    ragged = sequences.count(options, batch) if options.ragged else None
    return Traits(causal, top_left, scale, mask_type, left, right, softcap, dropped, ragged)


def spec_of(
    kind: type[AnySpec], dtype: torch.dtype, sizes: Sizes, traits: Traits, **more: Any
) -> AnySpec:
    # A box of one key must fill a whole line of the swizzle.
    unit = 64 if more.get("page_rows") == 1 else 16
    fields: dict[str, Any] = {
        "head_size": -(-sizes.head_size // unit) * unit,
        "value_size": -(-sizes.value_size // unit) * unit,
        "causal": traits.causal or traits.right is not None,
        "windowed": traits.left is not None,
        "masked": traits.mask_type is not None,
        "mask_type": traits.mask_type or torch.bool,
        "softcap": traits.softcap is not None,
        "dropout": traits.dropout_p is not None,
        "ragged": traits.ragged_sequences is not None,
    }
    return _interned(kind(dtype, **fields | more))


@functools.cache
def _interned(spec: Any) -> Any:
    """Each launch looks its Spec up, which is quicker if equal ones are the same object."""
    return spec


def table_sized(spec: AnySpec) -> AnySpec:
    """With the dtype of the shipped tables, and their next larger head size."""
    size = next(n for n in TABLE_HEAD_SIZES if n >= max(spec.head_size, spec.value_size))
    return replace(
        spec,
        dtype=torch.bfloat16,
        head_size=size,
        value_size=size,
        aligned_output=True,
        ragged=False,
    )


def gap(dtype: torch.dtype, head_size: int, value_size: int) -> str | None:
    """Why no kernel takes such tensors, if so."""
    if dtype not in _DTYPES:
        return f"its kernels take bfloat16 and float16, not {dtype}"
    if not (0 < head_size <= 256 and 0 < value_size <= 256):
        return f"its kernels take head sizes from 1 to 256, not {head_size} and {value_size}"
    return None


def length_gap(sizes: Sizes, traits: Traits) -> str | None:
    longest = max(sizes.rows, sizes.keys)
    tiles = sizes.batch * (longest // 64) + (traits.ragged_sequences or sizes.batch)
    if max(longest, sizes.heads * tiles) > _LARGEST_COUNT:
        return "a length, or the number of tiles, is over 2^29"
    return None


def new_like(x: Tensor, heads: int, size: int) -> Tensor:
    """As with PyTorch, the heads and the length are ordered in memory as they are in x."""
    batch, _, rows, _ = x.shape
    _, head_stride, row_stride, _ = x.stride()
    if head_stride < row_stride:
        strides = (rows * heads * size, size, heads * size, 1)
    else:
        strides = (rows * heads * size, rows * size, size, 1)
    return x.new_empty_strided((batch, heads, rows, size), strides)


def new_results(q: Tensor, sizes: tuple[int, ...], lse: bool) -> list[Tensor]:
    batch, heads, rows, *_, value_size = sizes
    out = new_like(q, heads, value_size)
    return [out, q.new_empty((batch, heads, rows), dtype=torch.float32)] if lse else [out]


def is_symbolic(sizes: tuple[int, ...], options: Options) -> bool:
    """So they may be under torch.compile, where any test of one would specialise the graph."""
    total = sum(sizes) + sequences.count(options, 0)
    return not isinstance(total, int) or torch.SymInt in (type(options.left), type(options.right))


def with_sign_of(scale: float | None, q: Tensor) -> Tensor:
    """The kernels find a row's largest score before they scale it, so their scales are positive."""
    if scale is None or scale > 0:
        return q
    return -q if scale else q * 0


def unexpanded(mask: Tensor) -> Tensor:
    sizes = [1 if step == 0 else size for size, step in zip(mask.shape, mask.stride(), strict=True)]
    return mask.detach().as_strided(sizes, mask.stride())


def mask_arguments(
    mask: Tensor, shape: tuple[int, ...], by_keys: bool = False
) -> tuple[Tensor, Tensor]:
    """The kinds of the mask's blocks, and its bits or its values."""
    mask = unexpanded(mask)
    one_block = [mask_summary.BLOCK if size == 1 else size for size in mask.shape[2:]]
    kinds, *bits = mask_summary.summarize(mask.expand(-1, -1, *one_block), by_keys)
    if by_keys:
        kinds, bits = kinds.mT, [x.transpose(2, 3) for x in bits]
    # Aligned before it is broadcast, or its copy would be as large as the scores.
    return kinds, bits[0] if bits else jit.aligned(mask.expand(-1, -1, -1, shape[3])).expand(shape)


def band_arguments(sizes: Sizes, traits: Traits, by_keys: bool = False) -> tuple[int, int]:
    """Query i sees the keys from i + lower to i + upper. The device shifts a ragged band itself."""
    ragged, widest = traits.ragged_sequences is not None, max(sizes.rows, sizes.keys)
    shift = 0 if traits.top_left or ragged else sizes.keys - sizes.rows
    left, right = (widest if x is None else min(x, widest) for x in (traits.left, traits.right))
    lower, upper = shift - left, shift + (0 if traits.causal else right)
    return (-upper, -lower) if by_keys else (lower, upper)


def scale_arguments(sizes: Sizes, traits: Traits) -> tuple[float, float, float]:
    """Those of the softcap, of the bias and of the exponent."""
    scale, cap_scale, bias_scale = abs(scale_for(traits.scale, sizes.head_size)) or 1.0, 0.0, 0.0
    if traits.softcap is not None:
        cap_scale, scale = min(scale / traits.softcap, _FLOAT32.max), traits.softcap
    if traits.mask_type not in (None, torch.bool):
        bias_scale, scale = scale, 1.0
    return cap_scale, bias_scale, max(scale * _LOG2_E, _FLOAT32.tiny)


def number_arguments(sizes: Sizes, traits: Traits, by_keys: bool = False) -> tuple[float, ...]:
    """The parameters of Variants from `lower` on, and the first three of its sequences."""
    return (
        *band_arguments(sizes, traits, by_keys),
        *scale_arguments(sizes, traits),
        *(dropout.threshold(traits.dropout_p or 0), dropout.rescale(traits.dropout_p or 0)),
        traits.ragged_sequences or sizes.batch,
        *((sizes.keys, sizes.rows) if by_keys else (sizes.rows, sizes.keys)),
    )


def typical(sizes: Sizes, traits: Traits) -> Sizes:
    """For choosing a config, packed sequences count as a batch of equally long ones."""
    count = traits.ragged_sequences or sizes.batch
    rows, keys = (-(-length * sizes.batch // count) for length in (sizes.rows, sizes.keys))
    return sizes._replace(batch=count, rows=rows, keys=keys)


def persistent_grid(
    problems: int, rows: int, shared_bytes: Callable[[Any], int]
) -> Callable[[Any, jit.Target], int]:
    def grid(tuning: Any, gpu: jit.Target) -> int:
        tiles = -(-rows // (tuning.warpgroups * ROWS_PER_WARPGROUP))
        return min(
            gpu.multiprocessors * mma_sync.blocks_per_sm(tuning, shared_bytes, gpu),
            problems * tiles,
        )

    return grid
