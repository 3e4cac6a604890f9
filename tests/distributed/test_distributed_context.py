"""Context parallelism, against one process."""

import functools
import itertools
import math

import pytest
import retention_formula
import torch
import torch.distributed as dist
from processes import assert_same, on_ranks, square_mesh
from split import assert_trains_the_same, split_attention, split_retention, trained
from support import assert_trains_alike, plain_attention, qkv
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

import torch_vidrial as tv
from torch_vidrial.distributed import blocks
from torch_vidrial.distributed.ranks import Ranks
from torch_vidrial.ops.attention.params import Params

LAYOUTS = "zigzag", "contiguous"
OF_ATTENTION, OF_RETENTION = ("ring", "all_to_all"), ("state", "all_to_all")


def heads(count=4, rows=24, size=4, dtype=torch.float64, **sizes):
    return dict(zip("qkv", qkv("cpu", 2, count, rows, size, dtype=dtype, **sizes), strict=True))


def tokens(length=24, key_heads=4):
    found = retention_formula.tokens(
        "cpu", length, 4, heads=8, key_heads=key_heads, value_size=2, dtype=torch.float64, memory=9
    )
    return {name: x.double() for name, x in zip((*"qkv", "log_g"), found, strict=True)}


def check_attention(mesh, tensors, strategies=OF_ATTENTION, layouts=LAYOUTS, **options):
    for strategy, layout in itertools.product(strategies, layouts):
        ours = functools.partial(split_attention(mesh, layout), strategy=strategy, **options)
        assert_trains_the_same(ours, functools.partial(tv.attention, **options), **tensors)


def check_retention(mesh, tensors, strategies=OF_RETENTION, **options):
    for strategy, layout in itertools.product(strategies, LAYOUTS):
        ours = functools.partial(split_retention(mesh, layout), strategy=strategy, **options)
        assert_trains_the_same(ours, functools.partial(tv.power_retention, **options), **tensors)


@on_ranks()
def test_shards(mesh):
    rank, count, whole = mesh.get_local_rank(), mesh.size(), torch.arange(4 * mesh.size())
    last = 4 * count - 2 * rank
    for layout, own in [
        ("contiguous", [*range(4 * rank, 4 * rank + 4)]),
        ("zigzag", [2 * rank, 2 * rank + 1, last - 2, last - 1]),
    ]:
        context = tv.distributed.ContextParallel(mesh, layout=layout)
        assert context.shard(whole, 0).tolist() == own
        assert context.unshard(torch.tensor([own]), -1).tolist() == [whole.tolist()]


@on_ranks()
def test_attention(mesh):
    check_attention(mesh, heads())
    check_attention(mesh, heads(8, key_heads=2, value_size=3), causal=True, scale=-0.7)
    check_attention(mesh, heads(12, key_heads=3), layouts=["zigzag"], causal=True)
    check_attention(mesh, heads(3), [None], causal=True)
    sinks = torch.tensor([0.5, -math.inf, 3, -2], dtype=torch.float64)
    check_attention(mesh, heads() | {"sinks": sinks}, causal=True, softcap=2.0, return_lse=True)


@on_ranks()
def test_the_ring_s_bands(mesh):
    windows = (0, 0), (1, 0), (4, 7), (None, 2), (5, None), (99, 99)
    for window, keys in zip(windows * 2, (24,) * 6 + (8, 40) * 3, strict=True):
        check_attention(mesh, heads(keys=keys), ["ring"], window=window)


@on_ranks()
def test_rows_with_no_key(mesh):
    check_attention(mesh, heads(keys=8), causal=True, return_lse=True)
    mask = torch.rand(4, 24, 24) < 0.3
    mask[:, 5] = False
    check_attention(mesh, heads() | {"mask": mask}, return_lse=True)
    padding = torch.arange(24) < torch.tensor([0, 7]).view(2, 1, 1, 1)
    sinks = torch.randn(4, dtype=torch.float64)
    check_attention(mesh, heads() | {"mask": padding, "sinks": sinks}, causal=True)


