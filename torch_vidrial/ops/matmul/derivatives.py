"""What the backward of a traced epilogue has to keep and to add up."""

import enum
import functools
from typing import NamedTuple

import torch

from torch_vidrial.tracing.graph import Graph, Node

# The kernel adds up terms within tiles of this size.
TILE_ROWS, TILE_COLS = 32, 256
SUM, ROW, COL = range(3)  # the function's inputs
ONE = Node("constant", torch.float32, (), 1.0)


class Sum(enum.IntEnum):
    """What the index of a load is the same along, as in matmul/epilogue_gradients.cuh."""

    NONE = 0
    ROWS = 1
    COLS = 2


class Derivatives(NamedTuple):
    need_sums: bool
    summed: dict[int, Sum]  # by the load of each partial


def direct_inputs(graph: Graph, load: int) -> list[int] | None:
    """Its indices, if they are just the row, the column, both or none."""
    indices = [graph.nodes[place] for place in graph.nodes[load].operands]
    inputs = [index.number for index in indices if index.op == "input"]
    return inputs if len(set(inputs)) == len(indices) else None


@functools.lru_cache(1024)
def of(text: str) -> Derivatives:
    graph = Graph.of(text)
    nodes = [graph.derivative, *(node for pair in graph.partials for node in pair)]

    def summed(inputs: frozenset[int]) -> Sum:
        return Sum.ROWS if inputs <= {COL} else Sum.COLS if inputs == {ROW} else Sum.NONE

    return Derivatives(
        any(SUM in graph.dependencies[node] for node in nodes if node is not None),
        {load: summed(graph.dependencies[load]) for load, _ in graph.partials},
    )
