"""The range of each integer node, so that PyTorch's 64 bits shrink to 32 where they fit."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import torch

from torch_vidrial.tracing.graph import INTEGER_RANGES, LARGEST_INDEX, Graph, Node

Range = tuple[int, int]
_PADDING = 1024  # a tile may reach past the last index
_MONOTONIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "maximum": max,
    "minimum": min,
    "convert_element_type": lambda x: x,
}


def of_dtype(dtype: torch.dtype) -> Range:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


@functools.lru_cache(1024)
def of_nodes(graph: Graph) -> dict[int, Range]:
    """Only of those that cannot overflow their dtype."""
    found: dict[int, Range] = {}
    for place, node in enumerate(graph.nodes):
        dtypes = [graph.nodes[p].dtype for p in (place, *node.operands)]
        if not any(dtype.is_floating_point for dtype in dtypes):
            operands = [found.get(p) or of_dtype(graph.nodes[p].dtype) for p in node.operands]
            own = _range(graph, node, operands)
            if own and within(own, of_dtype(node.dtype)):
                found[place] = own
    return found


def _range(graph: Graph, node: Node, operands: Sequence[Range]) -> Range | None:
    if node.op in _MONOTONIC:
        corners = [_MONOTONIC[node.op](*x) for x in itertools.product(*operands)]
        return min(corners), max(corners)
    match node.op, operands:
        case "input", _:
            return 0, LARGEST_INDEX + _PADDING
        case "constant", _:
            return int(node.number), int(node.number)
        case "integer", _:
            return INTEGER_RANGES[graph.integers[node.number]]
        case "abs", [(low, high)]:
            return 0, max(-low, high)
        case "where", [_, a, b]:
            return min(a[0], b[0]), max(a[1], b[1])
        case "floor_divide" | "div", [(low, high), (least, _)] if least >= 0:
            return min(0, low // max(least, 1)), max(0, high // max(least, 1))
        case "floor_divide" | "div", [(low, high), _]:
            return -max(-low, high), max(-low, high)
        case "shift_right_arithmetic", [(low, high), _]:
            return min(0, low), max(0, high)
        case "remainder", [_, (least, most)] if least >= 0:
            return 0, most
        case "fmod", [(low, _), (least, most)] if least >= 0:
            return -most if low < 0 else 0, most
        case "remainder" | "fmod", [_, (least, most)]:
            return min(least + 1, -most), max(-least - 1, most)
        case "bitwise_and" | "bitwise_or" | "bitwise_xor", [a, b] if min(a[0], b[0]) >= 0:
            return 0, (1 << max(a[1], b[1]).bit_length()) - 1
    return None
