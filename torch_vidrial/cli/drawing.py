"""Pictures of the layouts that a kernel describes."""

from pathlib import Path
from typing import Any, NamedTuple

import pycute
import torch
from tabulate import tabulate

from torch_vidrial.cli.plotting import new_axes

_PIECE_BYTES = 16  # what the swizzle moves as one, and the width of four banks


class Cell(NamedTuple):
    text: str
    colour: int


class Picture(NamedTuple):
    caption: str
    cells: list[list[Cell]]
    col_step: int = 1


def cute_layout(facts: dict[str, Any]) -> pycute.Layout:
    def nested(value: Any) -> Any:
        return tuple(map(nested, value)) if isinstance(value, list) else value

    return pycute.Layout(nested(facts["shape"]), nested(facts["stride"]))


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
    swizzle = pycute.Swizzle((facts["swizzle_bytes"] // _PIECE_BYTES).bit_length() - 1, 4, 3)
    step = _PIECE_BYTES // item_bytes

    def cell(row: int, col: int) -> Cell:
        address = swizzle(offsets(row, col) * item_bytes)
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
