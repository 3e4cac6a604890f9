"""Runs an op on DTensors: places them by the plan, calls it on the local parts, wraps the results.

Each step has a derivative, so the backward needs no rules. DTensor's own `register_sharding` takes
no op that returns a list, and cannot tell a rank where its part starts.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed._functional_collectives as collectives
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from torch_vidrial.integrations.dtensor import planning
from torch_vidrial.integrations.dtensor.rules import RULES
from torch_vidrial.ops.attention import dropout


def replicated(x: Tensor, mesh: DeviceMesh) -> DTensor:
    return x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)


def _common_mesh(tensors: Mapping[str, Tensor]) -> DeviceMesh:
    first, mesh = next((n, x.device_mesh) for n, x in tensors.items() if isinstance(x, DTensor))
    for name, x in tensors.items():
        if isinstance(x, DTensor):
            if x.device_mesh != mesh:
                raise ValueError(f"{name} is on {x.device_mesh}, but {first} is on {mesh}")
        elif x.is_floating_point():
            raise TypeError(
                f"{first} is a DTensor, so {name} must be one too: "
                "say how it is placed with DTensor.from_local"
            )
    if mesh.get_coordinate() is None:
        raise ValueError(f"{first} is on {mesh}, which this rank is not part of")
    return mesh


def _from_first_rank(x: Tensor, mesh: DeviceMesh) -> Tensor:
    for axis in range(mesh.ndim):
        x = collectives.wait_tensor(collectives.broadcast(x, 0, (mesh, axis)))
    return x


def _local_input(plan: planning.Plan, name: str, coordinate: list[int]) -> Tensor:
    x, rule, placements = plan.tensors[name], plan.rule, plan.of_input(name)
    if x.placements != placements:
        # Without gradients, PyTorch 2.11 cannot redistribute a tensor that requires them.
        x = x if torch.is_grad_enabled() else cast(DTensor, x.detach())
        x = x.redistribute(placements=placements)
    local = x.to_local(grad_placements=plan.of_gradient(name))
    for letter, placement in zip(plan.letters, placements, strict=True):
        dim = plan.dim(name, letter)
        if letter and dim is not None and placement.is_replicate() and local.shape[dim] > 1:
            group = plan.part(letter, coordinate)[0] * x.shape[dim] // plan.size(letter)
            local = local.narrow(dim, group % local.shape[dim], 1)
    if (counted := rule.live_sizes.get(name)) and counted in plan.letters:
        local = local.clamp(min=0) - plan.part(counted, coordinate)[0]
    if name == rule.seeds:
        local = dropout.from_head(local, plan.part("h", coordinate)[0])
    return local


def _global_result(
    plan: planning.Plan, local: Tensor, letters: str, mesh: DeviceMesh, coordinate: list[int]
) -> DTensor:
    shape = list(local.shape)
    for dim, letter in enumerate(letters):
        if letter in plan.letters:
            shape[dim] = shape[dim] * plan.size(letter) // plan.part(letter, coordinate)[1]
    # Its dimensions lie in the local order, so that a view of the whole is a view of each part.
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda d: (local.stride(d), local.shape[d] != 1, -d)):
        strides[dim], step = step, step * max(shape[dim], 1)
    placements = plan.of_result(letters)
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=(*strides,))


def _cache_graphs_by_rank() -> None:
    """A compiled graph holds its rank's offsets, but PyTorch 2.13 would load it on any rank."""
    tag = f" rank {torch.distributed.get_rank()}"
    if not torch.compiler.config.cache_key_tag.endswith(tag):
        torch.compiler.config.cache_key_tag += tag


def run(op: torch._ops.OpOverload, inputs: Sequence[Any]) -> Any:
    if torch._guards.TracingContext.try_get():
        _cache_graphs_by_rank()
    parameters = op._schema.arguments
    named = {
        p.name: inputs[i] if i < len(inputs) else p.default_value for i, p in enumerate(parameters)
    }
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    mesh, rule = _common_mesh(tensors), RULES[op](**named)
    if rule.seeds in tensors and not isinstance(tensors[rule.seeds], DTensor):
        # The ranks' generators may differ, but replicas must drop the same weights.
        tensors[rule.seeds] = _from_first_rank(tensors[rule.seeds], mesh)
    mutated = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    plan = planning.cheapest(rule, {n: replicated(x, mesh) for n, x in tensors.items()}, mutated)

    coordinate = list(mesh.get_coordinate() or ())
    found = op(*(named | {n: _local_input(plan, n, coordinate) for n in tensors}).values())
    if isinstance(found, Tensor):
        return _global_result(plan, found, rule.results[0], mesh, coordinate)
    pairs = zip(found, rule.results, strict=False)
    return type(found)(_global_result(plan, x, own, mesh, coordinate) for x, own in pairs)
