"""A paged cache, in decode and in prefill."""

import math

import pytest
import torch
from ragged import assert_right, filled_past, integers, paged
from support import captured, qkv

import torch_vidrial as tv

KEYS = [1100, 0, 1, 16, 17, 530]
in_decode_and_prefill = pytest.mark.parametrize("rows", [2, 90])


def cache(device, rows, size=128):
    q, k, v = qkv(device, len(KEYS), 4, rows, size, keys=max(KEYS), key_heads=2)
    lengths = integers(KEYS, device)
    return q, filled_past(k, lengths, math.nan), filled_past(v, lengths, math.nan), lengths


@in_decode_and_prefill
@pytest.mark.parametrize(
    ("page_size", "size"), [(16, 128), (48, 128), (256, 128), (20, 96), (17, 32)]
)
@pytest.mark.emulates(2)
def test_pages_give_what_a_contiguous_cache_does(device, rows, page_size, size):
    q, k, v, lengths = cache(device, rows, size)
    *pools, table = paged(k, v, page_size)
    options = {"causal": True, "kv_lengths": lengths}
    assert_right(
        tv.attention(q, *pools, page_table=table, return_lse=True, **options), q, k, v, **options
    )


@in_decode_and_prefill
@pytest.mark.emulates(2)
def test_one_page_a_sequence_of_any_size(device, rows):
    q, k, v, lengths = cache(device, rows)
    order, options = (
        torch.randperm(len(KEYS), device=device),
        {"causal": True, "kv_lengths": lengths},
    )
    out = tv.attention(q, k[order], v[order], page_table=order.argsort()[:, None], **options)
    assert_right(out, q, k, v, **options)


@in_decode_and_prefill
def test_pages_with_no_lengths_and_their_heads_inside(device, rows):
    q, k, v = qkv(device, 2, 4, rows, 128, keys=320)
    *pools, table = paged(k, v, 16)
    pools = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in pools]
    out = tv.attention(q, *pools, page_table=table.int().mT.contiguous().mT, causal=True)
    assert_right(out, q, k, v, causal=True)


@in_decode_and_prefill
@pytest.mark.parametrize("bad", [-1, 10**6, 1 << 32, -(1 << 62)])
def test_a_bad_page_spoils_its_sequence_alone(device, rows, bad):
    q, k, v, lengths = cache(device, rows)
    *pools, table = paged(k, v, 16)

    def run():
        return tv.attention(
            q, *pools, page_table=table, kv_lengths=lengths, causal=True, return_lse=True
        )

    clean = run()
    table[torch.arange(table.shape[1], device=device) * 16 >= lengths[:, None]] = bad
    assert all(map(torch.equal, run(), clean))
    table[0, 68] = table[4, 0] = bad
    for found, before in zip(run(), clean, strict=True):
        assert found[[0, 4]].isnan().all()
        assert torch.equal(found[[1, 2, 3, 5]], before[[1, 2, 3, 5]])


@in_decode_and_prefill
def test_pages_that_a_window_has_left_behind_may_be_freed(device, rows):
    q, k, v, lengths = cache(device, rows)
    *pools, table = paged(k, v, 16)
    options = {"window": (100, 0), "kv_lengths": lengths}
    behind = (KEYS[0] - rows - 100) // 16
    table[0, :behind] = -1
    assert_right(tv.attention(q, *pools, page_table=table, **options), q, k, v, **options)
    table[0, behind] = -1
    assert tv.attention(q, *pools, page_table=table, **options)[0].isnan().all()


@in_decode_and_prefill
def test_an_empty_pool_has_only_bad_pages(device, rows):
    q, k, v = qkv(device, 2, 4, rows, 128, keys=16)
    table, lengths = integers([[0], [0]], device), integers([0, 5], device)
    out = tv.attention(q, k[:0], v[:0], page_table=table, kv_lengths=lengths, causal=True)
    assert (out[0] == 0).all() and out[1].isnan().all()


def test_one_graph_serves_every_table(device):
    q, k, v = qkv(device, 2, 4, 1, 128, keys=1024)
    *pools, table = paged(k, v, 16)
    lengths = integers([1, 1], device)
    replay = captured(lambda: tv.attention(q, *pools, page_table=table, kv_lengths=lengths))
    for length in (1024, 0, 63, 64, 65):
        lengths.fill_(length)
        table.copy_(table.flip(0))
        k, v = k.flip(0), v.flip(0)
        assert_right(replay(), q, k, v, kv_lengths=lengths)


def test_pages_refuse_a_backward(device):
    q, k, v = qkv(device, 2, 4, 1, 128, keys=32)
    *pools, table = paged(k, v, 16)
    out = tv.attention(q.requires_grad_(), *pools, page_table=table)
    assert_right(out.detach(), q.detach(), k, v)
    with pytest.raises(NotImplementedError, match="page_table is forward only"):
        out.sum().backward()
