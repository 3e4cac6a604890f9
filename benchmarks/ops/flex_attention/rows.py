"""One variant's race, against compiled FlexAttention on each of its back ends."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from harness.contest import Contest, Judge, Row
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.flex_attention.variants import Variant, variants
from torch_vidrial.ops.flex_attention import block_kinds
from torch_vidrial.tuning.accuracy import Bound

BACKENDS = {"Triton": "TRITON", "FlashAttention-4": "FLASH"}
_SHAPE = 2, 16, 8192, 128


def _inputs(batch: int, heads: int, length: int, size: int) -> list[Tensor]:
    """The queries, keys and values, and the output's gradient."""
    shape = 4, batch, length, heads, size
    return list(torch.randn(shape, device="cuda", dtype=torch.bfloat16).transpose(2, 3))


def _step(
    attend: Callable[..., Any], inputs: Sequence[Tensor], learned: Sequence[Tensor], train: bool
) -> Sequence[Tensor]:
    if not train:
        with torch.no_grad():
            return [attend(*inputs[:3])]
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    return torch.autograd.grad(attend(*leaves), [*leaves, *learned], inputs[3])[:3]


def _judge(variant: Variant, inputs: Sequence[Tensor], train: bool) -> Judge:
    """By the last head of the last sequence."""
    batch, heads, length, size = inputs[0].shape
    b, h = (torch.tensor(count - 1, device="cuda") for count in (batch, heads))
    at = b, h, torch.arange(length, device="cuda")[:, None], torch.arange(length, device="cuda")

    def formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q @ k.mT / math.sqrt(size)
        scores = variant.score_mod(scores, *at) if variant.score_mod else scores
        return scores.where(variant.mask_mod(*at), -math.inf).softmax(-1).to(v.dtype) @ v

    exact, plain = (
        _step(formula, [x[-1, -1].to(dtype) for x in inputs], (), train)
        for dtype in (torch.float64, torch.bfloat16)
    )
    bounds = [Bound(*pair, torch.bfloat16, 1) for pair in zip(exact, plain, strict=True)]

    def judge(results: Sequence[Tensor]) -> str | None:
        faults = (bound.violation(x[-1, -1]) for bound, x in zip(bounds, results, strict=True))
        return next(filter(None, faults), None)

    return judge


def _contenders(name: str, train: bool) -> tuple[dict[str, Any], Variant, list[Tensor]]:
    inputs, (_, heads, length, _) = _inputs(*_SHAPE), _SHAPE
    score_mod, mask_mod, learned = variant = variants(heads, length, "cuda")[name]
    mask = create_block_mask(mask_mod, None, None, length, length)
    torch.compiler.reset()
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    mods: dict[str, Any] = {"score_mod": score_mod, "block_mask": mask}
    functions: dict[str, Any] = {
        OURS: functools.partial(tv.flex_attention, **mods),
        f"{OURS} mask_mod": functools.partial(
            tv.flex_attention, score_mod=score_mod, mask_mod=mask_mod
        ),
    }
    for peer, backend in BACKENDS.items():
        # With its usual three stages, Triton's backward of a learned bias does not fit an SM.
        options = {"BACKEND": backend} | ({"bwd_num_stages": 2} if learned else {})
        functions[peer] = functools.partial(compiled, **mods, kernel_options=options)
    if name == "causal":
        functions[f"{OURS} causal=True"] = functools.partial(tv.attention, causal=True)
    runs = {n: functools.partial(_step, f, inputs, learned, train) for n, f in functions.items()}
    return runs, variant, inputs


def compile_ahead(name: str, contender: str, train: bool) -> None:
    """In a process of its own, into the caches on disk. The race reports any failure."""
    try:
        _contenders(name, train)[0][contender]()
    except Exception:  # a peer may refuse a variant in any way
        return


def row(name: str, contest: Contest, train: bool) -> Row:
    runs, variant, inputs = _contenders(name, train)
    contest.enter(runs)
    batch, heads, length, size = _SHAPE
    index = torch.arange(length, device="cuda")
    kept = variant.mask_mod(0, 0, index[:, None], index).sum().item()
    flops = (14 if train else 4) * batch * heads * kept * size
    return {
        "flops": flops,
        "in_mean": name != "causal",
        **contest.run(_judge(variant, inputs, train)),
    }


def finding_row(length: int, contest: Contest) -> Row:
    """The forward on packed documents, and the part of it that finds the mask's blocks."""
    _, heads, _, size = _SHAPE
    inputs, mask_mod = _inputs(1, heads, length, size), variants(1, length, "cuda")["documents"][1]
    (p,) = block_kinds.find_kinds.definition.example_inputs("cuda", {"length": length})
    contest.enter(
        {
            OURS: lambda: tv.flex_attention(inputs[0], inputs[1], inputs[2], mask_mod=mask_mod),
            f"{OURS} blocks alone": lambda: block_kinds.find_kinds(p),
        }
    )
    offsets = torch.arange(0, length + 1100, 1100, device="cuda").clamp(max=length)
    q, k, v = (x[0].transpose(0, 1) for x in inputs[:3])
    packed: Any = tv.varlen_attention(q, k, v, offsets, offsets, causal=True)
    kinds = block_kinds.op.reference(p)

    def judge(x: Tensor) -> str | None:
        if x.dtype == kinds.dtype:
            return None if x.equal(kinds) else "the kinds differ"
        close = torch.allclose(x[0].transpose(0, 1), packed, atol=2**-6, rtol=2**-6)
        return None if close else "it differs from varlen_attention"

    return {"flops": 2 * heads * size * int(offsets.diff().square().sum()), **contest.run(judge)}
