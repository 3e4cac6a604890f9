"""Loads an emulated kernel, and runs it on CPU tensors."""

import ctypes
import functools
import hashlib
import sys
import threading
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_double, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from torch_vidrial import _launcher, files
from torch_vidrial.emulator import compiler, context, reports
from torch_vidrial.jit.binary import Binary

Layout = tuple[int, int, list[int], list[int]]  # the address, item bytes, shape and strides
_MOST_RANK = 5
_MOST_BLOCKS, _MOST_THREADS = (2**31 - 1, 65535, 65535), 1024
_running = threading.Lock()  # the runtime holds one launch


# The structs of csrc/vidrial/emulator/runtime/machine.h.
class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("data", c_void_p)),
        *(("span", c_size_t), ("run", c_size_t), ("rank", c_size_t)),
        *(("sizes", c_size_t * _MOST_RANK), ("strides", c_size_t * _MOST_RANK)),
        ("writable", c_bool),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        *(("kernel", c_void_p), ("arguments", c_void_p), ("argument_bytes", c_size_t)),
        *(("tensors", ctypes.POINTER(_Tensor)), ("tensor_count", c_size_t)),
        *(("blocks", c_uint * 3), ("multiprocessors", c_uint)),
        *(("seed", c_uint64), ("seconds", c_double)),
    )


def _bytes_of(position: int, facts: dict[str, Any], layout: Layout) -> _Tensor:
    """Just its elements, and not the gaps between them, unless its dimensions interleave."""
    address, item, shape, all_strides = layout
    span = run = item
    outer: list[tuple[int, int]] = []
    for stride, size in sorted(zip(all_strides, shape, strict=True)):
        if size == 1 or stride == 0:
            continue
        step = stride * item
        dense, span = step < span or (step == span and not outer), span + (size - 1) * step
        run, outer = (span, []) if dense else (run, [(size, step), *outer])
    described = f"torch.{facts['dtype']}, shape {tuple(shape)}, strides {tuple(all_strides)}"
    name = f"argument {position} ({described})"
    sizes, strides = (tuple(dim[i] for dim in outer) for i in range(2))
    return _Tensor(name.encode(), address, span, run, len(outer), sizes, strides, facts["writable"])


def _load(name: str, image: bytes) -> tuple[Path, ctypes.CDLL]:
    path = compiler.folder() / name
    files.publish(path, image)
    return path, ctypes.CDLL(str(path))


def load_runtime(binary: Binary) -> None:
    """Before any kernel is linked or loaded."""
    _load(f"lib{compiler.RUNTIME}.so", binary.cubin)


class EmulatedKernel:
    def __init__(self, binary: Binary) -> None:
        self.name, self._binary = binary.name, binary

    @functools.cached_property
    def _loaded(self) -> tuple[Path, int, Any]:
        digest = hashlib.sha256(self._binary.cubin).hexdigest()[:16]
        path, library = _load(f"{self.name}-{digest}.so", self._binary.cubin)
        emulate = library.vidrial_emulate  # the runtime's, on which the library depends
        emulate.restype = c_char_p
        return (
            path,
            ctypes.addressof(ctypes.c_char.in_dll(library, "vidrial_emulated_kernel")),
            emulate,
        )

    def launch(self, grid: Sequence[int], packed: bytes, layouts: dict[int, Layout]) -> None:
        """The launcher calls it in place of the driver."""
        path, address, emulate = self._loaded
        name, facts, emulation = self.name, self._binary.facts, context.current()
        fits = all(0 < n <= most for n, most in zip(grid, _MOST_BLOCKS, strict=True))
        if not fits or not 0 < facts["threads"] <= _MOST_THREADS:
            raise _launcher.LaunchError(
                f"could not launch {name}: "
                f"no GPU takes {tuple(grid)} blocks of {facts['threads']} threads"
            )
        if facts["blocks_per_cluster"] > emulation.gpu.multiprocessors:
            raise _launcher.LaunchError(
                f"could not launch {name}: "
                f"emulate at least {facts['blocks_per_cluster']} multiprocessors for its clusters"
            )
        tensors = [
            _bytes_of(position, facts["parameters"][position], layout)
            for position, layout in layouts.items()
            if layout[0] and all(layout[2])
        ]
        buffer = ctypes.create_string_buffer(len(packed) + 128)
        aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % 128
        ctypes.memmove(aligned, packed, len(packed))
        launch = _Launch(
            *(address, aligned, facts["argument_bytes"]),
            *((_Tensor * len(tensors))(*tensors), len(tensors)),
            *(tuple(grid), emulation.gpu.multiprocessors),
            *(emulation.seeds.getrandbits(64), emulation.seconds),
        )
        print(end="", file=sys.stdout, flush=True)  # what came before the kernel's printf
        with _running:
            report = emulate(ctypes.byref(launch))
        if report:
            raise reports.error(name, path, report.decode(errors="replace"))
