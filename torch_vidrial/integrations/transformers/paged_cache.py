"""One view of transformers' `PagedAttentionCache`, which its releases lay out in two ways.

Layers that share a block table form a group. A sliding group keeps a request's keys in a ring, with
position p in slot `p % window`. The ring holds just the keys that a new token sees, and attention
does not depend on their order, so decode can read it as pages. transformers gives it no table.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers.generation.continuous_batching import cache as cache_module

_SLIDING = "sliding_attention"


class Group(NamedTuple):
    layer_type: str
    window: int | None
    page_size: int
    trash_slot: int  # which padding writes to


@functools.cache
def _with_tables(sliding: Any) -> type:
    full: Any = cache_module.FullAttentionCacheAllocator

    class Ring(sliding):
        supports_block_table = True

        def fill_block_table(self, request: str, past: int, new: int, table: Any) -> None:
            full.fill_block_table(self, request, min(past, self.sliding_window - new), new, table)

        def get_cache_for_block_table(self, layer: int) -> Any:
            return full.get_cache_for_block_table(self, layer)

    return Ring


def _allocators(cache: Any) -> list[Any]:
    if hasattr(cache, "group_cache_managers"):
        return list(cache.group_cache_managers)
    return list(cache.cache_allocators.values())


def _make_rings(cache: Any) -> None:
    for allocator in _allocators(cache):
        if hasattr(allocator, "sliding_window"):
            allocator.__class__ = _with_tables(allocator.__class__)


class _UpdatedByAttention:
    """As in transformers 5.17, where the attention function writes and reads the cache."""

    @staticmethod
    def initialize(init: Callable[[], None], cache: Any, options: Any) -> None:
        # It would turn the tables off for sliding layers, and warn unless they are off already.
        width = options.max_blocks_per_request
        layers_and_types: Any = cache_module.group_layers_by_attn_type(cache.config)
        if _SLIDING in layers_and_types[1]:
            options.max_blocks_per_request = 0
        init()
        cache.max_blocks_per_request = options.max_blocks_per_request = width
        _make_rings(cache)

    @staticmethod
    def groups(cache: Any) -> list[Group]:
        windows = [getattr(x, "sliding_window", None) for x in _allocators(cache)]
        rest = cache.block_size, cache.write_trash_index
        return [Group(_SLIDING if n else "full_attention", n, *rest) for n in windows]

    @staticmethod
    def group_of(cache: Any, layer: int) -> int:
        group: int = cache.layer_index_to_group_indices[layer][0]
        return group

    @staticmethod
    def update(
        cache: Any, layer: int, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> list[Tensor]:
        return list(cache.update(key, value, layer, options["read_index"], options["write_index"]))

    @staticmethod
    def pages(cache: Any, layer: int) -> list[Tensor]:
        index = cache.layer_index_to_group_indices[layer][1]
        pools = cache.key_cache[index], cache.value_cache[index]
        return [x.unflatten(0, (-1, cache.block_size)) for x in pools]


class _UpdatedByModel:
    """As in transformers 5.27, where the model has done that when it calls the function."""

    @staticmethod
    def initialize(init: Callable[[], None], cache: Any, options: Any) -> None:
        init()
        _make_rings(cache)
        cache.max_block_table_length = cache._infer_max_block_table_length()

    @staticmethod
    def groups(cache: Any) -> list[Group]:
        return [
            Group(
                x.layer_type,
                getattr(x, "sliding_window", None),
                x.tokens_per_page,
                x.write_trash_index,
            )
            for x in _allocators(cache)
        ]

    @staticmethod
    def group_of(cache: Any, layer: int) -> int:
        group: int = cache.layer_to_allocator[layer].index
        return group

    @staticmethod
    def update(
        cache: Any, layer: int, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> list[Tensor]:
        return [x.squeeze(0).transpose(0, 1) for x in (key, value)]

    @staticmethod
    def pages(cache: Any, layer: int) -> list[Tensor]:
        return list(cache.layer_to_allocator[layer].get_cache_for_block_table(layer))


# `update` gives (tokens, Hkv, D) keys and values, and `pages` those of (pages, page size, Hkv, D).
layout = _UpdatedByModel if hasattr(cache_module, "CachePool") else _UpdatedByAttention
