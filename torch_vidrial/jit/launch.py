"""Launching a binary on PyTorch's current stream."""

import dataclasses
from typing import Any

import torch

from torch_vidrial import _launcher, _torch_compat
from torch_vidrial.emulator.launch import EmulatedKernel
from torch_vidrial.jit.binary import Binary
from torch_vidrial.jit.call import Call
from torch_vidrial.jit.target import Target

_Kind = _launcher.Kind
_NUMBER_KINDS = {
    "bool": _Kind.BOOLEAN,
    "int32": _Kind.INTEGER,
    "int64": _Kind.INTEGER,
    "float32": _Kind.REAL,
    "float64": _Kind.REAL,
}
_TENSOR_KINDS = {
    "global": _Kind.GLOBAL,
    "integers": _Kind.INTEGERS,
    "tma": _Kind.TMA,
    "ragged tma": _Kind.RAGGED_TMA,
    "im2col": _Kind.IM2COL,
    "tiled": _Kind.TILED,
}
_TYPES: dict[_Kind, tuple[type, ...]] = {
    _Kind.BOOLEAN: (bool,),
    _Kind.INTEGER: (int, bool),
    _Kind.REAL: (float, int, bool),
    _Kind.GLOBAL: (type(None),),
    _Kind.INTEGERS: (type(None),),
}


class Parameter:
    """Of a kernel's `run`, from the facts in its binary."""

    def __init__(self, label: str, facts: dict[str, Any]) -> None:
        kind = _TENSOR_KINDS.get(facts["kind"], _NUMBER_KINDS.get(facts["dtype"]))
        if kind is None:
            raise TypeError(f"{label} is {facts['dtype']}: pass one of {', '.join(_NUMBER_KINDS)}")
        self._kind, self._rank = kind, facts.get("rank", 0)
        self._dtype, self.writable = getattr(torch, facts["dtype"]), facts.get("writable")
        self.for_launcher = _launcher.Parameter(
            *(label, kind, facts["offset"], self._dtype, torch.int32, self._dtype.itemsize),
            *(self._rank, facts.get("vector", 1)),
            *(facts.get(name, 0) for name in ("box_rows", "box_cols", "swizzle_bytes")),
        )

    def takes(self, x: Any) -> bool:
        """By its type, dtype and rank, as the launcher does."""
        if not isinstance(x, torch.Tensor):
            return type(x) in _TYPES.get(self._kind, ())
        dtypes = (self._dtype, torch.int32) if self._kind == _Kind.INTEGERS else (self._dtype,)
        return self._kind in _TENSOR_KINDS.values() and x.dtype in dtypes and x.dim() == self._rank


def _aligned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in contiguous rows that start on 16 bytes."""
    cols = tensor.shape[-1]
    padding = -cols % (16 // tensor.element_size())
    return tensor.new_empty((*tensor.shape[:-1], cols + padding))[..., :cols].copy_(tensor)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if TMA cannot read it."""
    *outer, (cols, step) = zip(tensor.shape, tensor.stride(), strict=True)
    item = tensor.element_size()
    rows_fit = all(stride * item % 16 == 0 or size <= 1 for size, stride in outer)
    fits = (step == 1 or cols == 1) and tensor.data_ptr() % 16 == 0 and rows_fit
    return tensor if fits else _aligned_copy(tensor)


class Launcher:
    def __init__(self, binary: Binary) -> None:
        facts, emulated = binary.facts, EmulatedKernel(binary)
        self.parameters = [
            Parameter(f"argument {position} of {binary.name}", parameter)
            for position, parameter in enumerate(facts["parameters"])
        ]
        self.kernel = _launcher.Kernel(
            binary.name,
            binary.cubin,
            facts["threads"],
            facts["blocks_per_cluster"],
            facts["starts_early"],
            facts["shared_bytes"],
            facts["argument_bytes"],
            [parameter.for_launcher for parameter in self.parameters],
            lambda *launch: emulated.launch(*launch),  # looked up late, so that tests can spy on it
        )

    def __call__(self, device: int, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        """`grid` has three sizes. A tensor whose layout the kernel cannot use goes by a copy."""
        stream = _torch_compat.cuda_stream(device) if device >= 0 else 0
        if misfits := self.kernel.launch(device, stream, grid, arguments):
            copied = tuple(_aligned_copy(a) if i in misfits else a for i, a in enumerate(arguments))
            if self.kernel.launch(device, stream, grid, copied):
                raise ValueError("a Global's Vector must span a power of two of bytes, at most 16")
            for position in misfits:
                if self.parameters[position].writable:
                    arguments[position].copy_(copied[position])


class Runner:
    """One compiled config, ready to launch calls."""

    def __init__(self, binary: Binary, tuning: Any, gpu: Target) -> None:
        self.launcher, self._tuning, self._gpu = Launcher(binary), tuning, gpu
        self._binary = binary
        self._usable_gpus: dict[int, Target] = {}  # by device, for two of one model may differ

    @property
    def slowdowns(self) -> list[str]:
        return self._binary.slowdowns

    def grid_of(self, call: Call[Any], device: int) -> tuple[int, ...]:
        if (gpu := self._usable_gpus.get(device)) is None:
            gpu = self._usable_gpus[device] = self._usable_gpu(device)
        return call.grid_of(self._tuning, gpu)

    def __call__(self, call: Call[Any], device: int) -> Any:
        if all(grid := self.grid_of(call, device)):
            self.launcher(device, grid, call.arguments)
        return call.result

    def _usable_gpu(self, device: int) -> Target:
        """With only the multiprocessors that whole clusters can fill, for a persistent grid."""
        facts, gpu = self._binary.facts, self._gpu
        if (size := facts["blocks_per_cluster"]) == 1:
            return gpu
        clusters = gpu.multiprocessors // size  # for each block of a multiprocessor
        if device >= 0:
            resident = self.launcher.kernel.resident_clusters(device)
            clusters = min(clusters, resident // facts["blocks_per_sm"])
        if clusters == 0:
            raise _launcher.LaunchError(
                f"could not launch {self._binary.name}: "
                f"{gpu.model} has no room for a cluster of {size} of its blocks"
            )
        return dataclasses.replace(gpu, multiprocessors=clusters * size)
