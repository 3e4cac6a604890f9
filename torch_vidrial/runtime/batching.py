"""torch.vmap over an op: the mapped dimension joins the batch, or else the op runs in a loop."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_vidrial.jit.call import map_leaves

if TYPE_CHECKING:
    from torch_vidrial.runtime.op import Op


def rule(op: "Op[Any]", info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
    count, given = info.batch_size, dict(zip(op.names, op.params(*inputs), strict=True))
    mapped = {
        name: x.movedim(dim, 0)
        for name, x, dim in zip(op.names, inputs, in_dims, strict=False)
        if isinstance(dim, int)
    }
    lists = {
        name: list(zip(x, dims, strict=True))
        for name, x, dims in zip(op.names, inputs, in_dims, strict=False)
        if isinstance(dims, list) and any(dim is not None for dim in dims)
    }

    def one(index: int) -> Any:
        own: dict[str, Any] = {name: x[index] for name, x in mapped.items()}
        for name, pairs in lists.items():
            own[name] = [x if dim is None else x.select(dim, index) for x, dim in pairs]
        return op.params(*(given | own).values())

    op.check(first := one(0))
    dims, result_dims = op.dims_of(first)
    needed = *result_dims, *map(dims.__getitem__, mapped)
    if lists or not all(own.startswith("b") for own in needed):
        results = [op.dispatch(one(index)) for index in range(count)]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return type(results[0])(map(torch.stack, zip(*results, strict=True))), 0

    batched = {
        name: mapped.get(name, x[None])
        for name, x in given.items()
        if isinstance(x, Tensor) and dims[name].startswith("b")
    }
    sizes = {name: x.shape[1] for name, x in batched.items() if x.dim() > len(dims[name])}
    batch = next((n for name, n in sizes.items() if "b" not in op.roles[name].shared), 1)
    for name, x in batched.items():
        if name in mapped or "b" not in op.roles[name].shared or sizes.get(name, 1) != 1:
            x = x if name in sizes else x.unsqueeze(1)
            given[name] = x.expand(count, batch, *x.shape[2:]).flatten(0, 1)

    def unfolded(x: Tensor) -> Tensor:
        return x.unflatten(0, (count, x.shape[0] // count)) if sizes else x

    return map_leaves(unfolded, op.dispatch(op.params(*given.values()))), 0
