"""Launching a binary on PyTorch's current stream."""

import functools
from typing import Any

import torch

from torch_vidrial import _launcher
from torch_vidrial.jit.binary import Binary
from torch_vidrial.jit.emulator.launch import EmulatedKernel

_NUMBER_KINDS = {
    "bool": _launcher.Kind.BOOLEAN,
    "int32": _launcher.Kind.INTEGER,
    "int64": _launcher.Kind.INTEGER,
    "float32": _launcher.Kind.REAL,
    "float64": _launcher.Kind.REAL,
}
_TENSOR_KINDS = {
    "global": _launcher.Kind.GLOBAL,
    "integers": _launcher.Kind.INTEGERS,
    "tma": _launcher.Kind.TMA,
    "ragged tma": _launcher.Kind.RAGGED_TMA,
    "tiled": _launcher.Kind.TILED,
}


def _parameter(label: str, facts: dict[str, Any]) -> _launcher.Parameter:
    kind = _TENSOR_KINDS.get(facts["kind"], _NUMBER_KINDS.get(facts["dtype"]))
    if kind is None:
        raise TypeError(f"{label} is {facts['dtype']}: pass one of {', '.join(_NUMBER_KINDS)}")
    dtype = getattr(torch, facts["dtype"])
    return _launcher.Parameter(
        label,
        kind,
        facts["offset"],
        dtype,
        narrow_dtype=torch.int32,
        item_bytes=dtype.itemsize,
        rank=facts.get("rank", 0),
        vector=facts.get("vector", 1),
        box_rows=facts.get("box_rows", 0),
        box_cols=facts.get("box_cols", 0),
        swizzle_bytes=facts.get("swizzle_bytes", 0),
    )


def _aligned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in contiguous rows that start on 16 bytes."""
    cols = tensor.shape[-1]
    padding = -cols % (16 // tensor.element_size())
    return tensor.new_empty((*tensor.shape[:-1], cols + padding))[..., :cols].copy_(tensor)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if TMA cannot read it. Its storage is taken to start on 16 bytes."""
    *outer, (cols, step) = zip(tensor.shape, tensor.stride(), strict=True)
    starts = [tensor.storage_offset(), *(stride for size, stride in outer if size > 1)]
    fits = (step == 1 or cols == 1) and all(n * tensor.element_size() % 16 == 0 for n in starts)
    return tensor if fits else _aligned_copy(tensor)


class Launcher:
    def __init__(self, binary: Binary) -> None:
        self._binary, facts = binary, binary.facts
        self.writable = [parameter.get("writable") for parameter in facts["parameters"]]
        self.kernel = _launcher.Kernel(
            binary.name,
            binary.cubin,
            facts["threads"],
            facts["starts_early"],
            facts["shared_bytes"],
            facts["argument_bytes"],
            [
                _parameter(f"argument {position} of {binary.name}", parameter)
                for position, parameter in enumerate(facts["parameters"])
            ],
        )

    @functools.cached_property
    def _emulated(self) -> EmulatedKernel:
        return EmulatedKernel(self._binary, self.kernel)

    def _launch(self, device: int, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> list[int]:
        if device < 0:
            return self._emulated.launch(grid, arguments)
        stream = torch._C._cuda_getCurrentRawStream(device)
        return self.kernel.launch(device, stream, grid, arguments)

    def __call__(self, device: int, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> bool:
        """`grid` has three sizes. A tensor whose layout the kernel cannot use goes by a copy.

        Returns whether none did.
        """
        misfits = self._launch(device, grid, arguments)
        if not misfits:
            return True
        copied = tuple(_aligned_copy(a) if i in misfits else a for i, a in enumerate(arguments))
        if self._launch(device, grid, copied):
            raise ValueError("a Global's Vector must span a power of two of bytes, at most 16")
        for position in misfits:
            if self.writable[position]:
                arguments[position].copy_(copied[position])
        return False
