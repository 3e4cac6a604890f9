"""PyTorch's flash attention ops on our kernels: `activate_flash_attention_impl("vidrial")`.

Nothing here falls back, for the fallback is SDPA, which could come back to these ops.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import _torch_compat
from torch_vidrial.flash_attn import conventions, paged
from torch_vidrial.ops.attention import dropout, params
from torch_vidrial.ops.attention.kernels import variants
from torch_vidrial.ops.attention.op import op
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.live_sizes import check_integers

# Odd, and with no pattern in either word, so that no two sequences' seeds lie close together.
_SEED_STEP = 0x2545F4914F6CDD1D
_SEED_RANGE = 1 << 62


def _refuse(what: str) -> RuntimeError:
    return RuntimeError(f'the "vidrial" flash attention cannot run this call: {what}')


def _heads_first(x: Tensor) -> Tensor:
    return x.detach().transpose(-3, -2)[(None,) * (4 - x.dim())]


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    """A compiled graph counts on the strides of `empty_like`."""
    if x.stride() == like.stride():
        return x
    strides = torch.empty_like(like, device="meta").stride()
    fits = all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True))
    return x.as_strided(x.shape, strides) if fits else torch.empty_like(like).copy_(x)


def _tokens_first(x: Tensor, like: Tensor) -> Tensor:
    return _laid_out((x if like.dim() == 4 else x[0]).transpose(-3, -2), like)


def _window(*sides: int | None) -> tuple[int | None, int | None]:
    return conventions.window_of([-1 if side is None else side for side in sides])


def _params(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Tensor | None, Tensor | None], causal: bool,
    scale: float | None, window: tuple[int | None, int | None],
) -> Params:  # fmt: skip
    layout = conventions.DENSE if offsets[0] is None else conventions.PACKED
    conventions.check_rank(layout, query=q, key=k, value=v)
    left, right = window
    return Params(
        _heads_first(q), _heads_first(k), _heads_first(v), causal, scale=scale, return_lse=True,
        left=left, right=right, q_offsets=offsets[0], kv_offsets=offsets[1],
    )  # fmt: skip


def _check(p: Params) -> None:
    params.check(p)
    if p.q.shape[3] != p.v.shape[3]:
        raise _refuse("query and value differ in head size")
    if reason := op.unsupported(p) or variants.unsupported_reason(p):
        raise _refuse(reason)


def _with_dropout(p: Params, dropout_p: float, rng_state: Tensor) -> Params:
    """The backward is given two words, so all the sequences' seeds follow from the first."""
    if dropout_p == 0:
        return p
    steps = torch.arange(p.sequences, device=p.q.device) * _SEED_STEP
    seeds = (rng_state.view(torch.int64)[0] + steps) & (_SEED_RANGE - 1)
    return p._replace(dropout_p=dropout_p, seeds=seeds)


def _with_used_keys(p: Params, used: Tensor, q: Tensor) -> Params:
    """The unused keys of a packed sequence become one of their own, which has no queries."""
    check_integers("seqused_k", used, "query", q)
    if used.shape != (p.sequences,):
        raise ValueError(f"seqused_k must have shape {(p.sequences,)}, not {tuple(used.shape)}")
    if p.q_offsets is None or p.kv_offsets is None:
        return p._replace(kv_lengths=used)
    kv_offsets = p.kv_offsets.repeat_interleave(2)[:-1]
    kv_offsets[1::2] += used.clamp(min=0).minimum(p.kv_offsets.diff())
    return p._replace(q_offsets=p.q_offsets.repeat_interleave(2)[1:], kv_offsets=kv_offsets)


def _paged(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Tensor | None, Tensor | None], longest: int,
    used: Tensor | None, table: Tensor, **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    lengths = offsets[1].diff() if used is None and offsets[1] is not None else used
    if offsets[0] is None or lengths is None:
        raise _refuse("block_table needs cum_seq_q, and seqused_k or cum_seq_k")
    conventions.check_rank(conventions.PAGED, key=k, value=v)
    q, k, v = q.detach(), k.detach(), v.detach()
    _check(Params(_heads_first(q), _heads_first(k[:1]), _heads_first(v[:1])))
    out, lse = paged.attend(q, k, v, offsets[0], longest, lengths, table, **options)
    return _laid_out(out, q), lse


