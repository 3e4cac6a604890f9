"""torch.vmap over the attention ops: the mapped dimension joins the batch."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.attention import gradients
from torch_vidrial.ops.attention.forward import forward

Dims = tuple[int | None, ...]


def _one_by_one(
    op: torch._ops.OpOverload, count: int, dims: Dims, inputs: tuple[Any, ...]
) -> list[Tensor]:
    results = [
        op(*(x if dim is None else x.select(dim, i) for x, dim in zip(inputs, dims, strict=True)))
        for i in range(count)
    ]
    return [torch.stack(each) for each in zip(*results, strict=True)]


def _register(op: torch._ops.OpOverload) -> None:
    names = [argument.name for argument in op._schema.arguments]

    def rule(info: Any, dims: Dims, *inputs: Any) -> tuple[list[Tensor], list[int]]:
        given, mapped = dict(zip(names, inputs, strict=False)), dict(zip(names, dims, strict=False))
        count = info.batch_size
        # Sinks have no batch, and a shared bias's gradient would be summed over the mapped one.
        # Pages and packed sequences have none either.
        unbatched = any(given.get(name) is not None for name in ("page_table", "q_offsets"))
        if unbatched or mapped.get("sinks") is not None or set(given.get("wanted", "")) & set("bs"):
            result = _one_by_one(op, count, dims, inputs)
            return result, [0] * len(result)

        batch = given["q"].shape[1 if mapped["q"] == 0 else 0]
        for name, x in given.items():
            dim = mapped[name]
            shared_by_all = name == "mask" and x is not None and dim is None and x.shape[0] == 1
            if isinstance(x, Tensor) and name != "sinks" and not shared_by_all:
                x = x.unsqueeze(0) if dim is None else x.movedim(dim, 0)
                sizes = (count, batch if name == "mask" else -1, *x.shape[2:])
                given[name] = x.expand(sizes).flatten(0, 1)
        result = [x.unflatten(0, (count, batch)) for x in op(*given.values())]
        return result, [0] * len(result)

    torch.library.register_vmap(op, rule)


_register(forward.op)
_register(gradients.op)
