"""A traced function in plain PyTorch, on inputs that broadcast: for references and fallbacks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.tracing.graph import Traced
from torch_vidrial.tracing.primitives import DIVISIONS, PRIMITIVES


class Values:
    """Of the nodes, found when asked for. A float64 first input widens float32 throughout.

    Where `live` is False no gradient flows, not even the NaN of an undefined derivative.
    """

    def __init__(
        self, traced: Traced, inputs: Sequence[Tensor], live: Tensor | None = None
    ) -> None:
        self._traced, self._graph, self._inputs, self._live = traced, traced.graph, inputs, live
        self._values: dict[int, Tensor] = {}

    @property
    def result(self) -> Tensor:
        return self[self._graph.value]

    def __getitem__(self, wanted: int | None) -> Tensor:
        if wanted is None:
            raise RuntimeError("this function was traced without its derivative")
        for place in self._graph.needed_for([wanted], self._values):
            if place not in self._values:
                self._values[place] = self._computed(place).to(self._dtype(place))
        return self._values[wanted]

    def add_gradients(self, d_result: Tensor, sums: dict[int, Tensor]) -> None:
        """To those of the captured tensors, by their places."""
        for load, partial in self._graph.partials:
            total = sums[self._graph.nodes[load].number]
            offsets, inside = self.offsets(load)
            terms = (d_result * self[partial]).where(inside & (d_result != 0), 0)
            offsets = offsets.view((1,) * (terms.dim() - offsets.dim()) + offsets.shape)
            terms = terms.sum_to_size(offsets.shape).to(total.dtype)
            total.view(-1).index_add_(0, offsets.flatten(), terms.flatten())

    def _dtype(self, place: int) -> torch.dtype:
        dtype, wide = self._graph.nodes[place].dtype, self._inputs[0].dtype == torch.float64
        widens = wide and dtype == torch.float32 and place not in self._graph.exact
        return torch.float64 if widens else dtype

    def _computed(self, place: int) -> Tensor:
        traced, (op, dtype, places, number) = self._traced, self._graph.nodes[place]
        if op == "input":
            return self._guarded(self._inputs[number])
        if op == "load":
            offsets, inside = self.offsets(place)
            tensor = traced.tensors[number]
            found = torch.take(tensor if tensor.numel() else tensor.new_zeros(1), offsets)
            return self._guarded(
                found.masked_fill(~inside, math.nan if dtype.is_floating_point else 0)
            )
        if op not in PRIMITIVES:
            numbers: Any = {"integer": traced.integers, "real": traced.reals}.get(op)
            value = number if numbers is None else numbers[number]
            return self._inputs[0].new_full((), value, dtype=self._dtype(place))
        operands = [self._values[p] for p in places]
        if any(x.dtype == torch.float64 for x in operands):
            operands = [x.double() if x.is_floating_point() else x for x in operands]
        if op in DIVISIONS and not dtype.is_floating_point:  # by zero, a kernel gives zero
            zero = operands[1] == 0
            return PRIMITIVES[op].function(operands[0], operands[1] + zero).masked_fill(zero, 0)
        return PRIMITIVES[op].function(*operands)

    def _guarded(self, x: Tensor) -> Tensor:
        return x.where(self._live, x.detach()) if self._live is not None and x.requires_grad else x

    def offsets(self, load: int) -> tuple[Tensor, Tensor]:
        """Into the flattened tensor, and whether the indices are within it."""
        node = self._graph.nodes[load]
        offsets = self._inputs[0].new_zeros((), dtype=torch.int64)
        inside = offsets == 0
        for place, size in zip(node.operands, self._traced.tensors[node.number].shape, strict=True):
            index = self[place].long()
            inside = inside & (index >= -size) & (index < size)
            offsets = offsets * size + index % torch.sym_max(size, 1)
        return offsets, inside
