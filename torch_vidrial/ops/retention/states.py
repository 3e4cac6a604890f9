"""The format of the state that users hold and store. No later release may change its meaning.

Row b (b + 1) / 2 + a, for a <= b, is the decayed sum of k[a] k[b] (v, 1) over all keys so far.
"""

import torch
from torch import Tensor


def shape(batch: int, key_heads: int, head_size: int, value_size: int) -> tuple[int, ...]:
    return batch, key_heads, head_size * (head_size + 1) // 2, value_size + 1


def dtype_for(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def with_ones(v: Tensor) -> Tensor:
    return torch.nn.functional.pad(v, (0, 1), value=1)


def features(x: Tensor, *, of_query: bool) -> Tensor:
    """The dot product of a query's features with a key's is the square of their own."""
    high, low = torch.tril_indices(x.shape[-1], x.shape[-1], device=x.device)
    products = x[..., high] * x[..., low]
    return products * (1 + (high != low)) if of_query else products


def read(q: Tensor, state: Tensor) -> Tensor:
    return features(q, of_query=True) @ state


def decayed(x: Tensor, decay: Tensor) -> Tensor:
    """A decay of 0 forgets NaN and inf too."""
    return x.where(decay != 0, 0) * decay


def updated(state: Tensor, k: Tensor, values: Tensor, decays: Tensor) -> Tensor:
    """`values` are `with_ones`. `decays` holds that of the state, and then that of each key."""
    of_state, of_keys = decays[..., :1, None], decays[..., 1:, None]
    added = features(k.where(of_keys != 0, 0), of_query=False).mT @ decayed(values, of_keys)
    return decayed(state, of_state) + added
