"""The Specs and Tunings of the forward and the backward, and the memory that a config takes.

Pruning needs those estimates before there is a binary to ask. sm80.py and sm90.py have the rules.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_vidrial.ops.attention.kernels.variants import ROWS_PER_WARPGROUP, AnySpec, Spec
from torch_vidrial.tuning.space import choices

TABLE_HEAD_SIZES = (64, 96, 128, 192, 256)
TILES = (128, 96, 80, 64, 48, 32, 16)
# Fields of Tunings, as older records name them.
RENAMED = {
    "take_turns": "ping_pong",
    "stack": "mma_m",
    "held_stages": "resident_stages",
    "held_in_registers": "resident_in_registers",
    "runs_on": "overlap_tiles",
}


@dataclass(frozen=True)
class ForwardTuning:
    warpgroups: int = choices(2, 3, 4, 1)  # each takes 64 queries
    key_tile: int = choices(*TILES)
    stages: int = choices(2, 3, 1)  # of keys, and of values
    query_stages: int = choices(1, 2)
    queries_in_registers: bool = choices(False, True)
    staged_output: bool = choices(True, False)  # through shared memory and TMA
    overlap: bool = choices(True, False)  # a warpgroup starts both its products together
    ping_pong: bool = choices(True, False)  # warpgroups use the tensor cores in rotation
    mma_m: int = choices(0, 1, 2)  # of those groups for each real one; 0 is warp-specialised
    depth: int = 0  # for Split-D, the columns of a chunk. Stages then count chunks.
    slices: int = 1  # and the blocks that share the result's columns

    @property
    def tile(self) -> int:
        return self.key_tile


@dataclass(frozen=True)
class BackwardTuning:
    warpgroups: int = choices(2, 3, 1)  # each keeps 64 rows resident
    tile: int = choices(*TILES)  # columns a step
    stages: int = choices(3, 2)  # of the streamed keys or queries
    value_stages: int = choices(2, 3, 1)  # of the streamed values or output gradients
    resident_stages: int = choices(1, 2)
    resident_in_registers: bool = choices(False, True)
    staged_output: bool = choices(True, False)
    mma_m: int = choices(0, 1, 2)
    overlap_tiles: bool = choices(False, True)  # a job's first step overlaps the last job's last
    depth: int = 0  # as in the forward. `value_stages` are then those of the resident rows.
    slices: int = 1


@dataclass(frozen=True)
class ForwardSpec(Spec):
    sinks: bool = False
    page_rows: int = 0  # a power of two that divides the size of a page, if there are pages
    fp8_cache: bool = False

    def shared_bytes(self, tuning: ForwardTuning) -> int:
        (head, value), rows = self.shared_sizes(), ROWS_PER_WARPGROUP * tuning.warpgroups
        elements = rows * (tuning.query_stages * head + tuning.staged_output * value)
        elements += tuning.stages * tuning.key_tile * (head + value)
        narrow = self.fp8_cache * (tuning.key_tile * (head + value) + 2 * 1024)
        return 2 * elements + narrow + super().shared_bytes(tuning)

    def tile_registers(self, tuning: ForwardTuning) -> int:
        floats = tuning.key_tile + self.value_size
        halves = tuning.overlap * tuning.key_tile + tuning.queries_in_registers * self.head_size
        return floats // 2 + halves // 4 + super().tile_registers(tuning)


@dataclass(frozen=True)
class BackwardSpec(Spec):
    of_queries: bool = False
    of_keys: bool = False
    of_values: bool = False
    of_bias: bool = False

    @property
    def sums_scored(self) -> bool:
        return self.of_queries or self.of_keys

    @property
    def by_keys(self) -> bool:
        return self.of_keys or self.of_values

    @property
    def fused(self) -> bool:
        return self.of_queries and self.by_keys

    def shared_bytes(self, tuning: BackwardTuning) -> int:
        head, value = self.shared_sizes()
        resident = tuning.resident_stages * (head + self.sums_scored * value)
        staged = tuning.staged_output * (self.sums_scored * head + self.of_values * value)
        elements = ROWS_PER_WARPGROUP * tuning.warpgroups * (resident + staged)
        elements += tuning.tile * (tuning.stages * head + tuning.value_stages * value)
        # Stages of 12 bytes a column, each padded to 128, and their barriers.
        stages = 2 if tuning.mma_m else 3
        statistics = self.by_keys * 1024 * -(-stages * (12 * tuning.tile + 128) // 1024)
        if self.fused:  # wider keys, two tiles of dS, and for TMA one of float32 sums
            keys, width = ROWS_PER_WARPGROUP * tuning.warpgroups, fused_width(head)
            elements += keys * tuning.resident_stages * (width - head)
            elements += 2 * tuning.tile * (keys + (not tuning.mma_m) * width)
        return 2 * elements + statistics + super().shared_bytes(tuning)

    def tile_registers(self, tuning: BackwardTuning) -> int:
        scored, valued = self.sums_scored, self.of_values
        floats = scored * self.head_size + valued * self.value_size
        floats += tuning.tile * (1 + scored + scored * (self.softcap or not self.linear))
        halves = (not scored) * tuning.tile
        halves += tuning.resident_in_registers * (self.head_size + scored * self.value_size)
        return floats // 2 + halves // 4 + super().tile_registers(tuning)

    def suits(self, tuning: BackwardTuning) -> bool:
        """A sum keeps one tile while the next is in use, and a piece of dQ has 64 queries."""
        if tuning.stages <= self.sums_scored or tuning.value_stages <= self.of_values:
            return False
        if not self.fused:
            return True
        keys = ROWS_PER_WARPGROUP * tuning.warpgroups
        fits = max(self.head_size, self.value_size) <= 128
        return fits and tuning.tile in (64, keys) and keys <= 128 and not tuning.overlap_tiles


def pass_fields(of: str) -> dict[str, Any]:
    """Those of BackwardSpec, from the letters in the name of a pass."""
    fields = {"q": "of_queries", "k": "of_keys", "v": "of_values", "b": "of_bias"}
    return {field: letter in of for letter, field in fields.items()}


def fused_width(head_size: int) -> int:
    """Of the float32 sums of the queries' gradient."""
    return -(-head_size // 64) * 64


def table_spec(spec: AnySpec) -> AnySpec:
    """The Spec in the shipped table whose configs this one borrows: the next larger in size."""
    if spec.split_d:
        return spec
    size = next(n for n in TABLE_HEAD_SIZES if n >= max(spec.head_size, spec.value_size))
    same: dict[str, Any] = {"dtype": torch.bfloat16, "aligned_output": True, "ragged": False}
    if isinstance(spec, ForwardSpec):
        same |= {"sinks": False, "page_rows": 0}
    same |= {"alibi": False, "documents": False}
    return replace(spec, head_size=size, value_size=size, **same)


def key_passes(
    head_size: int, value_size: int, dtype: torch.dtype = torch.bfloat16
) -> tuple[str, ...]:
    """One pass finds both gradients, if they fit a warpgroup's registers together."""
    unit, most = (32, 4) if dtype == torch.float32 else (16, 16)
    return ("kv",) if -(-head_size // unit) - (-value_size // unit) <= most else ("k", "v")
