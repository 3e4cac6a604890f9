"""Score and mask functions, seeded random ones among them, and what they mean."""

import math
import random

import torch
from support import assert_trains_alike

import torch_vidrial as tv


def indices(shape, device):
    return torch.meshgrid(*(torch.arange(n, device=device) for n in shape), indexing="ij")


def formula(q, k, v, score_mod=None, mask_mod=None, scale=None, return_lse=False):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    at = indices(scores.shape, q.device)
    kept = mask_mod(*at) if mask_mod else at[0] >= 0
    if score_mod:
        scores = score_mod(scores.where(kept, scores.detach()), *at).to(q.dtype)
    scores = scores.where(kept, -math.inf)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    out = scores.softmax(-1).masked_fill(empty, 0) @ v
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    return (out, lse) if return_lse else out


def check_training(q, k, v, score_mod=None, mask_mod=None, block_mask=None, **learned):
    """`score_mod` takes the learned tensors last. A `block_mask` replaces our `mask_mod`."""

    def run(attend, **options):
        def function(q, k, v, **own):
            mod = score_mod and (lambda *args: score_mod(*args, **own))
            return attend(q, k, v, mod, return_lse=True, **options)

        return function

    mask = {"mask_mod": mask_mod} if block_mask is None else {"block_mask": block_mask}
    ours = run(tv.flex_attention, enable_gqa=True, **mask)
    return assert_trains_alike(ours, run(formula, mask_mod=mask_mod), q=q, k=k, v=v, **learned)


def variants(heads, length, device):
    """By name: a score mod, a mask mod and the learned tensors."""
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
    ids = (torch.rand(2, length, device=device) < 0.01).cumsum(1)
    table = {"table": torch.randn(heads, 2 * length, device=device)}

    def alibi(score, b, h, q, kv):
        return score + slopes[h] * (kv - q)

    def relative(score, b, h, q, kv, table):
        return score + table[h, q - kv + length]

    def softcap(score, b, h, q, kv):
        return 2.0 * torch.tanh(score / 2.0)

    def causal(b, h, q, kv):
        return q >= kv

    def documents(b, h, q, kv):
        return (ids[b, q] == ids[b, kv]) & (q >= kv)

    def dilated(b, h, q, kv):
        return ((q - kv).abs() < 100) & ((q - kv) % 3 == 0)

    def neighbourhood(b, h, q, kv):
        return ((q // 20 - kv // 20).abs() <= 2) & ((q % 20 - kv % 20).abs() <= 3)

    def every_score(score, b, h, q, kv, table):
        return relative(alibi(softcap(score, b, h, q, kv), b, h, q, kv), b, h, q, kv, table)

    def every_mask(b, h, q, kv):
        at = b, h, q, kv
        return documents(*at) & dilated(*at) | neighbourhood(*at) | (kv < 70 * h)

    return {
        "alibi": (alibi, None, {}),
        "relative": (relative, causal, table),
        "softcap": (softcap, causal, {}),
        "prefix": (None, lambda b, h, q, kv: (kv < 90) | (q >= kv), {}),
        "documents": (None, documents, {}),
        "dilated": (None, dilated, {}),
        "neighbourhood": (None, neighbourhood, {}),
        "all": (every_score, every_mask, table),
    }


class RandomMods:
    """Each method gives a function of (score, b, h, q, kv). Only `real` reads the score."""

    def __init__(self, seed, length, device):
        self._chance, self._length = random.Random(seed), length
        generator = torch.Generator().manual_seed(seed)
        steps = torch.rand(length, generator=generator) < 0.02
        self._ids = steps.cumsum(0).to(device, torch.int32)
        self._reals = torch.randn(length, generator=generator).to(device)

    def _built(self, *forms):
        function, *makers = self._chance.choice(forms)
        parts = [make() for make in makers]
        return lambda *args: function(*(part(*args) for part in parts))

    def integer(self, depth=2):
        if depth == 0:
            place = self._chance.choice([1, 2, 3, 3, 3, 4, 4, 4])
            return lambda *args: args[place]
        n, less = self._chance.randint(2, 150), lambda: self.integer(depth - 1)
        return self._built(
            (lambda a: a, less),
            (lambda a: a - n, less),
            (lambda a: a * -3, less),
            (lambda a: a // n, less),
            (lambda a: a % n, less),
            (lambda a: abs(a) >> 3, less),
            (lambda a: a.clamp(-n, 2 * n), less),
            (lambda a: self._ids[a % self._length] * 50, less),
            (torch.add, less, less),
            (torch.sub, less, less),
            (torch.minimum, less, less),
            (torch.where, lambda: self.boolean(depth - 1), less, less),
        )

    def boolean(self, depth=3):
        integer, less = lambda: self.integer(min(depth, 2)), lambda: self.boolean(depth - 1)
        tests = [(f, integer, integer) for f in (torch.lt, torch.ge, torch.le, torch.ne, torch.eq)]
        tests.append((lambda a, b: a * 0.5 - b < 20.25, integer, integer))
        logic = [(f, less, less) for f in (torch.logical_and, torch.bitwise_or, torch.logical_xor)]
        return self._built(*(tests if depth < 3 else [*logic, (lambda a: ~a, less)]))

    def real(self, depth=3):
        if depth == 0:
            return lambda score, *at: score
        x, less = self._chance.uniform(0.3, 1.5), lambda: self.real(depth - 1)
        return self._built(
            (lambda a: a * x, less),
            (lambda a: torch.tanh(a / x), less),
            (lambda a: torch.nn.functional.softplus(a), less),
            (lambda a: a.sigmoid() * a, less),
            (lambda a: (a * a + x).log(), less),
            (lambda a, i: a + self._reals[i % self._length], less, self.integer),
            (lambda a, i: a - (i.abs() + 1).sqrt() / 9, less, self.integer),
            (torch.add, less, less),
            (lambda a, b: a * torch.tanh(b), less, less),
            (torch.where, lambda: self.boolean(1), less, less),
        )


def by_head(functions, place):
    """One function of many, so that one kernel tests them all. `place` is that of `h`."""

    def chosen(*args):
        result = functions[0](*args)
        for head, function in enumerate(functions[1:], 1):
            result = torch.where(args[place] == head, function(*args), result)
        return result

    return chosen


def random_mask(seed, heads, length, device):
    chance = RandomMods(seed, length, device)
    chosen = by_head([chance.boolean(2 + head % 2) for head in range(heads)], 2)
    return lambda *at: chosen(None, *at)
