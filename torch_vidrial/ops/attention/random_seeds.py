"""Draws dropout's seeds so that a recomputation gets those of its forward."""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback
from torch.utils import checkpoint

from torch_vidrial import _torch_compat

_NAME = "vidrial::dropout_seeds"
_LEAST_BUDGET = 1e-12


def draw(count: int, device: torch.device) -> Tensor:
    if not torch.compiler.is_compiling():
        return _draw(count, device)
    # Dynamo records the op, whose body then runs where the graph to be partitioned is traced.
    # Given a tensor, it runs above a checkpoint's mode, which would overwrite what it marks.
    seeds: Tensor = _op(count, torch.empty(0, device=device))
    return seeds


def _draw(count: int, device: torch.device) -> Tensor:
    seeds = torch.randint(1 << 62, (count,), device=device)
    if (graph := _torch_compat.traced_graph()) is None:
        return _save_in_selective_checkpoints(seeds)
    _save_in_graph(graph)
    return seeds


def _save_in_graph(graph: torch.fx.Graph) -> None:
    """Under a memory budget, the partitioner would run the random op again in the backward."""
    drawn = next(
        node
        for node in reversed(graph.nodes)
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    )
    drawn.meta["recompute"] = checkpoint.CheckpointPolicy.MUST_SAVE
    region_key = getattr(traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)  # from PyTorch 2.13 on
    if drawn.meta.get("custom", {}).get(region_key) == 0:
        raise ValueError(
            "attention with dropout must save its seeds, which a region's memory budget of 0 "
            f"forbids. A budget of {_LEAST_BUDGET} saves nothing else."
        )
    if _torch_compat.activation_memory_budget() == 0:  # at which it ignores MUST_SAVE
        next(iter(graph.nodes)).meta["memory_budget"] = _LEAST_BUDGET


def _save_in_selective_checkpoints(seeds: Tensor) -> Tensor:
    """A policy that saves an earlier random op skips it later, and so shifts the generator."""
    mode: Any
    for mode in _torch_compat.dispatch_modes():
        if isinstance(mode, _torch_compat.SelectiveSavingMode):
            mode.storage.setdefault(_NAME, collections.deque()).append(seeds)
        elif isinstance(mode, _torch_compat.SelectiveRecomputingMode) and mode.storage.get(_NAME):
            seeds = mode.storage[_NAME].popleft()
    return seeds


_library = torch.library.Library("vidrial", "FRAGMENT")
_library.define(
    "dropout_seeds(SymInt count, Tensor on_device) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded),
)
for _key in "CompositeImplicitAutograd", "FuncTorchVmapMode":  # vmap must see the random op
    _library.impl(_NAME, lambda count, x: _draw(count, x.device), _key)
_op = torch.ops.vidrial.dropout_seeds.default
