"""A traced epilogue's part in the plans of the plain and the skinny GEMM."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_vidrial.jit.program import CPP_TYPES, VOID, CppType
from torch_vidrial.ops.matmul.derivatives import COL, ROW, direct_inputs
from torch_vidrial.ops.matmul.kernels import planning
from torch_vidrial.ops.matmul.params import FusedParams, Params
from torch_vidrial.tracing import Graph, Traced, printer
from torch_vidrial.tracing.graph import Node
from torch_vidrial.tuning.space import unrecorded


@dataclass(frozen=True, kw_only=True)
class Spec:
    fused: bool = False
    keeps_sums: bool = False
    fused_with_live_sizes: bool = False
    transposed_output: bool = False  # whether the kernel's rows are the function's columns
    function: CppType = unrecorded(VOID)


def epilogue(
    p: Params | FusedParams,
    outputs: Sequence[tuple[Any, ...]],
    *,
    narrow: bool = False,
    transposed: bool = False,
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """Its fields of a Spec and its arguments, from those of the plain epilogue for each output."""
    if isinstance(p, Params):
        return {}, outputs[0]
    spec = Spec(
        fused=True,
        keeps_sums=p.keeps_sums,
        fused_with_live_sizes=any(size is not None for size in (p.m, p.n, p.k)),
        transposed_output=transposed,
        function=_struct(p.traced, narrow, precise=outputs[0][0].dtype == torch.float32),
    )
    own = *printer.arguments(p.traced), p.matrix_rows or p.a.shape[-2]
    return vars(spec), (*outputs[0], *outputs[-1], *own, *planning.sizes_of_batch(p.k))


class _DirectLoad(NamedTuple):
    """As in matmul/fused.cuh."""

    tensor: int
    row_dim: int
    col_dim: int

    def width(self, x: Tensor) -> int:
        """Of the widest vectors along the columns that are all aligned."""
        if self.col_dim < 0 or x.stride(self.col_dim) != 1:
            return 1
        row_stride = 0 if self.row_dim < 0 else x.stride(self.row_dim)
        counts = x.shape[self.col_dim], row_stride, x.data_ptr() // x.element_size()
        widths = (8, 2, 1) if row_stride and x.element_size() == 2 else (2, 1)
        return next(width for width in widths if all(count % width == 0 for count in counts))


@functools.lru_cache(1024)
def _with_loads_as_inputs(graph: Graph) -> tuple[str, list[_DirectLoad]]:
    nodes, loads = list(graph.nodes), list[_DirectLoad]()
    for place in graph.needed_for([graph.value]):
        op, dtype, _, tensor = nodes[place]
        inputs = direct_inputs(graph, place) if (op, dtype) == ("load", torch.float32) else None
        if inputs is not None:
            nodes[place] = Node("input", dtype, (), len(graph.inputs) + len(loads))
            dims = (inputs.index(x) if x in inputs else -1 for x in (ROW, COL))
            loads.append(_DirectLoad(tensor, *dims))
    fields: Any = {"inputs": graph.inputs + "f" * len(loads), "nodes": tuple(nodes)}
    return dataclasses.replace(graph, **fields, derivative=None, partials=()).text(), loads


@functools.cache
def _member(loads: str) -> Callable[[printer.Printer], str]:
    return lambda _: f"  VIDRIAL_FN void with_direct_loads(auto&& f) const {{ f({loads}); }}\n"


def _struct(traced: Traced, narrow: bool, precise: bool) -> CppType:
    def printed(load: _DirectLoad) -> str:
        x = traced.tensors[load.tensor]
        kind = CPP_TYPES[x.dtype], load.row_dim, load.col_dim, 1 if narrow else load.width(x)
        return f"matmul::DirectLoad<{', '.join(map(str, kind))}>{{tensor{load.tensor}.raw}}"

    text, loads = _with_loads_as_inputs(traced.graph)
    member = _member(", ".join(map(printed, loads)))
    return printer.struct(traced._replace(text=text), member, precise)
