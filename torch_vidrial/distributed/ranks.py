"""The ranks that share a sequence, which tokens each holds, and how tensors pass among them.

Tensors move only by all-to-all: gloo has no send for CUDA tensors, and its functional all-gather
crashes on them.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torch_vidrial import _torch_compat

collectives = _torch_compat.functional_collectives()

# Into how many pieces each rank's tokens fall.
PIECES = {"contiguous": 1, "zigzag": 2}


def arrived(x: Tensor) -> Tensor:
    waited: Tensor = collectives.wait_tensor(x)
    return waited


@dataclass(frozen=True)
class Ranks:
    mesh: DeviceMesh
    layout: str

    @property
    def count(self) -> int:
        return self.mesh.size()

    @property
    def own(self) -> int:
        return self.mesh.get_local_rank()

    @property
    def pieces(self) -> int:
        return PIECES[self.layout]

    def pieces_of(self, rank: int) -> tuple[int, ...]:
        """Their numbers along the sequence. An early and a late one make a causal band even."""
        return (rank, 2 * self.count - 1 - rank)[: self.pieces]

    def check_length(self, name: str, length: int) -> None:
        if length % self.pieces:
            raise ValueError(
                f"the {self.layout} layout needs an even length on each rank, "
                f"but {name} has {length}"
            )

    def _held(self) -> list[int]:
        return [piece for rank in range(self.count) for piece in self.pieces_of(rank)]

    def in_sequence_order(self, x: Tensor) -> Tensor:
        """Of a tensor whose first dimension holds the ranks' tokens, one rank after another."""
        held = self._held()
        return _reordered(x, [held.index(piece) for piece in range(len(held))])

    def in_rank_order(self, x: Tensor) -> Tensor:
        return _reordered(x, self._held())

    def exchange(self, parts: Tensor) -> Tensor:
        """Sends `parts[i]` to rank i, and returns what each rank sent here. Differentiable."""
        return arrived(collectives.all_to_all_single(parts.contiguous(), None, None, self.mesh))

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's tensor, stacked. Differentiable."""
        return self.exchange(x.expand(self.count, *x.shape))

    def pass_on(self, flat: Tensor) -> Tensor:
        """Starts to send to the next rank. The previous rank's tensor is there once `arrived`."""
        sent, received = [0] * self.count, [0] * self.count
        sent[(self.own + 1) % self.count] = received[self.own - 1] = flat.numel()
        return collectives.all_to_all_single(flat, received, sent, self.mesh)

    def largest(self, values: list[Any], dtype: torch.dtype) -> list[Any]:
        """For each value, the largest of any rank."""
        own = torch.tensor(values, dtype=dtype, device=self.mesh.device_type)
        return arrived(collectives.all_reduce(own, "max", self.mesh)).tolist()

    def gather_objects(self, own: Any) -> list[Any]:
        found = [None] * self.count
        with torch.inference_mode(False):  # gloo fills its buffers on another thread
            dist.all_gather_object(found, own, self.mesh.get_group())
        return found

    def check_alike(self, call: dict[str, str]) -> None:
        """Raises on every rank, where collectives of unequal sizes would hang or mix up data."""
        digest = int.from_bytes(hashlib.sha256(repr(call).encode()).digest()[:7], "little")
        if self.largest([digest, -digest], torch.int64) == [digest, -digest]:
            return
        first, *others = self.gather_objects(call)
        rank, other = next((i, x) for i, x in enumerate(others, 1) if x != first)
        name = next(name for name in first | other if first.get(name) != other.get(name))
        raise ValueError(
            f"all ranks must make the same call, but {name} is {first.get(name)} on rank 0 "
            f"and {other.get(name)} on rank {rank}"
        )


def _reordered(x: Tensor, order: list[int]) -> Tensor:
    if order == sorted(order):
        return x
    pieces = x.unflatten(0, (len(order), -1)).unbind()
    return torch.cat([pieces[i] for i in order])
