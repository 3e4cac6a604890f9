"""A traced function as a C++ struct, over csrc/vidrial/pointwise.

Each node is one line. The compiler finds what neighbouring elements share, such as a row's loads.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torch_vidrial.jit.program import CPP_TYPES, CppType
from torch_vidrial.tracing import ranges
from torch_vidrial.tracing.graph import Graph, Traced
from torch_vidrial.tracing.primitives import DIVISIONS, PRIMITIVES

Layout = tuple[torch.dtype, int, bool]  # with the rank, and whether the last stride is 1
_INT32 = ranges.of_dtype(torch.int32)


def arguments(traced: Traced) -> tuple[Any, ...]:
    """The parameters of the struct's `assemble`."""
    tensors = (x if x.dim() else x[None] for x in traced.tensors)
    return *tensors, *traced.integers, *traced.reals


def struct(
    traced: Traced, more: Callable[["Printer"], str] | None = None, precise: bool = False
) -> CppType:
    """Its `operator()` takes the inputs. `more` prints further members.

    Unless it is to be `precise`, it uses approximations that are good enough for 16 bits.
    """
    layouts = tuple(
        (x.dtype, max(x.dim(), 1), x.dim() == 0 or bool(x.stride(-1) == 1 or x.shape[-1] == 1))
        for x in traced.tensors
    )
    return _struct(traced.graph, layouts, more, precise)


@functools.lru_cache(1024)
def _struct(graph: Graph, layouts: tuple[Layout, ...], more: Any, precise: bool) -> CppType:
    printer = Printer(graph, layouts, precise)
    body = "\n".join([printer.members(), printer.call(), more(printer) if more else ""])
    definition = f"using namespace vidrial;\nstruct Function {{\n{body}}};"
    return CppType("Function", "vidrial/pointwise.cuh", definition)


