"""Loads an emulated kernel, and runs it on CPU tensors."""

import ctypes
import hashlib
import sys
import threading
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_double, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch

from torch_vidrial import _launcher, files
from torch_vidrial.jit.binary import Binary
from torch_vidrial.jit.emulator import compiler, context, reports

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


def _bytes_of(position: int, x: torch.Tensor, writable: bool) -> _Tensor:
    """Just its elements, and not the gaps between them, unless its dimensions interleave."""
    item = span = run = x.element_size()
    outer: list[tuple[int, int]] = []
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size == 1 or stride == 0:
            continue
        step = stride * item
        dense, span = step < span or (step == span and not outer), span + (size - 1) * step
        run, outer = (span, []) if dense else (run, [(size, step), *outer])
    name = f"argument {position} ({x.dtype}, shape {tuple(x.shape)}, strides {x.stride()})"
    sizes, strides = (tuple(dim[i] for dim in outer) for i in range(2))
    return _Tensor(name.encode(), x.data_ptr(), span, run, len(outer), sizes, strides, writable)


def _load(name: str, image: bytes) -> tuple[Path, ctypes.CDLL]:
    path = compiler.folder() / name
    files.publish(path, image)
    return path, ctypes.CDLL(str(path))


def load_runtime(binary: Binary) -> None:
    """Before any kernel is linked or loaded."""
    _load(f"lib{compiler.RUNTIME}.so", binary.cubin)


class EmulatedKernel:
    def __init__(self, binary: Binary, packer: _launcher.Kernel) -> None:
        self.name, self._facts, self._packer = binary.name, binary.facts, packer
        digest = hashlib.sha256(binary.cubin).hexdigest()[:16]
        self._path, library = _load(f"{binary.name}-{digest}.so", binary.cubin)
        self._address = ctypes.addressof(ctypes.c_char.in_dll(library, "vidrial_emulated_kernel"))
        self._emulate = library.vidrial_emulate  # the runtime's, on which the library depends
        self._emulate.restype = c_char_p

    def launch(self, grid: Sequence[int], arguments: tuple[Any, ...]) -> list[int]:
        """As the launcher's own `launch`."""
        misfits, packed = self._packer.pack_for_emulator(arguments)
        if misfits:
            return misfits
        name, facts, emulation = self.name, self._facts, context.current()
        fits = all(0 < n <= most for n, most in zip(grid, _MOST_BLOCKS, strict=True))
        if not fits or not 0 < facts["threads"] <= _MOST_THREADS:
            raise _launcher.LaunchError(
                f"could not launch {name}: no GPU takes {grid} blocks of {facts['threads']} threads"
            )
        tensors = [
            _bytes_of(position, x, facts["parameters"][position]["writable"])
            for position, x in enumerate(arguments)
            if isinstance(x, torch.Tensor) and x.numel()
        ]
        buffer = ctypes.create_string_buffer(len(packed) + 128)
        aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % 128
        ctypes.memmove(aligned, packed, len(packed))
        launch = _Launch(
            *(self._address, aligned, facts["argument_bytes"]),
            *((_Tensor * len(tensors))(*tensors), len(tensors)),
            *(tuple(grid), emulation.gpu.multiprocessors),
            *(emulation.seeds.getrandbits(64), emulation.seconds),
        )
        print(end="", file=sys.stdout, flush=True)  # what came before the kernel's printf
        with _running:
            report = self._emulate(ctypes.byref(launch))
        if report:
            raise reports.error(name, self._path, report.decode(errors="replace"))
        return []
