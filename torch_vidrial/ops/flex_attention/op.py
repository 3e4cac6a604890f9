"""torch.ops.vidrial._flex_attention."""

import warnings
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial._torch_compat import compiler_is_tracing
from torch_vidrial.ops.attention import op as attention
from torch_vidrial.ops.attention import params, reference
from torch_vidrial.ops.attention.kernels import decode, forward, passes, variants
from torch_vidrial.ops.attention.mods import Mods
from torch_vidrial.runtime.gradient import KernelGradient
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role
from torch_vidrial.runtime.shortcut import needs_gradients
from torch_vidrial.tracing import Graph, Traced

_OF_ATTENTION = "scale", "return_lse", "top_left", "left", "right", "for_backward"
_started: set[tuple[str | None, str | None]] = set()


class Params(NamedTuple):
    """The lists have the score mod's values, then the mask mod's.

    A mod may read any index, so no dimension can be split, and vmap loops.
    """

    q: Annotated[Tensor, Role("----", grad=True, autocast=True)]
    k: Annotated[Tensor, Role("----", grad=True, autocast=True)]
    v: Annotated[Tensor, Role("----", grad=True, autocast=True)]
    scale: float | None
    return_lse: bool
    score_mod: str | None
    mask_mod: str | None
    kinds: Tensor | None
    captured: Annotated[list[Tensor], Role(grad=True)]
    integers: list[int]
    reals: list[float]
    top_left: bool = False
    left: int | None = None
    right: int | None = None
    header: str = ""
    struct: str = ""
    arguments: int = 0
    for_backward: bool = False

    def of_attention(self) -> params.Params:
        score = mask = None
        tensors = integers = reals = 0
        if self.score_mod is not None:
            graph = Graph.of(self.score_mod)
            tensors, integers, reals = graph.tensors, len(graph.integers), graph.reals
            own = self.captured[:tensors], self.integers[:integers], self.reals[:reals]
            score = Traced(self.score_mod, *own)
        if self.mask_mod is not None:
            own = self.captured[tensors:], self.integers[integers:], self.reals[reals:]
            mask = Traced(self.mask_mod, *own)
        mods = Mods(score, mask, self.kinds, self.header, self.struct, self.arguments)
        options = {name: getattr(self, name) for name in _OF_ATTENTION}
        return params.with_mods(params.Params(self.q, self.k, self.v, **options), mods)


def start_compiling(p: Params) -> None:
    """For new mods, so that attention's kernels do not wait for the one that finds the blocks."""
    if (p.score_mod, p.mask_mod) in _started or not p.q.is_cuda or compiler_is_tracing():
        return
    _started.add((p.score_mod, p.mask_mod))
    own = p._replace(for_backward=needs_gradients((p.q, p.k, p.v, *p.captured))).of_attention()
    if p.q.shape[2] > decode.MOST_QUERIES and not attention.op.unsupported(own):
        forward.forward.start_compiling(forward.spec_of(own), p.q.get_device(), own)


def _on_kernels(p: Params) -> Any:
    own = p.of_attention()
    return next(x for kernel in attention.op.kernels if (x := kernel(own)) is not None)


def _reference(p: Params) -> list[Tensor]:
    return reference.results(p.of_attention())


def _backward(
    p: Params, results: Sequence[Any], d_results: Sequence[Any], wanted: Sequence[str]
) -> dict[str, Tensor]:
    own, captured = p.of_attention(), [name for name in wanted if name not in passes.OPERANDS]
    assert own.mods is not None
    learns = bool(captured) and own.mods.learns and 0 not in (*results[0].shape, p.k.shape[2])
    if learns and jit.on_gpu(p.q):
        _alert_not_deterministic()
    names = [name for name in wanted if name in passes.OPERANDS] + ["mask"] * learns
    found = passes.backward(own, results, d_results, names)
    sums = own.mods.gradients_in(found["mask"]) if learns else {}
    for place in range(len(p.captured)):
        if (name := f"captured[{place}]") in captured:
            gradient = passes.new_gradient(p, name)
            found[name] = gradient.copy_(sums[place]) if place in sums else gradient.zero_()
    return found


def _alert_not_deterministic() -> None:
    message = (
        "tv.flex_attention sums the gradient of a captured tensor in no fixed order, but "
        "torch.use_deterministic_algorithms is on: pass the bias to tv.attention as its mask"
    )
    if torch.are_deterministic_algorithms_enabled():
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)


def _for_backward(p: Params) -> Params:
    if p.score_mod is not None and Graph.of(p.score_mod).derivative is None:
        raise RuntimeError("score_mod was traced without gradients: export it with them enabled")
    return p._replace(for_backward=True)


op: Op[Params] = Op(
    "vidrial::_flex_attention",
    Params,
    returns=list[Tensor],
    results={name: Role(grad=role.grad) for name, role in attention.op.results.items()},
    check=lambda p: params.check(p.of_attention()),
    fake=lambda p: variants.new_results(p.of_attention()),
    reference=_reference,
    kernels=[_on_kernels],
    unsupported=lambda p: attention.op.unsupported(p.of_attention()),
    fallback=_reference,
    gradient=KernelGradient(
        _backward,
        save=lambda p, results, wanted: (p, (results[0], None, *results[2:])),
        for_backward=_for_backward,
        visible=lambda p, results: results if p.for_backward else results[: 1 + p.return_lse],
        fake=passes.new_gradient,
        reference=_backward,
        flops=lambda p, d_results: attention.backward_flops(p.of_attention()),
    ),
    flops=lambda p: attention.forward_flops(p.of_attention()),
    repeatable=True,
)
