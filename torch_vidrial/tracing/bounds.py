"""Prints the members that bound a mask_mod over a block, for mask_mod_blocks.cuh.

What depends on the query alone, or on the key alone, is evaluated, and its range is then exact.
Interval arithmetic is left only what mixes the two.
"""

import torch

from torch_vidrial.jit.program import CPP_TYPES
from torch_vidrial.tracing.primitives import COMPARISONS
from torch_vidrial.tracing.printer import Printer

QUERY, KEY = 2, 3  # among the inputs
# Those of csrc/vidrial/pointwise/interval.cuh.
_BOUNDED = {"add", "sub", "mul", "neg", "abs", "floor_divide", "minimum", "maximum", "where"}
_OF_BOOLS = {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "where", *COMPARISONS}


def members(printer: Printer) -> str:
    graph = printer.graph
    sides = [p for p, own in enumerate(graph.dependencies) if not {QUERY, KEY} <= own]
    needed = graph.needed_for([graph.value], sides)
    of_keys = [p for p in needed if p in sides and KEY in graph.dependencies[p]]
    of_queries = [p for p in needed if p in sides and p not in of_keys]
    found = {p: f"of_queries[{i}]" for i, p in enumerate(of_queries)}
    found |= {p: f"of_keys[{i}]" for i, p in enumerate(of_keys)}
    lines = [f"    const Interval v{p} = {found.get(p) or _bounded(printer, p)};" for p in needed]
    return "\n".join(
        [
            "  using Interval = pointwise::Interval;",
            _values(printer, "query", of_queries),
            _values(printer, "key", of_keys),
            "  VIDRIAL_FN Interval bounds(const Interval* of_queries,",
            "                             const Interval* of_keys) const {",
            *lines,
            f"    return v{graph.value};\n  }}\n",
        ]
    )


def _values(printer: Printer, side: str, places: list[int]) -> str:
    """An array cannot be empty."""
    values = [_as(printer, p, f"exactly(static_cast<double>(v{p}))") for p in places]
    count = max(len(places), 1)
    head = f"cuda::std::array<Interval, {count}> of_{side}"
    function = printer.function(head, places, f"{{{', '.join(values)}}}")
    return f"  static constexpr int {side}_values = {count};\n{function}"


def _as(printer: Printer, place: int, call: str) -> str:
    dtype = printer.graph.nodes[place].dtype
    if dtype in (torch.bfloat16, torch.float16):
        return "Interval{}"
    return f"pointwise::interval::of<{CPP_TYPES[dtype]}>(pointwise::interval::{call})"


def _bounded(printer: Printer, place: int) -> str:
    nodes = printer.graph.nodes
    op, dtype, operands, _ = nodes[place]
    listed = ", ".join(f"v{p}" for p in operands)
    if op == "convert_element_type" and dtype != torch.bool:
        truncates = nodes[operands[0]].dtype.is_floating_point and not dtype.is_floating_point
        return _as(printer, place, "unknown()" if truncates else f"hull({listed}, {listed})")
    bounded = op in (_OF_BOOLS if dtype == torch.bool else _BOUNDED)
    return _as(printer, place, f"{op}({listed})" if bounded else "unknown()")
