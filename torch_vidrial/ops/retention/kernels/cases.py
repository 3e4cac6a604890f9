"""Inputs for the command line and the tests. Each kernel takes its own from one Problem."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.ops.retention import states
from torch_vidrial.ops.retention.kernels import chunks, configs
from torch_vidrial.ops.retention.kernels.chunks import TILE, Side

_START = 11  # of a document, within a chunk of queries


@dataclass(frozen=True)
class Problem:
    device: str
    batch: int
    heads: int
    key_heads: int
    sizes: configs.Sizes
    deg: int
    side: Side
    backward: bool

    @property
    def own_heads(self) -> int:
        return self.key_heads if self.side.keys else self.heads

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype)

    def tokens(self, heads: int, *, values: bool = False) -> Tensor:
        size = self.sizes.value_size if values else self.sizes.head_size
        x = self.random(self.batch, self.side.length, heads, size, dtype=self.sizes.dtype)
        return x.transpose(1, 2)

    def spanned(self, *size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return self.random(self.batch, self.own_heads, len(self.side.span), *size, dtype=dtype)

    def operands(self) -> Tensor:
        return F.pad(self.spanned(self.sizes.value_size + 1), (0, 7))

    def states(self, count: int) -> Tensor:
        pairs, columns = configs.pairs(self.sizes.head_size), self.sizes.value_size + 1
        return self.random(
            self.batch * self.key_heads, count, pairs, columns, configs.PAIR_FEATURES
        )

    def user_state(self) -> Tensor:
        shape = states.shape(
            self.batch, self.key_heads, self.sizes.head_size, self.sizes.value_size
        )
        return self.random(*shape, dtype=torch.float32)

    def gates(self) -> tuple[Tensor, Tensor]:
        shape = self.batch, self.key_heads, chunks.tiles(self.side.length), TILE
        within = (torch.rand(shape, device=self.device) / -500).cumsum(-1)
        return within.flatten(2), F.pad(within[..., -1].double(), (1, 0)).cumsum(-1)

    def log_g(self) -> Tensor:
        """With a closed gate in every other chunk of keys. Its sums are not those of `gates`."""
        log_g = -torch.rand(self.batch, self.key_heads, self.side.length, device=self.device)
        log_g[..., self.side.size + _START :: 2 * self.side.size] = -math.inf
        return log_g

    def centers(self) -> Tensor:
        shape = self.batch, self.key_heads, self.side.chunks + 1, self.sizes.value_size
        return self.random(*shape, dtype=torch.float32) / 8

    def starts(self) -> Tensor:
        """Those of `log_g`."""
        chunk = torch.arange(self.side.chunks, device=self.device, dtype=torch.int32)
        starts = chunk * self.side.size + _START
        starts = starts.where((chunk % 2 == 1) & (starts < self.side.length), -1)
        return starts.repeat(self.batch, self.key_heads, 1)

    def statistics(self) -> Tensor:
        """As if each root were divided by 128."""
        rows = chunks.tiles(self.side.length) * TILE
        x = self.random(self.batch, self.heads, 2, rows, dtype=torch.float32)
        x[:, :, 0] = -7
        return x


def example_of(inputs: Callable[[Problem], tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    def example(
        device: str,
        batch: int = 1,
        length: int = 16384,
        heads: int = 16,
        key_heads: int | None = None,
        head_size: int = 64,
        value_size: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        deg: int = 2,
        chunk_size: int | None = None,
        keys: bool = False,
        backward: bool = False,
    ) -> tuple[Any, ...]:
        sizes = configs.Sizes(dtype, head_size, value_size or head_size)
        if sizes.head_size not in configs.SIZES or sizes.value_size not in configs.SIZES:
            raise ValueError(f"head_size and value_size must be among {configs.SIZES}")
        side = chunks.queries_of(length, head_size, deg, chunk_size, deg == 2)._replace(keys=keys)
        return inputs(Problem(device, batch, heads, key_heads or heads, sizes, deg, side, backward))

    return example
