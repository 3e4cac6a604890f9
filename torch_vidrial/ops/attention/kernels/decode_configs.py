"""The configs of the decode kernel, csrc/vidrial/attention/decode/decode.cuh."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product, starmap

import torch

from torch_vidrial.jit import Target
from torch_vidrial.ops.attention.kernels.configs import ForwardSpec
from torch_vidrial.ops.attention.kernels.variants import ROWS_PER_WARPGROUP
from torch_vidrial.tuning.space import choices

# Raise it when a change to the kernel or to Tuning outdates measured records.
REVISION = 1

# With more than this in flight, memory delivers less.
_BEST_BYTES_IN_FLIGHT = 144 << 10
# A thread's registers, less those that addresses and the softmax take.
_TILE_REGISTERS = 184
# Of a row of the output, in its dtype.
_BYTES_PER_WARPGROUP = 512
_ROWS_PER_WARP = 16


@dataclass(frozen=True)
class Spec(ForwardSpec):
    latent: bool = False  # whether the values are the keys' first columns
    by_warps: bool = False  # whether each warp takes its own keys of an FP8 cache

    @property
    def warpgroups(self) -> int:
        return -(-self.value_size * self.dtype.itemsize // _BYTES_PER_WARPGROUP)

    @property
    def wide(self) -> bool:
        return max(self.head_size, self.value_size) * self.dtype.itemsize > _BYTES_PER_WARPGROUP

    @property
    def key_bytes(self) -> int:
        """Of one key and its value, as they are loaded into shared memory."""
        (head, value), item = self.shared_sizes(), 1 if self.fp8_cache else self.dtype.itemsize
        return item * (head if self.latent else head + value)


@dataclass(frozen=True)
class Tuning:
    key_tile: int = choices(64, 128, 32, 16)
    stages: int = choices(4, 2, 3, 6, 1)  # of keys, and of values
    share_weights: bool = choices(False, True)  # or each of two warpgroups finds them for itself


def spec_like(forward: ForwardSpec, latent: bool = False, rows: int = ROWS_PER_WARPGROUP) -> Spec:
    """Both edges of the band cost decode nothing, and its sequences are always ragged.

    `rows` is the number of queries that share a key head.
    """
    forward = replace(forward, causal=True, windowed=True, ragged=True, parts=1)
    spec = Spec(**vars(forward), latent=latent)
    if not spec.wide:
        by_warps = spec.fp8_cache and not latent and rows <= _ROWS_PER_WARP
        return replace(spec, by_warps=bool(by_warps))
    # Wide queries load 64 columns at a time, and each warpgroup's values start on such a panel.
    unit = 64 * spec.warpgroups
    value = -(-spec.value_size // unit) * unit
    head = max(-(-spec.head_size // 64) * 64, latent * value)
    return replace(spec, head_size=head, value_size=value)


def shared_bytes(spec: Spec, tuning: Tuning, gpu: Target) -> int:
    """Pruning needs this before there is a binary to ask."""
    (head, value), item = spec.shared_sizes(), spec.dtype.itemsize
    tiles = item * ROWS_PER_WARPGROUP * (head + tuning.share_weights * tuning.key_tile)
    tiles += tuning.stages * tuning.key_tile * spec.key_bytes
    # Each pipeline's barriers are padded to the alignment, and so is the rest of the exchange.
    alignment = 512 if head * item % 128 and (spec.latent or value * item % 128) else 1024
    if spec.by_warps:  # one warp's results, in place of the queries
        return tuning.stages * tuning.key_tile * spec.key_bytes + 64 * value + 3 * alignment
    if spec.fp8_cache:  # the widened stages
        tiles += (1 + gpu.generation.has_tma) * tuning.key_tile * item * spec.key_bytes
    return tiles + ((2 - spec.latent) * (1 + spec.fp8_cache) + tuning.share_weights) * alignment


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    tile = tuning.key_tile
    registers = (spec.value_size // spec.warpgroups + tile) // 2 + tile // 4
    return (
        shared_bytes(spec, tuning, gpu) <= gpu.shared_bytes
        and (tile == 128 if spec.by_warps else registers <= _TILE_REGISTERS)
        and (tuning.stages > 1 or not gpu.generation.has_tma)
        and (tile >= 64 or spec.wide or spec.fp8_cache or spec.dtype == torch.float32)
        and (tile <= 64 or not spec.mask_mod)
        and (spec.warpgroups > 1 or not tuning.share_weights)
    )


def _preferred(spec: Spec, gpu: Target) -> Iterable[Tuning]:
    largest, float32 = max(spec.head_size, spec.value_size), spec.dtype == torch.float32
    if spec.wide or float32:
        by_wgmma = gpu.generation.has_wgmma and not float32  # with mma.sync, larger tiles spill
        tiles = (64, 32) if by_wgmma else (32,) if largest <= 64 else (16,)
        return starmap(Tuning, product(tiles, (4, 3, 2, 1), (True, False)))
    if spec.fp8_cache and not spec.by_warps:  # where widening is the limit
        return starmap(Tuning, product((128, 64, 32), (4, 3, 2, 1)))
    small = spec.key_bytes <= 256 and gpu.generation.has_tma and not spec.mask_mod
    tile = 128 if small or spec.by_warps else 64
    most = min(_BEST_BYTES_IN_FLIGHT // (tile * spec.key_bytes), 4)
    return (Tuning(tile, stages) for stages in range(most, 0, -1))


def heuristic(spec: Spec, gpu: Target) -> Tuning:
    for tuning in _preferred(spec, gpu):
        if valid(spec, tuning, gpu):
            return tuning
    raise ValueError(
        f"no config of decode fits head sizes {spec.head_size} and {spec.value_size} "
        f"into the shared memory of {gpu.model}"
    )
