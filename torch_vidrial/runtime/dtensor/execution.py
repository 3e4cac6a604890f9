"""Runs an op on DTensors: places them by the plan, calls it on the local parts, wraps the results.

Each step has a derivative, so the backward needs no rules. DTensor's own `register_sharding` takes
no op that returns a list, and cannot tell a rank where its part starts.
"""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from torch_vidrial import _torch_compat
from torch_vidrial.jit.call import map_leaves
from torch_vidrial.runtime.dtensor import planning
from torch_vidrial.runtime.op import Op

collectives = _torch_compat.functional_collectives()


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
    x, role, placements = plan.tensors[name], plan.roles[name], plan.of_input(name)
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
    if role.from_start and role.from_start[0] in plan.letters:
        letter, shifted = role.from_start
        local = shifted(local, plan.part(letter, coordinate)[0])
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


def run(op: Op[Any], p: Any) -> Any:
    if _torch_compat.compiler_is_tracing():
        _cache_graphs_by_rank()
    named = dict(zip(op.names, p, strict=True))
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    mesh = _common_mesh(tensors)
    op.check(p)
    dims, result_dims = op.dims_of(p)
    for name, x in tensors.items():
        if op.roles[name].random and not isinstance(x, DTensor):
            tensors[name] = _from_first_rank(x, mesh)
    dtensors = {name: replicated(x, mesh) for name, x in tensors.items()}
    dims = {name: _last(x.dim(), dims[name]) for name, x in tensors.items()}
    plan = planning.cheapest(planning.Plan(dtensors, dims, op.roles), op.mutates)

    coordinate = list(mesh.get_coordinate() or ())
    found = op.op(*(named | {n: _local_input(plan, n, coordinate) for n in tensors}).values())
    letters = iter(result_dims)
    return map_leaves(
        lambda x: _global_result(plan, x, _last(x.dim(), next(letters)), mesh, coordinate), found
    )


def _last(rank: int, letters: str) -> str:
    return letters.rjust(rank, "-")[-rank:] if rank else ""
