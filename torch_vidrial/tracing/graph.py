"""A pointwise function as a list of nodes. Ops take it as JSON, which can be exported."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_vidrial.jit.program import CPP_TYPES
from torch_vidrial.tracing.primitives import PRIMITIVES

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in CPP_TYPES}
MOST_NODES, MOST_TENSORS, MOST_NUMBERS = 1000, 16, 48
LARGEST_INDEX = 1 << 29
# The ranges in which a run-time integer may lie. The narrowest that holds is part of the graph.
INTEGER_RANGES = (0, LARGEST_INDEX), (-LARGEST_INDEX, LARGEST_INDEX), (-(2**63), 2**63 - 1)
_SOURCES = "input", "constant", "integer", "real", "load"


class Node(NamedTuple):
    """A primitive, or a source of a value.

    The `number` of a constant is its value. Of an input, a run-time integer or real, or a load from
    a captured tensor, it says which. The operands of a load are its indices.
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()  # earlier nodes
    number: Any = 0


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: str  # "f" for a float32, which comes first, and "i" for an index
    nodes: tuple[Node, ...]
    value: int
    derivative: int | None  # by the float32 input. None unless gradients were needed.
    partials: tuple[tuple[int, int], ...]  # each load that needs a gradient, and its derivative
    tensors: int
    integers: tuple[int, ...]  # places in INTEGER_RANGES
    reals: int

    def text(self) -> str:
        nodes = [[n.op, str(n.dtype).removeprefix("torch."), *n[2:]] for n in self.nodes]
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return json.dumps(own | {"nodes": nodes}, separators=(",", ":"))

    @staticmethod
    @functools.lru_cache(1024)
    def of(text: str) -> "Graph":
        """Only known names and numbers get through, for they go into C++."""
        fields = json.loads(text)
        nodes = []
        for op, dtype, operands, number in fields["nodes"]:
            if (op not in PRIMITIVES and op not in _SOURCES) or not isinstance(number, int | float):
                raise ValueError(f"a traced function cannot hold {op!r} of {number!r}")
            nodes.append(Node(op, DTYPES[dtype], tuple(map(int, operands)), number))
        partials = tuple((int(load), int(partial)) for load, partial in fields["partials"])
        integers = tuple(fields["integers"])
        return Graph(**fields | {"nodes": tuple(nodes), "partials": partials, "integers": integers})

    def needed_for(self, results: Iterable[int], given: Iterable[int] = ()) -> list[int]:
        """In order. What only the `given` nodes need is left out."""
        needed, known = set(results), set(given)
        for place in reversed(range(len(self.nodes))):
            if place in needed and place not in known:
                needed.update(self.nodes[place].operands)
        return sorted(needed)

    @functools.cached_property
    def dependencies(self) -> list[frozenset[int]]:
        """The inputs on which each node depends."""
        found: list[frozenset[int]] = []
        for node in self.nodes:
            own = frozenset([node.number] if node.op == "input" else [])
            found.append(own.union(*(found[operand] for operand in node.operands)))
        return found

    @functools.cached_property
    def exact(self) -> frozenset[int]:
        """The nodes that must round as PyTorch's do, since a bucket or a mask follows from them.

        What depends on the float32 input is rounded otherwise anyway.
        """
        inexact = {0} if self.inputs.startswith("f") else set()
        steps = "floor", "ceil", "round", "trunc", "sign", "fmod", "remainder"
        decisions = [
            place
            for place, node in enumerate(self.nodes)
            if not node.dtype.is_floating_point or node.op in steps
        ]
        return frozenset(
            self.needed_for(p for p in decisions if not self.dependencies[p] & inexact)
        )

    @functools.cached_property
    def direct_indices(self) -> list[tuple[int, int, Node]]:
        """Each tensor and dimension whose index is just an input or a constant, and that index."""
        return [
            (node.number, dim, self.nodes[index])
            for node in self.nodes
            if node.op == "load"
            for dim, index in enumerate(node.operands)
            if self.nodes[index].op in ("input", "constant")
        ]

    @property
    def differentiable_tensors(self) -> list[int]:
        return sorted({self.nodes[load].number for load, _ in self.partials})


class Traced(NamedTuple):
    """A graph, and the values of one call."""

    text: str
    tensors: list[Tensor]
    integers: list[int]
    reals: list[float]

    @property
    def graph(self) -> Graph:
        return Graph.of(self.text)

    def check(self, what: str, extents: Sequence[tuple[str, int]], device: torch.device) -> None:
        """`extents` has the name and the number of values of each index input."""
        graph = self.graph
        for x in self.tensors:
            if x.device != device:
                raise ValueError(f"{what} captures a tensor on {x.device}, but runs on {device}")
            if x.numel() == 0 and all(count for _, count in extents):
                raise IndexError(f"{what} indexes an empty tensor of shape {tuple(x.shape)}")
        for tensor, dim, index in graph.direct_indices:
            shape, name, needed = self.tensors[tensor].shape, index.number, index.number + 1
            if index.op == "input":
                name, needed = extents[index.number - graph.inputs.count("f")]
            if max(needed, -index.number) > shape[dim]:
                raise IndexError(
                    f"{what} indexes dimension {dim} of a tensor of shape {tuple(shape)} with "
                    f"{name}, which needs a size of {max(needed, -index.number)}"
                )
