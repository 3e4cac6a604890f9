"""What a kernel is compiled and tuned for."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

# The most shared memory that a block can opt in to, in KiB.
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


@dataclass(frozen=True)
class Target:
    model: str
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int

    @property
    def arch(self) -> str:
        # WGMMA exists only in the architecture-specific form.
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"


@functools.cache
def target_of(device_index: int) -> Target:
    gpu: Any = torch.cuda.get_device_properties(device_index)
    return Target(
        gpu.name,
        10 * gpu.major + gpu.minor,
        gpu.multi_processor_count,
        gpu.shared_memory_per_block_optin,
    )


def target_named(arch: str, model: str = "", multiprocessors: int = 132) -> Target:
    """A GPU that need not be present, such as "sm_90"."""
    for capability, shared_kib in _SHARED_KIB.items():
        if arch in (f"sm_{capability}", f"sm_{capability}a"):
            return Target(model or arch, capability, multiprocessors, 1024 * shared_kib)
    known = ", ".join(f"sm_{capability}" for capability in _SHARED_KIB)
    raise ValueError(f"unknown architecture {arch!r}: choose from {known}")