@on_ranks(2)
def test_empty_inputs(mesh):
    check_attention(mesh, heads(rows=0, keys=8), causal=True)
    check_attention(mesh, heads(keys=0), causal=True)
    check_attention(mesh, {name: x[:0] for name, x in heads().items()})
    check_retention(mesh, tokens(0), return_final_state=True)


@on_ranks(2)
def test_only_some_gradients(mesh):
    tensors = heads() | {"sinks": torch.randn(4, dtype=torch.float64)}
    for name in tensors:
        fixed = {other: x for other, x in tensors.items() if other != name}
        check_attention(mesh, {name: tensors[name]}, layouts=["zigzag"], causal=True, **fixed)


@on_ranks()
def test_the_ring_in_bfloat16(mesh):
    """Unlike float64, it takes the op and its statistics, as on a GPU."""
    for options in ({"causal": True}, {"window": (20, 3), "return_lse": True}):
        ours = functools.partial(split_attention(mesh), strategy="ring", **options)
        tensors = heads(rows=64, size=32, dtype=torch.bfloat16, key_heads=2)
        formula = functools.partial(plain_attention, **options)
        assert_trains_alike(ours, formula, sinks=torch.randn(4), **tensors)


@on_ranks(2)
def test_huge_scores(mesh):
    q, k, v = heads(dtype=torch.float32).values()
    q, k = torch.full_like(q, 1e5), torch.full_like(k, 1e5)
    out = split_attention(mesh)(q=q, k=k, v=v, strategy="ring")
    torch.testing.assert_close(out, v.mean(2, keepdim=True).expand_as(v))


@on_ranks(4)
def test_zigzag_gives_each_rank_the_same_causal_work(mesh):
    for owner in range(4):
        found = blocks.between(
            Ranks(mesh, "zigzag"), owner, 20, 20, Params(None, None, None, causal=True)
        )
        whole = [block.options.right is None for block in found]
        assert sum(whole) + whole.count(False) / 2 == 2


@on_ranks()
def test_dropout(mesh):
    """With equal scores and an identity for values, the output shows what was dropped."""
    q = torch.zeros(1, 4, 64, 4, dtype=torch.float64)
    v = torch.eye(64, dtype=torch.float64).expand(1, 4, -1, -1)
    for strategy in OF_ATTENTION:
        attend = functools.partial(split_attention(mesh), strategy=strategy, dropout_p=0.25)
        out, d_out = attend(q=q, k=q, v=v.requires_grad_()), torch.randn_like(v)
        assert_same(torch.autograd.grad(out, v, d_out)[0], out.mT @ d_out)
        assert abs((out == 0).double().mean() - 0.25) < 0.02
        squares = (out == 0).view(4, 8, 8, 8, 8).transpose(2, 3).reshape(-1, 64)
        assert len(squares.unique(dim=0)) == len(squares)
        assert not torch.equal(out, attend(q=q, k=q, v=v))


@on_ranks(2)
def test_checkpointing_compiling_and_autocast(mesh):
    context = tv.distributed.ContextParallel(mesh)
    own = {name: context.shard(x, 2) for name, x in heads().items()}

    def attend(q, k, v):
        torch.manual_seed(3)
        return context.attention(2 * q, k, v, causal=True, dropout_p=0.3, strategy="ring")

    assert_trains_the_same(
        functools.partial(checkpoint, attend, use_reentrant=False), attend, **own
    )
    assert_trains_the_same(torch.compile(attend, backend="eager"), attend, **own)
    with torch.autocast("cpu"):
        found = trained(attend, {name: x.float() for name, x in own.items()})
    assert (found[0].dtype, found["d_k"].dtype) == (torch.bfloat16, torch.float32)


