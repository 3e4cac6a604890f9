"""`tv.distributed.ContextParallel`."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from torch_vidrial.distributed import problems
from torch_vidrial.distributed.problems import Problem
from torch_vidrial.distributed.ranks import PIECES, Ranks
from torch_vidrial.distributed.sweep import Chooser, Sweep


def _described(value: Any) -> str:
    if not isinstance(value, Tensor):
        return str(value)
    trained = " with gradients" if value.requires_grad and torch.is_grad_enabled() else ""
    return f"{tuple(value.shape)} {value.dtype}{trained}"


class ContextParallel:
    """Attention and retention over a sequence that is split among the ranks of a 1-D mesh.

    Each rank passes its own tokens, as `shard` cuts them, and all make the same calls. With
    `check`, each call first compares the ranks' arguments, which makes the host wait for the GPU.
    """

    def __init__(self, mesh: DeviceMesh, *, layout: str = "zigzag", check: bool = True) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
        if mesh.ndim != 1:
            raise ValueError(f'mesh must have one dimension, not {mesh.ndim}: pass mesh["name"]')
        if mesh.get_coordinate() is None:
            raise ValueError(f"this rank is not part of {mesh}")
        if layout not in PIECES:
            raise ValueError(f"layout must be one of {list(PIECES)}, not {layout!r}")
        self._ranks, self._check = Ranks(mesh, layout), check
        self._chooser = Chooser(self._ranks)

    def shard(self, x: Tensor, dim: int) -> Tensor:
        """This rank's tokens of a whole sequence, which lies along `dim`. Nothing is sent."""
        ranks = self._ranks
        count = ranks.count * ranks.pieces
        if x.size(dim) % count:
            raise ValueError(
                f"the {ranks.layout} layout on {ranks.count} ranks needs a length that is a "
                f"multiple of {count}, not {x.size(dim)}: pad the sequence"
            )
        pieces = x.tensor_split(count, dim)
        return torch.cat([pieces[i] for i in ranks.pieces_of(ranks.own)], dim)

    @torch.compiler.disable
    def unshard(self, x: Tensor, dim: int) -> Tensor:
        """The whole sequence, on every rank."""
        self._check_call({"x": x, "dim": dim}, {"x": x.size(dim)})
        gathered = self._ranks.gather(x.movedim(dim, 0)).flatten(0, 1)
        return self._ranks.in_sequence_order(gathered).movedim(0, dim)

    @torch.compiler.disable
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, *, strategy: str | None = None, **options: Any
    ) -> Any:
        """`tv.attention` for this rank's queries, by the strategy "ring" or "all_to_all".

        The options are `causal`, `window`, `mask`, `scale`, `softcap`, `sinks`, `dropout_p` and
        `return_lse`. The mask is bool, and that of the whole sequence.
        """
        return self._run(problems.attention(self._ranks, q, k, v, **options), strategy)

    @torch.compiler.disable
    def power_retention(
        self, q: Tensor, k: Tensor, v: Tensor, log_g: Tensor | None = None, *,
        strategy: str | None = None, **options: Any,
    ) -> Any:  # fmt: skip
        """`tv.power_retention` for this rank's tokens, by the strategy "state" or "all_to_all".

        The initial and the final state are those of the whole sequence, on every rank.
        """
        return self._run(problems.retention(self._ranks, q, k, v, log_g, **options), strategy)

    def tune_attention(self, *inputs: Tensor, rounds: int = 5, **options: Any) -> Sweep:
        """Times the strategies for this call of `attention`, and stores the fastest."""
        return self._tune(problems.attention(self._ranks, *inputs, **options), rounds)

    def tune_power_retention(self, *inputs: Any, rounds: int = 5, **options: Any) -> Sweep:
        """Times the strategies for this call of `power_retention`, and stores the fastest."""
        return self._tune(problems.retention(self._ranks, *inputs, **options), rounds)

    def _run(self, problem: Problem, strategy: str | None) -> Any:
        if strategy is not None:
            problem.check_strategy(strategy)
        self._check_problem(problem, strategy=strategy)
        chosen = problem.strategies[strategy or self._chooser.choose(problem)]
        found = chosen.run(*problem.tensors.values())
        return found[0] if len(found) == 1 else tuple(found)

    def _tune(self, problem: Problem, rounds: int) -> Sweep:
        if not isinstance(rounds, int) or rounds < 1:
            raise ValueError(f"rounds must be a positive integer, not {rounds!r}")
        self._check_problem(problem, rounds=rounds)
        return self._chooser.sweep(problem, rounds)

    def _check_problem(self, problem: Problem, **more: Any) -> None:
        problem.valid()
        arguments = {"the function": problem.name} | problem.tensors | problem.options | more
        self._check_call(arguments, problem.lengths)

    def _check_call(self, arguments: dict[str, Any], lengths: dict[str, int]) -> None:
        ranks = self._ranks
        for name, x in arguments.items():
            if isinstance(x, DTensor):
                raise TypeError(f"{name} must be this rank's plain tensor, not a DTensor")
            if isinstance(x, Tensor) and x.device.type != ranks.mesh.device_type:
                raise ValueError(
                    f"{name} is on {x.device}, but the mesh is {ranks.mesh.device_type}"
                )
        if self._check:
            described = {name: _described(x) for name, x in arguments.items()}
            ranks.check_alike(described | {"layout": ranks.layout})
        # These come last, so that a length that is wrong on one rank stops them all.
        for name, length in lengths.items():
            ranks.check_length(name, length)
