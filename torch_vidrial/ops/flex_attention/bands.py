"""Recognises a mask_mod that is only causal or a window. The kernels' own Band is faster for it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_vidrial.tracing import Graph, Traced, ranges
from torch_vidrial.tracing.bounds import KEY, QUERY

_MOST_NODES = 20  # for the search below may visit a node many times
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
}
# Each as `smaller + margin <= larger`: the place of the smaller operand, and the margin.
_COMPARISONS = {"le": (0, 0), "lt": (0, 1), "ge": (1, 0), "gt": (1, 1)}


class Band(NamedTuple):
    """As the attention op takes them."""

    top_left: bool = False
    left: int | None = None
    right: int | None = None


def of(mask: Traced, queries: int, keys: int) -> Band | None:
    """None for any other mask, and for a band that misses both diagonals."""
    graph = mask.graph
    if graph.tensors or len(graph.nodes) > _MOST_NODES:
        return None
    if (limits := _limits(graph, graph.value, mask.integers)) is None:
        return None
    for top_left, shift in (True, 0), (False, keys - queries):
        sides = [[most - sign * shift for own, most in limits if own == sign] for sign in (-1, 1)]
        left, right = (functools.reduce(torch.sym_min, side) if side else None for side in sides)
        if all(side is None or side >= 0 for side in (left, right)):
            return Band(top_left, left, right)
    return None


def _limits(graph: Graph, place: int, integers: list[int]) -> list[tuple[int, Any]] | None:
    """Pairs for which the node is true just if each `sign * (key - query) <= most`."""
    op, _, operands, number = graph.nodes[place]
    if op == "constant":
        return [] if number else None
    if op == "bitwise_and":
        first, second = (_limits(graph, p, integers) for p in operands)
        return None if first is None or second is None else first + second
    if op not in _COMPARISONS:
        return None
    side, margin = _COMPARISONS[op]
    inner = graph.nodes[operands[side]]
    signs = (1, -1) if inner.op == "abs" else (1,)
    smaller = _linear(graph, inner.operands[0] if inner.op == "abs" else operands[side], integers)
    larger = _linear(graph, operands[1 - side], integers)
    if smaller is None or larger is None:
        return None
    found = [[sign * a - b for a, b in zip(smaller, larger, strict=True)] for sign in signs]
    if any((query, key) not in ((1, -1), (-1, 1)) for query, key, _ in found):
        return None
    return [(key, -constant - margin) for _, key, constant in found]


def _linear(graph: Graph, place: int, integers: list[int]) -> tuple[Any, ...] | None:
    """The factors of the query and of the key in an integer, and its constant."""
    op, dtype, operands, number = graph.nodes[place]
    if dtype != torch.int64 or place not in ranges.of_nodes(graph):
        return None
    if op == "input":
        return {QUERY: (1, 0, 0), KEY: (0, 1, 0)}.get(number)
    if op in ("constant", "integer"):
        return 0, 0, number if op == "constant" else integers[number]
    if op not in _ARITHMETIC:
        return None
    parts: list[Any] = [_linear(graph, p, integers) for p in operands]
    return None if None in parts else tuple(map(_ARITHMETIC[op], *parts))
