"""What a kernel is compiled and tuned for."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from torch_vidrial import settings
from torch_vidrial.jit import toolchain
from torch_vidrial.jit.generations import Generation, generation_of

# The most shared memory that a block can opt in to, in KiB. Every other GPU from Ampere on has 99.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 107: 227, 110: 227}


@dataclass(frozen=True)
class Target:
    model: str
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int
    real_capability: int | None = None  # of a GPU that runs as another
    emulated: bool = False

    @property
    def generation(self) -> Generation:
        return generation_of(self.capability, self.real_capability)

    @property
    def hopper(self) -> bool:
        """For users' kernels. Ours ask `generation` for a capability."""
        return self.capability == 90

    @property
    def arch(self) -> str:
        specific = self.generation.only_for
        return f"sm_{specific}a" if specific else f"sm_{self.real_capability or self.capability}"


def _as_asked(gpu: Target) -> Target:
    arch = settings.run_as()
    if arch is None:
        return gpu
    try:
        other = named(arch)
    except ValueError as error:
        raise ValueError(f"TORCH_VIDRIAL_RUN_AS names an {error}") from None
    if other.capability == gpu.capability or gpu.capability < 80:
        return gpu
    if other.generation.only_for:
        raise ValueError(f"TORCH_VIDRIAL_RUN_AS is {arch}, but {gpu.model} lacks its instructions")
    shared_bytes = min(gpu.shared_bytes, other.shared_bytes)
    model = f"{gpu.model} as {arch}"
    return Target(model, other.capability, gpu.multiprocessors, shared_bytes, gpu.capability)


@functools.cache
def installed(device_index: int) -> Target:
    gpu: Any = torch.cuda.get_device_properties(device_index)
    capability, shared_bytes = 10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin
    found = Target(gpu.name, capability, gpu.multi_processor_count, shared_bytes)
    return found if toolchain.unsupported_reason(capability) else _as_asked(found)


def target_named(arch: str, model: str = "", multiprocessors: int = 132) -> Target:
    """A GPU that need not be present, such as "sm_90"."""
    return _as_asked(named(arch, model, multiprocessors))


def named(arch: str, model: str = "", multiprocessors: int = 132) -> Target:
    """Whatever TORCH_VIDRIAL_RUN_AS says."""
    known = [capability for capability in toolchain.current().capabilities if capability >= 80]
    for capability in known:
        if arch in (f"sm_{capability}{suffix}" for suffix in ("", "a", "f")):
            shared_bytes = 1024 * _SHARED_KIB.get(capability, 99)
            return Target(model or arch, capability, multiprocessors, shared_bytes)
    names = ", ".join(f"sm_{capability}" for capability in known)
    raise ValueError(f"unknown architecture {arch!r}: with this NVRTC, choose from {names}")