def forward(
    query: Tensor, key: Tensor, value: Tensor, cum_seq_q: Tensor | None, cum_seq_k: Tensor | None,
    max_q: int, max_k: int, dropout_p: float, is_causal: bool, return_debug_mask: bool, *,
    scale: float | None = None, window_size_left: int | None = None,
    window_size_right: int | None = None, seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None, block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The output, the log-sum-exp, the state of dropout, and two results that hold nothing."""
    if return_debug_mask:
        raise _refuse("return_debug_mask asks for the weights, which are never stored")
    if alibi_slopes is not None:
        raise _refuse("the backward would not get alibi_slopes; use torch_vidrial.flash_attn")
    if num_splits:
        raise _refuse("num_splits asks for a fixed order of summation, and ours follows the sizes")
    trains = torch.is_grad_enabled() and _torch_compat.any_requires_grad(query, key, value)
    if (seqused_k is not None or block_table is not None) and (trains or dropout_p):
        raise _refuse("seqused_k and block_table allow neither gradients nor dropout")
    dropout.check(dropout_p)
    offsets, window = (cum_seq_q, cum_seq_k), _window(window_size_left, window_size_right)
    rng_state = query.new_empty(2, dtype=torch.uint64)

    if block_table is not None:
        out, lse = _paged(
            query, key, value, offsets, max_q, seqused_k, block_table,
            causal=is_causal, window=window, scale=scale, return_lse=True,
        )  # fmt: skip
    else:
        p = _params(query, key, value, offsets, is_causal, scale, window)
        _check(p)
        if seqused_k is not None:
            p = _with_used_keys(p, seqused_k, query)
        if dropout_p:
            rng_state.view(torch.int64).random_(_SEED_RANGE)
        out, lse = op.dispatch(_with_dropout(p, dropout_p, rng_state))
        out, lse = _tokens_first(out, query), lse if cum_seq_q is None else lse[0]
    return out, conventions.flash_lse(lse), rng_state, rng_state.new_empty(()), query.new_empty(0)


def forward_into(out: Tensor, query: Tensor, *inputs: Any, **named: Any) -> Tensor:
    if (out.shape, out.dtype, out.device) != (query.shape, query.dtype, query.device):
        raise ValueError("out must have the shape, the dtype and the device of query")
    found, lse, *_ = forward(query, *inputs, **named)
    out.copy_(found)
    return lse


def _saved(out: Tensor, lse: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
    """What our forward would have saved, if its output had needed no rounding.

    They must come from the arguments: ring attention passes those of all its steps merged.
    """
    offsets = (lse * math.log2(math.e)).nan_to_num_(math.nan, -math.inf, -math.inf)
    statistics = torch.nn.functional.pad(offsets[:, :, None], (0, 0, 1, 0))
    out = out if out.stride(3) == 1 else out.contiguous()
    return out, None, statistics, out.view(torch.int8)[..., ::2] << 7


def backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor,
    cum_seq_q: Tensor | None, cum_seq_k: Tensor | None, max_q: int, max_k: int, dropout_p: float,
    is_causal: bool, rng_state: Tensor, unused: Tensor, *, scale: float | None = None,
    window_size_left: int | None = None, window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    window = _window(window_size_left, window_size_right)
    p = _params(query, key, value, (cum_seq_q, cum_seq_k), is_causal, scale, window)
    p = _with_dropout(p, dropout_p, rng_state)._replace(for_backward=True)
    _check(p)
    lse = logsumexp.detach() if cum_seq_q is None else logsumexp.detach()[None]
    if any((x.shape, x.dtype) != (query.shape, query.dtype) for x in (out, grad_out)):
        raise ValueError("out and grad_out must have the shape and the dtype of query")
    if (lse.shape, lse.dtype) != (p.q.shape[:3], torch.float32):
        raise ValueError("logsumexp must be float32, with one value for each query and head")
    saved, d_out = _saved(_heads_first(out), lse), _heads_first(grad_out)
    d_lse = None if grad_logsumexp is None else grad_logsumexp.detach().reshape(lse.shape)
    found = op.backward(p, saved, (d_out, d_lse), ("q", "k", "v"))
    return tuple(map(_tokens_first, (found[name] for name in "qkv"), (query, key, value)))


def sdpa_forward(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
    return_debug_mask: bool = False, *, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    """Unlike SDPA itself, this op aligns the last query with the last key."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    lengths = q.shape[1], k.shape[1]
    out, lse, *rest = forward(
        q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return _laid_out(out.transpose(1, 2), query), lse, None, None, *lengths, *rest


def sdpa_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, *rest: Any,
    **named: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    tensors: list[Any] = [x.transpose(1, 2) for x in (grad_out, query, key, value, out)]
    found = backward(*tensors, *rest, **named)
    return tuple(map(_laid_out, (x.transpose(1, 2) for x in found), (query, key, value)))


class Override:
    """Puts the functions above in the dispatcher, until `remove`."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library = torch.library.Library("aten", "IMPL")
        functions = forward, forward_into, backward, sdpa_forward, sdpa_backward
        with warnings.catch_warnings():  # to override them is what the user has asked for
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, function in zip(_torch_compat.FLASH_OPS, functions, strict=True):
                if hasattr(torch.ops.aten, name):
                    self._library.impl(name, function, dispatch_key)

    def remove(self) -> None:
        _torch_compat.destroy_library(self._library)


def register() -> None:
    """It only adds a name to PyTorch's list."""
    if add := getattr(torch.nn.attention, "register_flash_attention_impl", None):
        add("vidrial", register_fn=Override)
