"""Pictures of the layouts that a kernel describes."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tabulate import tabulate

from torch_vidrial.cli.plotting import new_axes
from torch_vidrial.jit.call import leaves

_PIECE_BYTES = 16  # what the swizzle moves as one, and the width of four banks


class Cell(NamedTuple):
    text: str
    colour: int


class Picture(NamedTuple):
    caption: str
    cells: list[list[Cell]]
    col_step: int = 1


class Layout(NamedTuple):
    """CuTe's. CUTLASS's Python form of it comes with wheels that would change those of torch."""

    shape: Any
    stride: Any

    def size(self) -> int:
        return math.prod(leaves(self.shape))

    def __call__(self, *coordinate: int) -> int:
        """One index for the whole, or one for each mode. The first of nested modes runs fastest."""
        if len(coordinate) > 1:
            modes = zip(self.shape, self.stride, coordinate, strict=True)
            return sum(Layout(shape, stride)(index) for shape, stride, index in modes)
        (index,), offset = coordinate, 0
        for size, stride in zip(leaves(self.shape), leaves(self.stride), strict=True):
            index, digit = divmod(index, size)
            offset += digit * stride
        return offset

    def __str__(self) -> str:
        return f"{self.shape}:{self.stride}"


def cute_layout(facts: dict[str, Any]) -> Layout:
    def nested(value: Any) -> Any:
        return tuple(map(nested, value)) if isinstance(value, list) else value

    return Layout(nested(facts["shape"]), nested(facts["stride"]))


def _fragment(facts: dict[str, Any]) -> Picture:
    threads, values = cute_layout(facts["threads"]), cute_layout(facts["values"])
    owners = {
        threads(thread) + values(value): Cell(f"T{thread}v{value}", thread)
        for thread in range(threads.size())
        for value in range(values.size())
    }
    rows, cols = facts["rows"], facts["cols"]
    cells = [[owners[row + col * rows] for col in range(cols)] for row in range(rows)]
    return Picture("the thread (T) and the value (v) that hold each element", cells)


def _shared_tile(facts: dict[str, Any]) -> Picture:
    offsets, item_bytes = cute_layout(facts["offsets"]), getattr(torch, facts["dtype"]).itemsize
    step = _PIECE_BYTES // item_bytes

    def cell(row: int, col: int) -> Cell:
        address = offsets(row, col) * item_bytes
        address ^= address // 128 % (facts["swizzle_bytes"] // _PIECE_BYTES) * _PIECE_BYTES
        return Cell(f"{address}b{address // 4 % 32}", address // _PIECE_BYTES)

    cols = range(0, facts["cols"], step)
    cells = [[cell(row, col) for col in cols] for row in range(facts["rows"])]
    return Picture("the byte offset and the first bank (b) of each 16 bytes", cells, step)


def draw(facts: dict[str, Any]) -> Picture:
    return _fragment(facts) if facts["kind"] == "fragment" else _shared_tile(facts)


def _corner(picture: Picture, rows: int, cols: int) -> tuple[list[list[Cell]], list[int], str]:
    cells = [row[:cols] for row in picture.cells[:rows]]
    caption = picture.caption + ("" if cells == picture.cells else " (top left corner)")
    return cells, [col * picture.col_step for col in range(len(cells[0]))], caption


def as_text(picture: Picture) -> str:
    cells, columns, caption = _corner(picture, rows=16, cols=12)
    texts = [[cell.text for cell in row] for row in cells]
    return f"{caption}\n" + tabulate(texts, list(map(str, columns)), "plain", showindex=True)


def save(picture: Picture, path: Path) -> None:
    cells, columns, caption = _corner(picture, rows=32, cols=32)
    axes = new_axes(2 + 0.5 * len(columns), 1 + 0.25 * len(cells))
    colours = [[cell.colour % 8 for cell in row] for row in cells]
    axes.imshow(colours, cmap="Pastel2", vmin=0, vmax=7, aspect="auto")
    for y, row in enumerate(cells):
        for x, cell in enumerate(row):
            axes.text(x, y, cell.text, ha="center", va="center", fontsize=7)
    axes.set_xticks(range(len(columns)), columns)
    axes.set(title=caption, xlabel="column", ylabel="row")
    axes.figure.savefig(path)