@on_ranks()
def test_retention(mesh):
    check_retention(mesh, tokens())
    ungated = tokens(key_heads=1)
    del ungated["log_g"]
    check_retention(mesh, ungated, [None])
    check_retention(mesh, tokens(), [None], deg=4)
    tensors = tokens()
    tensors["log_g"][0, (7, 12)] = -math.inf
    tensors["initial_state"] = tv.power_retention(**tokens(), return_final_state=True)[1]
    check_retention(mesh, tensors, return_final_state=True)


@on_ranks(4)
def test_one_dimension_of_a_larger_mesh(_):
    """The two rings hold different sequences."""
    mesh = square_mesh()
    torch.manual_seed(mesh.get_local_rank("inner"))
    context = tv.distributed.ContextParallel(mesh["outer"])
    for strategy in (*OF_ATTENTION, None):
        whole = heads().values()
        own = (context.shard(x, 2) for x in whole)
        out = context.attention(*own, causal=True, strategy=strategy)
        assert_same(context.unshard(out, 2), tv.attention(*whole, causal=True))


@on_ranks(2)
def test_a_mesh_of_one_rank(_):
    mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "context"))["context"]
    context, tensors = tv.distributed.ContextParallel(mesh), heads()
    for strategy in OF_ATTENTION:
        ours = functools.partial(context.attention, causal=True, strategy=strategy)
        assert_trains_the_same(ours, functools.partial(tv.attention, causal=True), **tensors)
    assert_trains_the_same(context.power_retention, tv.power_retention, **tokens())


@on_ranks()
def test_ranks_that_differ_all_raise(mesh):
    context, last = tv.distributed.ContextParallel(mesh), mesh.get_local_rank() == mesh.size() - 1
    context.attention(**heads(rows=6))
    with pytest.raises(ValueError, match=r"q is \(2, 4, 6, 4\).* on rank 0 and \(2, 4, 5, 4\)"):
        context.attention(**heads(rows=6 - last))
    with pytest.raises(ValueError, match="causal is False on rank 0 and True on rank"):
        context.attention(**heads(), causal=last)
    with pytest.raises(ValueError, match="with gradients on rank"):
        context.power_retention(*(x.requires_grad_(last) for x in tokens().values()))


@on_ranks(4)
def test_bad_arguments_raise_before_anything_is_sent(mesh):
    context = tv.distributed.ContextParallel(mesh, check=False)
    attend, retain, new = context.attention, context.power_retention, tv.distributed.ContextParallel
    spread = {name: distribute_tensor(x, mesh, [Shard(2)]) for name, x in heads().items()}
    square = square_mesh()
    with CommDebugMode() as traffic:
        for error, words, call in [
            (ValueError, "one dimension", lambda: new(square)),
            (TypeError, "must be a DeviceMesh", lambda: new(dist.group.WORLD)),
            (ValueError, "layout must be", lambda: new(mesh, layout="striped")),
            (ValueError, "multiple of 8, not 12", lambda: context.shard(torch.zeros(12), 0)),
            (ValueError, "even length", lambda: attend(**heads(rows=5))),
            (ValueError, "strategy must be", lambda: attend(**heads(), strategy="state")),
            (ValueError, "divide 6 heads", lambda: attend(**heads(6), strategy="all_to_all")),
            (TypeError, "must be bool", lambda: attend(**heads(), mask=torch.zeros(96))),
            (ValueError, "not broadcast", lambda: attend(**heads(), mask=torch.ones(24).bool())),
            (ValueError, "dropout_p", lambda: attend(**heads(), dropout_p=2)),
            (TypeError, "kv_lengths", lambda: attend(**heads(), kv_lengths=torch.ones(2).int())),
            (TypeError, "not a DTensor", lambda: attend(**spread)),
            (ValueError, "no strategy can", lambda: retain(**tokens(key_heads=2), deg=4)),
        ]:
            with pytest.raises(error, match=words):
                call()
    assert traffic.get_total_counts() == 0
