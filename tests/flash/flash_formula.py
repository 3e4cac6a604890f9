"""What flash-attn documents, one sequence at a time, in the inputs' dtype."""

import itertools
import math

import torch

import torch_vidrial as tv


def random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def sequence(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None
):
    """Of (length, heads, head size) tensors: the output, and the (heads, length) log-sum-exp."""
    (rows, heads, size), keys = q.shape, len(k)
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or size**-0.5)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    i, j = (torch.arange(n, device=q.device) for n in (rows, keys))
    ahead = j - (i[:, None] + keys - rows)
    if alibi_slopes is not None:
        scores = (scores - alibi_slopes[:, None, None] * ahead.abs()).to(q.dtype)
    left, right = (math.inf if side == -1 else side for side in window_size)
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    empty = ~seen.any(1)
    scores = scores.where(seen | empty[:, None], -math.inf)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(2) * seen, v)
    return out, scores.logsumexp(2).masked_fill(empty, math.inf)


def each(qs, ks, vs, alibi_slopes=None, **options):
    slopes = [None] * len(qs) if alibi_slopes is None else alibi_slopes.expand(len(qs), -1)
    calls = zip(qs, ks, vs, slopes, strict=True)
    return zip(*(sequence(q, k, v, alibi_slopes=s, **options) for q, k, v, s in calls), strict=True)


def dense(q, k, v, **options):
    return tuple(map(torch.stack, each(q, k, v, **options)))


def split(x, offsets):
    return [x[begin:end] for begin, end in itertools.pairwise(offsets.tolist())]


def packed(qs, ks, vs, **options):
    outs, lses = each(qs, ks, vs, **options)
    return torch.cat(outs), torch.cat(lses, 1)


def varlen(q, k, v, cu_q, cu_k, **options):
    return packed(split(q, cu_q), split(k, cu_k), split(v, cu_k), **options)


def rotated(x, positions, cos, sin, interleaved):
    """Each pair of features is a complex number."""
    pairs, out = cos.shape[1], x.clone()
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(0, pairs), slice(pairs, 2 * pairs))
    )
    turn = torch.complex(cos.double(), sin.double())[positions, None]
    turned = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turn
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out


def assert_follows(found, formula, *inputs):
    """Holds an output and its log-sum-exp to the accuracy bound."""
    exact, plain = formula(*(x.double() for x in inputs)), formula(*inputs)
    assert found[0].dtype == inputs[0].dtype and found[1].dtype == torch.float32
    assert torch.equal(found[1] == math.inf, exact[1] == math.inf)
    for results in zip(found[:2], exact, plain, strict=True):
        ours, wide, narrow = (x.detach().masked_fill(x == math.inf, 0) for x in results)
        assert ours.shape == wide.shape
        tv.testing.assert_accurate(ours, exact=wide, plain=narrow, inputs=inputs[:1])
