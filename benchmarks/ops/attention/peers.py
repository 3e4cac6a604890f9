"""The contenders of the attention benchmark. Each prepares a function of q, k and v."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_vidrial as tv

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
OURS, DETERMINISTIC = "vidrial", "vidrial, deterministic"


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    causal: bool
    mask: Tensor | None
    dropout_p: float

    def for_sdpa(self) -> dict[str, Any]:
        named = {"attn_mask": self.mask, "dropout_p": self.dropout_p, "is_causal": self.causal}
        return named | {"enable_gqa": self.q.shape[1] != self.k.shape[1]}

    def require_plain(self) -> None:
        if self.mask is not None or self.dropout_p:
            raise ValueError("its adapter takes no mask or dropout")


def ours(problem: Problem) -> Attention:
    return functools.partial(tv.scaled_dot_product_attention, **problem.for_sdpa())


def back_end(name: SDPBackend, problem: Problem) -> Attention:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(name):
            return F.scaled_dot_product_attention(q, k, v, **problem.for_sdpa())

    return run


def flex(problem: Problem) -> Attention:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    problem.require_plain()
    torch.compiler.reset()  # a kernel of its own for each shape, and no limit on their number
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    (_, heads, rows, _), (_, key_heads, keys, _), mask = problem.q.shape, problem.k.shape, None
    if problem.causal:
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, rows, keys)
    return functools.partial(compiled, block_mask=mask, enable_gqa=heads != key_heads)


def package(module: str, problem: Problem) -> Attention:
    # FlashAttention-4 alone makes `flash_attn` importable, but empty.
    function = getattr(importlib.import_module(module), "flash_attn_func", None)
    if function is None:
        raise ImportError(f"{module} has no flash_attn_func")
    problem.require_plain()
    if problem.causal and problem.q.shape[2] != problem.k.shape[2]:
        raise ValueError("its causal mask is aligned to the bottom right, and SDPA's is not")

    def run(*inputs: Tensor) -> Tensor:
        result = function(*(x.transpose(1, 2) for x in inputs), causal=problem.causal)
        # FlashAttention-4 always adds the log-sum-exp, or None.
        return (result[0] if isinstance(result, tuple) else result).transpose(1, 2)

    return run


@contextlib.contextmanager
def mode_of(contender: str) -> Iterator[None]:
    torch.use_deterministic_algorithms(contender == DETERMINISTIC)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


CONTENDERS: dict[str, Callable[[Problem], Attention]] = {
    OURS: ours,
    "cuDNN": functools.partial(back_end, SDPBackend.CUDNN_ATTENTION),
    "FlashAttention-2": functools.partial(back_end, SDPBackend.FLASH_ATTENTION),
    "FlexAttention": flex,
    "flash-attn 2": functools.partial(package, "flash_attn"),
    "flash-attn 3": functools.partial(package, "flash_attn_interface"),
    "flash-attn 4": functools.partial(package, "flash_attn.cute"),
    DETERMINISTIC: ours,
}
