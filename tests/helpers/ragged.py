"""The judges of attention with lengths, pages and offsets: one plain call for each sequence."""

import functools
import itertools
import math

import torch
import torch.nn.functional as F
from support import assert_trains_alike, plain_attention

import torch_vidrial as tv
from torch_vidrial.ops.attention import dropout

# Head size, dtype and causality. Lengths and offsets share their kernels.
KERNELS = [
    (64, torch.bfloat16, True),
    (128, torch.float16, False),
    (256, torch.bfloat16, True),
    (7, torch.bfloat16, False),
]


def integers(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def offsets_of(lengths, device, first=0):
    return integers(list(itertools.accumulate(lengths, initial=first)), device)


def _live(lengths, x):
    capacity = x.shape[2]
    return [capacity] * len(x) if lengths is None else lengths.clamp(0, capacity).tolist()


def filled_past(x, lengths, value):
    dead = torch.arange(x.shape[2], device=x.device) >= lengths[:, None]
    return x.masked_fill(dead[:, None, :, None], value)


def _padded(results, before, after):
    out, lse = results
    return F.pad(out, (0, 0, before, after)), F.pad(lse, (before, after), value=-math.inf)


def plain_with_lengths(
    q, k, v, q_lengths=None, kv_lengths=None, mask=None, return_lse=False, **options
):
    seeds = dropout.seeds_for(q, options.get("dropout_p", 0))
    results = []
    for b, (rows, keys) in enumerate(zip(_live(q_lengths, q), _live(kv_lengths, k), strict=True)):
        one = slice(b, b + 1)
        if mask is not None:
            options["mask"] = mask.expand(*q.shape[:3], k.shape[2])[one, :, :rows, :keys]
        inputs = q[one, :, :rows], k[one, :, :keys], v[one, :, :keys]
        seed = None if seeds is None else seeds[one]
        found = plain_attention(*inputs, return_lse=True, seeds=seed, **options)
        results.append(_padded(found, 0, q.shape[2] - rows))
    out, lse = map(torch.cat, zip(*results, strict=True))
    return (out, lse) if return_lse else out


def plain_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, return_lse=False, **options):
    rows, keys = cu_seqlens_q.clamp(0, len(q)).tolist(), cu_seqlens_k.clamp(0, len(k)).tolist()
    seeds = dropout.seeds_for(q, options.get("dropout_p", 0), len(rows) - 1)
    results = []
    for b in range(len(rows) - 1):
        inputs = q[rows[b] : rows[b + 1]], *(x[keys[b] : keys[b + 1]] for x in (k, v))
        inputs = [x.transpose(0, 1)[None] for x in inputs]
        seed = None if seeds is None else seeds[b : b + 1]
        results.append(plain_attention(*inputs, return_lse=True, seeds=seed, **options))
    joined = [torch.cat(each, 2) for each in zip(*results, strict=True)]
    out, lse = _padded(joined, rows[0], len(q) - rows[-1])
    return (out[0].transpose(0, 1), lse[0]) if return_lse else out[0].transpose(0, 1)


def assert_right(found, q, k, v, formula=plain_with_lengths, **options):
    """`found` is the output and the log-sum-exp, or the output alone."""
    found = [found] if torch.is_tensor(found) else found
    plain = formula(q, k, v, return_lse=True, **options)
    exact = formula(q.double(), k.double(), v.double(), return_lse=True, **options)
    for ours, wide, narrow in zip(found, exact, plain, strict=False):
        tv.testing.assert_accurate(ours, exact=wide, plain=narrow, inputs=[v])


def check_inference(q, k, v, **options):
    found = tv.attention(q, k, v, return_lse=True, **options)
    assert_right(found, q, k, v, **options)
    return found


def _check_training(functions, q, k, v, options):
    tensors = {name: options.pop(name) for name in list(options) if torch.is_tensor(options[name])}
    ours, formula = (functools.partial(f, **options) for f in functions)
    return assert_trains_alike(ours, formula, q=q, k=k, v=v, **tensors)


def check_training_with_lengths(q, k, v, **options):
    return _check_training((tv.attention, plain_with_lengths), q, k, v, options)


def check_packed_training(q, k, v, rows, keys, **options):
    options |= {"cu_seqlens_q": rows, "cu_seqlens_k": keys}
    return _check_training((tv.varlen_attention, plain_packed), q, k, v, options)


def paged(k, v, page_size):
    """Shuffled pages, among pages of NaN, and their table."""
    count = -(-k.shape[2] // page_size)
    table = torch.randperm(len(k) * count + 3, device=k.device)[3:].view(len(k), count)
    pools = []
    for x in (k, v):
        x = F.pad(x, (0, 0, 0, count * page_size - x.shape[2]), value=math.nan)
        pages = x.unflatten(2, (count, page_size)).transpose(1, 2)
        pools.append(x.new_full((table.numel() + 3, *pages.shape[2:]), math.nan))
        pools[-1][table] = pages
    return *pools, table
