"""The configs of the product that expands its weights in registers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_vidrial.jit import Target
from torch_vidrial.jit.program import VOID, CppType
from torch_vidrial.ops.matmul.kernels import narrow_configs
from torch_vidrial.tuning.space import choices, is_largest, unrecorded

# Raise it when a change to the kernel or to Tuning outdates measured records.
REVISION = 1


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    cols: int  # the rows of `a` in a tile
    dual: bool = False
    float_bias: bool = False
    float_output: bool = False
    function: CppType = unrecorded(VOID)


@dataclass(frozen=True)
class Tuning(narrow_configs.Tuning):
    mma_m: int = choices(1, 2)  # the groups of 64 lines that each warpgroup takes

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups * self.mma_m


def most_mma_m(cols: int) -> int:
    return 2 if cols <= 32 else 1


def shared_bytes(spec: Spec, tuning: Tuning) -> int:
    weights = tuning.rows * (tuning.depth // 2 + max(32, tuning.depth // 16))
    return tuning.stages * (weights + 2 * spec.cols * tuning.depth) + 1024


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return tuning.mma_m <= most_mma_m(spec.cols) and shared_bytes(spec, tuning) <= gpu.shared_bytes


def promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return is_largest(tuning, "stages", lambda other: valid(spec, other, gpu))


# The fastest first, as measured on cold weights.
_PREFERRED = [(2, 512, 4), (2, 256, 6), (2, 256, 4), (2, 128, 5), (2, 128, 3), (2, 128, 2)]
_TALL = Tuning(2, 256, 4, mma_m=2)


def heuristic(spec: Spec, gpu: Target) -> list[Tuning]:
    usual = next(t for fields in _PREFERRED if valid(spec, t := Tuning(*fields), gpu))
    return [usual, _TALL] if valid(spec, _TALL, gpu) else [usual]


def cost(spec: Spec, tuning: Tuning, sizes: Mapping[str, int], gpu: Target) -> float:
    """Rough microseconds on an H200. A tall tile expands faster, but has more sums to merge."""
    lines = -(-sizes["n"] * (1 + spec.dual) // tuning.rows) * tuning.rows
    weights = sizes.get("groups", 1) * lines * -(-sizes["k"] // tuning.depth) * tuning.depth
    return 4 + 2.1e-7 * weights if tuning.mma_m == 1 else 8 + 1.55e-7 * weights


# For `tv.kernel`.
OPTIONS: dict[str, Any] = {
    "tuning": Tuning,
    "valid": valid,
    "promising": promising,
    "heuristic": heuristic,
    "cost": cost,
    "revision": REVISION,
}
