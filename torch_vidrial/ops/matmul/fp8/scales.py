"""What the shape of a scale says, and its one validation."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_vidrial.ops import live_sizes

BLOCK = 128


class Scaled(NamedTuple):
    """An operand with its scale. Its lines are the rows of `a`, or the columns of `b`."""

    values: Tensor
    scale: Tensor
    is_b: bool

    @property
    def lines(self) -> Tensor:
        """(..., lines, K)"""
        return self.values.mT if self.is_b else self.values

    def _own_dims(self) -> list[int | None] | None:
        """For each dimension of `lines`, that of the scale if it has one. None if it is wrong."""
        (*batch, lines, depth), shape = self.lines.shape, self.scale.shape
        rank, dims = len(batch), list[int | None](range(len(batch)))
        if all(size == 1 for size in shape):
            return [None] * (rank + 2)
        if len(shape) < rank or any(shape[i] != 1 and shape[i] != batch[i] for i in range(rank)):
            return None
        if len(shape) == rank:
            return [*dims, None, None]
        if len(shape) == rank + 1:
            return [*dims, rank, None] if shape[-1] == lines or shape[-1] == 1 else None
        line_dim, k_dim = (rank + 1, rank) if self.is_b else (rank, rank + 1)
        if len(shape) > rank + 2:
            return None
        across, along = shape[line_dim], shape[k_dim]
        for_all_of_k = along == 1 and (across == lines or across == 1)
        by_block = along == blocks_in(depth) and across == (
            blocks_in(lines) if self.is_b else lines
        )
        return [*dims, line_dim, k_dim] if for_all_of_k or by_block else None

    def is_valid(self) -> bool:
        return self._own_dims() is not None

    def grid(self) -> tuple[list[int], list[int]]:
        """The scale's shape and strides as (..., blocks of lines, blocks of K)."""
        dims = self._own_dims()
        assert dims is not None
        shape = [1 if dim is None else self.scale.shape[dim] for dim in dims]
        strides = [
            0 if dim is None or size == 1 else self.scale.stride(dim)
            for dim, size in zip(dims, shape, strict=True)
        ]
        return shape, strides

    def scale_by_lines(self) -> Tensor:
        """The scale, in that shape."""
        dims = self._own_dims()
        assert dims is not None
        scale = self.scale.mT if self.is_b and dims[-1] is not None else self.scale
        return scale.reshape([1 if dim is None else self.scale.shape[dim] for dim in dims])

    def block_lines(self) -> int:
        """How many lines a block has, or 0 if each line has one scale for all of K."""
        *_, across, along = self.grid()[0]
        if along == 1 and (across == 1 or across == self.lines.shape[-2]):
            return 0
        return BLOCK if self.is_b else 1

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        scale, (lines, depth) = self.scale_by_lines().to(dtype), self.lines.shape[-2:]
        if block_lines := self.block_lines():
            scale = scale.repeat_interleave(block_lines, -2)[..., :lines, :]
            scale = scale.repeat_interleave(BLOCK, -1)[..., :depth]
        found = self.lines.to(dtype) * scale
        return found.mT if self.is_b else found


def blocks_in(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def check_types(x: Tensor, name: str, scale: Tensor | None, scale_name: str) -> None:
    if x.dtype != torch.float8_e4m3fn:
        raise TypeError(
            f"in a product with scales or FP8, {name} must be torch.float8_e4m3fn, not {x.dtype}"
        )
    if scale is None:
        raise ValueError(f"{name} is {x.dtype}, and so needs {scale_name}")
    live_sizes.check_float32(scale_name, scale, name, x)


def check_shape(x: Scaled, name: str, scale_name: str) -> None:
    if x.is_valid():
        return
    *batch, lines, depth = x.lines.shape
    if x.is_b:
        line, by_line, by_block = "column", (1, lines), (blocks_in(depth), blocks_in(lines))
    else:
        line, by_line, by_block = "row", (lines, 1), (lines, blocks_in(depth))
    raise ValueError(
        f"for {name} of shape {tuple(x.values.shape)}, {scale_name} must have one element, or the "
        f"shape {(*batch, *by_line)} for each {line}, or {(*batch, *by_block)} for each block of "
        f"{BLOCK if x.is_b else 1} x {BLOCK}, but has shape {tuple(x.scale.shape)}"
    )
