"""The parameters of Power Retention and of its step, and their one validation."""

from typing import Annotated, NamedTuple

from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.retention import states
from torch_vidrial.runtime.roles import Role

_Tokens = Annotated[Tensor, Role("b-h-", grad=True, autocast=True)]
_Gates = Annotated[Tensor | None, Role("b-h", grad=True)]


class Params(NamedTuple):
    q: _Tokens
    k: _Tokens
    v: _Tokens
    log_g: _Gates
    initial_state: Annotated[Tensor | None, Role("bh--", grad=True)]
    deg: int
    chunk_size: int | None
    return_final_state: bool
    for_backward: bool = False  # also returns what rounding took from the output


class StepParams(NamedTuple):
    q: _Tokens
    k: _Tokens
    v: _Tokens
    log_g: _Gates
    state: Annotated[Tensor, Role("bh--")]


def _check_tokens(q: Tensor, k: Tensor, v: Tensor, log_g: Tensor | None) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        live_sizes.check_device(name, x, "q", q)
        if x.dim() != 4:
            raise ValueError(
                f"{name} must be (batch, length, heads, size), but has shape {tuple(x.shape)}"
            )
    if not q.dtype == k.dtype == v.dtype or not q.is_floating_point():
        raise TypeError(
            "q, k and v must have one floating-point dtype, but have "
            f"{q.dtype}, {k.dtype} and {v.dtype}"
        )
    if q.shape[:2] != k.shape[:2] or q.shape[3] != k.shape[3]:
        raise ValueError(
            f"q and k may differ only in their heads, but are {tuple(q.shape)} and {tuple(k.shape)}"
        )
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"k and v may differ only in their size, but are {tuple(k.shape)} and {tuple(v.shape)}"
        )
    heads, key_heads = q.shape[2], k.shape[2]
    if heads != key_heads and (key_heads == 0 or heads == 0 or heads % key_heads != 0):
        raise ValueError(f"q's {heads} heads are not a multiple of k's {key_heads}")
    if log_g is not None:
        live_sizes.check_device("log_g", log_g, "q", q)
        if not log_g.is_floating_point():
            raise TypeError(f"log_g must be floating-point, not {log_g.dtype}")
        if log_g.shape != k.shape[:3]:
            raise ValueError(
                f"log_g must be (batch, length, key heads), {tuple(k.shape[:3])}, "
                f"but has shape {tuple(log_g.shape)}"
            )


def _check_state(name: str, state: Tensor, k: Tensor, v: Tensor) -> None:
    live_sizes.check_device(name, state, "q", k)
    if state.dtype != (dtype := states.dtype_for(k.dtype)):
        raise TypeError(f"{name} must be {dtype} for inputs of {k.dtype}, not {state.dtype}")
    shape = states.shape(k.shape[0], k.shape[2], k.shape[3], v.shape[3])
    if tuple(state.shape) != shape:
        raise ValueError(
            f"{name} must be (batch, key heads, features, value size + 1), {shape}, "
            f"but has shape {tuple(state.shape)}"
        )


def _check_form(deg: int, chunk_size: int | None, initial: Tensor | None, final: bool) -> None:
    if type(deg) is bool or isinstance(deg, float) or deg < 2 or deg % 2:
        raise ValueError(f"deg must be a positive even integer, not {deg!r}")
    if chunk_size is not None and (isinstance(chunk_size, float) or chunk_size < 1):
        raise ValueError(f"chunk_size must be a positive integer or None, not {chunk_size!r}")
    chunked = {
        "chunk_size": chunk_size is not None,
        "initial_state": initial is not None,
        "return_final_state": final,
    }
    for name, given in chunked.items():
        if given and deg != 2:
            raise ValueError(f"{name} needs deg=2: degree {deg} has only the quadratic form")


def check(p: Params) -> None:
    _check_form(p.deg, p.chunk_size, p.initial_state, p.return_final_state)
    _check_tokens(p.q, p.k, p.v, p.log_g)
    if p.initial_state is not None:
        _check_state("initial_state", p.initial_state, p.k, p.v)


def check_step(p: StepParams) -> None:
    q, k, v, log_g, state = p
    _check_tokens(q, k, v, log_g)
    if q.shape[1] != 1:
        raise ValueError(
            f"a step takes one token, but q has {q.shape[1]}: use power_retention for more"
        )
    _check_state("state", state, k, v)
    if any(step == 0 and size > 1 for size, step in zip(state.shape, state.stride(), strict=True)):
        raise ValueError("state is updated in place, so it cannot be an expanded tensor: clone it")