class Printer:
    def __init__(self, graph: Graph, layouts: Sequence[Layout], precise: bool = False) -> None:
        self._precise = precise
        self.graph, self._layouts, self._ranges = graph, layouts, ranges.of_nodes(graph)
        kinds = enumerate(graph.inputs)
        self.parameters = ", ".join(f"{'float' if x == 'f' else 'int'} x{i}" for i, x in kinds)

    def members(self) -> str:
        graph, members = self.graph, []
        for i, (dtype, rank, contiguous) in enumerate(self._layouts):
            kind = f"pointwise::Captured<{CPP_TYPES[dtype]}, {rank}, {str(contiguous).lower()}>"
            members.append(f"{kind} tensor{i}")
        for source in "integer", "real":
            found = {n.number: p for p, n in enumerate(graph.nodes) if n.op == source}
            members += [f"{self._type(found[i])} {source}{i}" for i in range(len(found))]
        names = ", ".join(member.rsplit(" ", 1)[1] for member in members)
        assemble = f"  static VIDRIAL_FN Function assemble({', '.join(members)})"
        return "".join(f"  {x};\n" for x in members) + f"{assemble} {{ return {{{names}}}; }}"

    def call(self) -> str:
        """It returns a bool, or a value with its derivatives."""
        graph = self.graph
        if graph.nodes[graph.value].dtype == torch.bool:
            return self.function("bool operator()", [graph.value], f"v{graph.value}")
        partials = [partial for _, partial in graph.partials]
        results = [
            graph.value,
            *([] if graph.derivative is None else [graph.derivative]),
            *partials,
        ]
        derivative = "not_a_number" if graph.derivative is None else f"v{graph.derivative}"
        listed = ", ".join(f"v{p}" for p in partials)
        returned = f"{{{{v{graph.value}, {derivative}}}, {{{listed}}}}}"
        head = f"pointwise::WithPartials<{len(partials)}> operator()"
        return "\n".join([self.function(head, results, returned), *self._gradient_offsets()])

    def function(self, head: str, results: Iterable[int], returned: str) -> str:
        lines = [
            f"    const {self._type(p)} v{p}({self._expression(p)});"
            for p in self.graph.needed_for(results)
        ]
        start = f"  VIDRIAL_FN {head}({self.parameters}) const {{"
        return "\n".join([start, *lines, f"    return {returned};", "  }"])

    def _gradient_offsets(self) -> list[str]:
        """Where each partial goes. The gradients of the tensors lie end to end, each contiguous."""
        graph, functions, masks = self.graph, [], []
        for i, (load, _) in enumerate(graph.partials):
            node = graph.nodes[load]
            earlier = [
                f"tensor{t}.count()" for t in graph.differentiable_tensors if t < node.number
            ]
            start = " + ".join(earlier) or "0"
            returned = f"tensor{node.number}.offset({start}, {self._indices(load)})"
            function = self.function("int gradient_offset", node.operands, returned)
            functions.append(f"  template <int I> requires(I == {i})\n{function}")
            masks.append(str(sum(1 << x for x in graph.dependencies[load])))
        listed = ", ".join([*masks, "0"])
        return [
            *functions,
            f"  static constexpr int partials = {len(masks)};",
            f"  static constexpr int inputs_of_load[] = {{{listed}}};  // as bits",
        ]

    def _range(self, place: int) -> ranges.Range:
        return self._ranges.get(place) or ranges.of_dtype(self.graph.nodes[place].dtype)

    def _type(self, place: int) -> str:
        dtype = self.graph.nodes[place].dtype
        narrow = dtype == torch.int64 and ranges.within(self._range(place), _INT32)
        return "int" if narrow else CPP_TYPES[dtype]

    def _indices(self, load: int) -> str:
        """As in PyTorch, a negative one counts from the end. The host has checked the inputs."""
        indices = []
        for p in self.graph.nodes[load].operands:
            kind = "Index" if self._range(p)[0] >= 0 else "SignedIndex"
            kind = "CheckedIndex" if self.graph.nodes[p].op == "input" else kind
            indices.append(f"pointwise::{kind}<{self._type(p)}>{{v{p}}}")
        return ", ".join(indices) or "pointwise::CheckedIndex<int>{0}"

    def _expression(self, place: int) -> str:
        nodes = self.graph.nodes
        op, dtype, places, number = nodes[place]
        if op == "load":
            return f"tensor{int(number)}({self._indices(place)})"
        if op == "constant":
            return _literal(number, dtype)
        if op not in PRIMITIVES:
            return f"{'x' if op == 'input' else op}{int(number)}"
        if op == "convert_element_type":  # 16-bit floats convert only from and to float32
            halves = {dtype, nodes[places[0]].dtype} & {torch.bfloat16, torch.float16}
            return f"{'(float)' * bool(halves)}v{places[0]}"
        approximate = dtype == torch.float32 and place not in self.graph.exact
        if approximate and (fused := self._fused(place)):
            return fused
        common = self._working_type(place)
        operands = [f"v{p}" if self._type(p) == common else f"({common})v{p}" for p in places]
        operands[0] = f"v{places[0]}" if op == "where" else operands[0]
        primitive, approximate = PRIMITIVES[op], approximate and not self._precise
        return ((approximate and primitive.approximate) or primitive.cpp).format(*operands)

    def _fused(self, place: int) -> str | None:
        """Left to the compiler, the forward and the backward might round a score differently."""
        nodes = self.graph.nodes
        op, _, places, _ = nodes[place]
        for side in (1, 0) if op in ("add", "sub") else ():
            if nodes[places[side]].op == "mul" and places[side] not in self.graph.exact:
                signs = ["", "-" * (op == "sub")]
                (a, b), c = nodes[places[side]].operands, places[1 - side]
                return f"fmaf({signs[side]}v{a}, v{b}, {signs[1 - side]}v{c})"
        return None

    def _working_type(self, place: int) -> str:
        node = self.graph.nodes[place]
        dtype = self.graph.nodes[node.operands[-1]].dtype
        if dtype.is_floating_point:
            return "double" if dtype == torch.float64 else "float"
        if node.op in ("add", "sub", "mul", "neg") and place not in self._ranges:
            return "uint64_t"  # it may wrap, which a signed type must not
        if dtype != torch.int64 or node.op.startswith("shift"):
            return CPP_TYPES[dtype]
        narrow = all(ranges.within(self._range(p), _INT32) for p in (place, *node.operands))
        if node.op in DIVISIONS and all(self._range(p)[0] >= 0 for p in node.operands):
            return "uint32_t" if narrow else "uint64_t"  # which needs no rounding fixed
        return "int" if narrow else "int64_t"


def _literal(number: Any, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return f"{int(number) % 2**64}ull" if abs(number) >= 2**31 else str(int(number))
    if math.isfinite(number):
        return float(number).hex() + "f" * (dtype != torch.float64)
    return "not_a_number" if math.isnan(number) else "-" * (number < 0) + "infinity"
