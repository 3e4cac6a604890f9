"""The contenders of the attention benchmark. Each prepares a call, which the race then repeats."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torch_vidrial as tv
from torch_vidrial.ops.attention import pytorch

Contender = Callable[[Tensor, Tensor, Tensor, bool], Callable[[], Tensor]]
OURS = "vidrial"


def ours(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Callable[[], Tensor]:
    return lambda: tv.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def back_end(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Callable[[], Tensor]:
    return lambda: pytorch.on_back_end(name)(q, k, v, causal)[0]


def flex(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Callable[[], Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # a kernel of its own for each shape, and no limit on their number
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    mask = None
    if causal:
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, q.shape[2], k.shape[2])
    return lambda: compiled(q, k, v, block_mask=mask, enable_gqa=q.shape[1] != k.shape[1])


def package(module: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Callable[[], Tensor]:
    function = importlib.import_module(module).flash_attn_func
    inputs = [x.transpose(1, 2) for x in (q, k, v)]

    def run() -> Tensor:
        result = function(*inputs, causal=causal)  # some releases add the log-sum-exp
        return (result[0] if isinstance(result, tuple) else result).transpose(1, 2)

    return run


CONTENDERS: dict[str, Contender] = {
    OURS: ours,
    "cuDNN": functools.partial(back_end, "CUDNN_ATTENTION"),
    "FlashAttention-2": functools.partial(back_end, "FLASH_ATTENTION"),
    "FlexAttention": flex,
    "flash-attn 2": functools.partial(package, "flash_attn"),
    "flash-attn 3": functools.partial(package, "flash_attn_interface"),
    "flash-attn 4": functools.partial(package, "flash_attn.cute"),
}
