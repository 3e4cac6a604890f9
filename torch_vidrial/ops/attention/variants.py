"""From a call's options to the policies of csrc/vidrial/attention/variants.cuh."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops.attention import dropout, mask_summary
from torch_vidrial.ops.attention.options import Options

ROWS_PER_WARPGROUP = 64
TABLE_HEAD_SIZES = (64, 96, 128, 192, 256)
# Positions, their differences and tile counts are 32-bit in the kernels.
LARGEST_COUNT = 1 << 29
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

    @property
    def has_bits(self) -> bool:
        return self.masked and self.mask_type == torch.bool

    @property
    def has_bias(self) -> bool:
        return self.mask_type != torch.bool

    def bias_bytes(self, warpgroups: int, tile: int) -> int:
        """The shared memory of the bias's ring."""
        stage = warpgroups * ROWS_PER_WARPGROUP * tile * self.mask_type.itemsize
        return self.has_bias * (2 * stage + 1024)

    def takes_tile(self, tile: int) -> bool:
        return tile % 32 == 0 or not self.has_bits

    def policy_registers(self, tile: int) -> int:
        """An estimate of what the policies add to a consumer thread's registers."""
        return self.has_bits * tile // 16 + self.masked * 8 + self.dropout * 24

    def shared_sizes(self) -> tuple[int, int]:
        """The head and value sizes, as shared tiles pad them."""
        return -(-self.head_size // 32) * 32, -(-self.value_size // 32) * 32


AnySpec = TypeVar("AnySpec", bound=Spec)


def spec_of(
    kind: type[AnySpec],
    q: Tensor,
    sizes: tuple[int, int],
    options: Options,
    aligned: bool,
    *more: Any,
) -> AnySpec:
    """`more` is the fields that `kind` adds."""
    causal, _, _, mask, left, right, softcap, _, _, seeds = options
    features = (
        left is not None,
        mask is not None,
        torch.bool if mask is None else mask.dtype,
        softcap is not None,
        seeds is not None,
    )
    spec: AnySpec = _spec(
        kind,  # type: ignore[arg-type]
        q.dtype,
        sizes,
        causal or right is not None,
        aligned,
        features,
        more,
    )
    return spec


@functools.cache
def _spec(
    kind: Any, dtype: Any, sizes: Any, causal: bool, aligned: bool, features: Any, more: Any
) -> Any:
    return kind(dtype, *(-(-size // 16) * 16 for size in sizes), causal, aligned, *features, *more)


def table_sized(spec: AnySpec) -> AnySpec:
    """With the dtype of the shipped tables, and their next larger head size."""
    size = next(n for n in TABLE_HEAD_SIZES if n >= max(spec.head_size, spec.value_size))
    return replace(spec, dtype=torch.bfloat16, head_size=size, value_size=size, aligned_output=True)


def gap(dtype: torch.dtype, head_size: int, value_size: int) -> str | None:
    """Why no kernel takes such tensors, if so."""
    if dtype not in _DTYPES:
        return f"its kernels take bfloat16 and float16, not {dtype}"
    if not (0 < head_size <= 256 and 0 < value_size <= 256):
        return f"its kernels take head sizes from 1 to 256, not {head_size} and {value_size}"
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


def with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """The kernels find a row's largest score before they scale it."""
    if scale > 0:
        return q, scale
    return (-q, -scale) if scale else (q * 0, 1.0)


def _mask_arguments(mask: Tensor, shape: tuple[int, ...], by_keys: bool) -> tuple[Tensor, Tensor]:
    """The kinds of the mask's blocks, and its bits or its values."""
    sizes = [1 if step == 0 else size for size, step in zip(mask.shape, mask.stride(), strict=True)]
    mask = mask.detach().as_strided(sizes, mask.stride())
    one_block = [mask_summary.BLOCK if size == 1 else size for size in sizes[2:]]
    kinds, *bits = mask_summary.summarize(mask.expand(-1, -1, *one_block), by_keys)
    if by_keys:
        kinds, bits = kinds.mT, [x.transpose(2, 3) for x in bits]
    # Aligned before it is broadcast, or its copy would be as large as the scores.
    return kinds, bits[0] if bits else jit.aligned(mask.expand(-1, -1, -1, shape[3])).expand(shape)


def arguments(
    options: Options, scale: float, shape: tuple[int, int, int, int], by_keys: bool = False
) -> tuple[Any, ...]:
    """The parameters of a kernel from `lower` on. `shape` is that of the scores."""
    causal, top_left, _, mask, left, right, softcap, _, dropout_p, seeds = options
    _, _, rows, keys = shape
    # Query i sees the keys from i + lower to i + upper.
    lower = upper = 0 if top_left else keys - rows
    if left is not None:
        lower = max(lower - left, -rows)
    if right is not None and not causal:
        upper = min(upper + right, keys)
    if by_keys:
        lower, upper = -upper, -lower

    cap_scale = bias_scale = 0.0
    if softcap is not None:
        cap_scale, scale = min(scale / softcap, _FLOAT32.max), softcap
    kinds = values = None
    if mask is not None:
        kinds, values = _mask_arguments(mask, shape, by_keys)
        if mask.dtype != torch.bool:
            bias_scale, scale = scale, 1.0
    scales = cap_scale, bias_scale, max(scale * _LOG2_E, _FLOAT32.tiny)
    if seeds is None:
        return lower, upper, kinds, values, None, *scales, 0, 1.0
    return (
        lower,
        upper,
        kinds,
        values,
        seeds,
        *scales,
        dropout.threshold(dropout_p),
        dropout.rescale(dropout_p),
    )
