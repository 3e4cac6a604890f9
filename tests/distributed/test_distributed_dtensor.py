"""DTensors through the public functions, against one process."""

import functools
import itertools
from typing import Annotated, NamedTuple

import pytest
import torch
import torch.distributed as dist
from processes import assert_same, on_ranks, square_mesh
from split import assert_trains_the_same, placed
from support import qkv
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import torch_vidrial as tv

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
wide = functools.partial(torch.randn, dtype=torch.float64)


def heads(batch=4, count=8, rows=6, **sizes):
    q, k, v = qkv("cpu", batch, count, rows, 4, dtype=torch.float64, **sizes)
    return {"q": q, "k": k, "v": v}


def tokens(key_heads=4, length=5):
    found = {name: x.transpose(1, 2) for name, x in heads(rows=length, key_heads=key_heads).items()}
    return found | {"log_g": -wide(4, length, key_heads).abs()}


def check(function, mesh, tensors, placements, result=None):
    """`placements` names the DTensors. `result` is how the first result must be placed."""

    def as_tuple(x):
        return x if isinstance(x, tuple) else (x,)

    def ours(**given):
        given |= {name: placed(given[name], mesh, as_tuple(x)) for name, x in placements.items()}
        found = as_tuple(function(**given))
        assert result is None or found[0].placements == as_tuple(result), found[0].placements
        return [x.full_tensor() for x in found]

    assert_trains_the_same(ours, function, **tensors)


def each(names, placement):
    return dict.fromkeys(names, placement)


class Scaled(NamedTuple):
    x: Annotated[torch.Tensor, tv.Role("mk", grad=True)]
    weight: Annotated[torch.Tensor, tv.Role("k", grad=True)]


@on_ranks()
def test_a_user_s_op_is_split_by_its_roles(mesh):
    op = tv.Op(
        "tests::scaled_sum", Scaled, results={"out": tv.Role("m", grad=True)},
        fake=lambda p: p.x.new_empty(len(p.x)), reference=lambda p: p.x @ p.weight, kernels=[],
    )  # fmt: skip
    tensors = {"x": wide(8, 12), "weight": wide(12)}
    check(op, mesh, tensors, {"x": S0, "weight": R}, S0)
    check(op, mesh, tensors, {"x": S1, "weight": S0}, Partial())


@on_ranks()
def test_a_convolution_splits_its_batch(mesh):
    tensors = {"input": wide(4, 4, 5, 6), "weight": wide(6, 4, 3, 3), "bias": wide(6)}
    for split in S0, S2:
        check(tv.conv2d, mesh, tensors, {"input": split, "weight": R, "bias": R})


@on_ranks()
def test_a_causal_convolution_splits_its_batch_or_its_channels(mesh):
    tensors = {"x": wide(4, 4, 6), "weight": wide(4, 3), "bias": wide(4)}
    convolve = functools.partial(tv.causal_conv1d, activation="silu")
    check(convolve, mesh, tensors, {"x": S0, "weight": R, "bias": R}, S0)
    check(convolve, mesh, tensors, {"x": S1, "weight": S0, "bias": S0}, S1)


@on_ranks()
def test_attention_with_every_option(mesh):
    attend = functools.partial(
        tv.attention, causal=True, window=(3, None), softcap=5.0, return_lse=True
    )
    lengths = {"q_lengths": torch.tensor([6, 2, 0, 5]), "kv_lengths": torch.tensor([6, 1, 3, 6])}
    for split, shape in itertools.product(
        (S0, S1), [(4, 8, 6, 6), (4, 1, 1, 6), (8, 6, 6), (6, 6)]
    ):
        tensors = heads(key_heads=4) | lengths | {"mask": wide(shape), "sinks": wide(8)}
        placements = each("qkv", split) | each(["mask", "sinks"], R)
        check(attend, mesh, tensors, placements, split)
    tensors["mask"] = torch.rand(4, 8, 6, 6) < 0.5
    check(attend, mesh, tensors, each([*"qkv", "mask"], S1) | each(["sinks", *lengths], S0), S1)


@on_ranks()
def test_matching_shards_send_nothing(mesh):
    for split, partial in ((S0, True), (S1, False)):
        given = {
            n: distribute_tensor(x, mesh, [split]).requires_grad_() for n, x in heads().items()
        }
        sinks = distribute_tensor(wide(8), mesh, [R if partial else S0]).requires_grad_()
        with CommDebugMode() as traffic:
            out = tv.attention(**given, sinks=sinks)
            out.backward(out.detach())
        assert traffic.get_total_counts() == 0
        assert given["k"].grad.placements == (split,)
        assert sinks.grad.placements == (Partial() if partial else S0,)


@on_ranks(4)
def test_heads_that_do_not_divide(mesh):
    for query_heads, key_heads, of_keys, result in [
        (8, 2, R, S1),  # two ranks share a key head
        (32, 2, S1, S1),
        (7, 1, R, S1),
        (7, 7, S1, S1),
        (12, 6, S1, S0),  # a rank's queries would straddle two groups
        (12, 3, R, S0),
        (5, 5, S1, S0),  # the last rank would have none
    ]:
        tensors = heads(4, query_heads, key_heads=key_heads)
        check(tv.attention, mesh, tensors, {"q": S1} | each("kv", of_keys), result)
    check(tv.attention, mesh, heads(7), each("qkv", S0), S0)
    check(tv.attention, mesh, heads(1, 6, key_heads=3), each("qkv", S1), R)


@on_ranks()
def test_other_placements_are_moved(mesh):
    attend = functools.partial(tv.attention, causal=True)
    check(attend, mesh, heads(1, rows=8), each("qkv", S2), S1)
    check(attend, mesh, heads(), {"q": S0, "k": S1, "v": Shard(3)})
    check(attend, mesh, heads(), each("qkv", R), R)
    q, k, v = heads().values()
    shares = (DTensor.from_local(x / mesh.size(), mesh, [Partial()]) for x in (q, k, v))
    assert_same(attend(*shares).full_tensor(), attend(q, k, v))


@on_ranks(4)
def test_a_mesh_of_two_dimensions(_):
    for split, key_heads in (((S0, S1), 2), ((S1, S1), 2), ((S1, S1), 4), ((R, S1), 1)):
        tensors = heads(3, key_heads=key_heads) | {"sinks": wide(8), "mask": wide(3, 1, 6, 6)}
        placements = {"q": split} | each(["k", "v", "sinks", "mask"], (R, R))
        check(tv.attention, square_mesh(), tensors, placements, split)
    tensors = {"a": wide(7, 9), "b": wide(9, 5), "m": torch.tensor(5), "k": torch.tensor(6)}
    check(tv.matmul, square_mesh(), tensors, {"a": (S0, S1), "b": (R, S0)}, (S0, Partial()))
    check(tv.matmul, square_mesh(), tensors, {"a": (S0, S0), "b": (R, R)}, (S0, S0))


@on_ranks()
def test_sdpa(mesh):
    def attend(q, k, v, mask=None):
        return tv.scaled_dot_product_attention(q, k, v, mask, is_causal=True, enable_gqa=True)

    for split in (S0, S1):
        check(attend, mesh, heads(key_heads=4, keys=9), each("qkv", split), split)
        tensors = heads(7, 7) | {"mask": wide(6, 6)}
        check(attend, mesh, tensors, each("qkv", split) | {"mask": R}, split)
    check(attend, mesh, {n: x[0] for n, x in heads().items()}, each("qkv", S0), S0)


@on_ranks()
def test_packed_and_paged_attention(mesh):
    offsets = torch.tensor([0, 2, 2, 6])

    def packed(q, k, v):
        return tv.varlen_attention(q, k, v, offsets, offsets, causal=True, return_lse=True)

    tensors = {name: x[0].transpose(0, 1) for name, x in heads(key_heads=4).items()}
    check(packed, mesh, tensors, each("qkv", S1), S1)
    check(packed, mesh, tensors, each("qkv", S0), S1)

    q, pages = wide(4, 8, 1, 4), wide(2, 12, 4, 2, 4)
    cache = {"page_table": torch.randperm(12).view(4, 3), "kv_lengths": torch.tensor([6, 0, 3, 1])}
    for split, of_pages in ((S0, R), (S1, S1)):
        k, v = (placed(x, mesh, [of_pages]) for x in pages)
        out = tv.attention(placed(q, mesh, [split]), k, v, **cache)
        assert out.placements == (split,)
        assert_same(out.full_tensor(), tv.attention(q, *pages, **cache))


@on_ranks()
def test_dropout_is_that_of_the_first_rank(mesh):
    def attend(q, k, v):
        torch.manual_seed(dist.get_rank() if isinstance(q, DTensor) else 0)
        return tv.attention(q, k, v, dropout_p=0.5)

    for split in (S0, S1, R):
        check(attend, mesh, heads(key_heads=4), each("qkv", split), split)


@on_ranks()
def test_matmul(mesh):
    for a, b, result in ((S0, R, S0), (R, S1, S1), (S1, S0, Partial()), (S0, S1, None), (R, R, R)):
        tensors = {"a": wide(7, 11), "b": wide(11, 8)}
        check(tv.matmul, mesh, tensors, {"a": a, "b": b}, result)
        tensors["a"][5:], tensors["b"][4:] = torch.nan, torch.nan
        sizes = {"m": torch.tensor(5), "n": torch.tensor(99), "k": torch.tensor(4).int()}
        check(tv.matmul, mesh, tensors | sizes, {"a": a, "b": b}, result)
    tensors = {"a": wide(4, 8, 8), "b": wide(4, 8, 6), "m": torch.tensor([3, -1, 8, 5])}
    for a, b, result in ((S0, S0, S0), (S1, R, S1), (S2, S1, Partial())):
        check(tv.matmul, mesh, tensors, {"a": a, "b": b}, result)
    for a, b, result in ((S0, R, S0), (R, S1, S2)):
        check(tv.matmul, mesh, {"a": wide(4, 3, 8), "b": wide(8, 8)}, {"a": a, "b": b}, result)


@on_ranks()
def test_the_variations_of_matmul(mesh):
    for a, rows in ((S1, 4), (S0, 7)):
        check(tv.matmul, mesh, {"a": wide(rows, 8, 3), "b": wide(3, 5)}, {"a": a, "b": R}, a)
    tensors = {"a": wide(7, 8), "b_gate": wide(8, 12), "b_up": wide(8, 12)}
    for a, b, result in ((S0, R, S0), (R, S1, S1), (S1, S0, None)):
        check(tv.dual_matmul, mesh, tensors, {"a": a} | each(["b_gate", "b_up"], b), result)
    for shapes, a, b, result in [
        ([(9, 8), (3, 8, 4)], R, S2, S1),
        ([(9, 8), (3, 8, 4)], S1, S1, Partial()),
        ([(9, 8), (3, 8, 4)], S0, R, None),
        ([(3, 4, 8), (8, 9)], S1, R, S0),
        ([(4, 9), (9, 8)], R, S1, S2),
    ]:
        tensors = {
            "a": wide(shapes[0]),
            "b": wide(shapes[1]),
            "offs": torch.tensor([2, 2, 8]).int(),
        }
        check(tv.grouped_matmul, mesh, tensors, {"a": a, "b": b}, result)
    tensors = {"a": wide(9, 8), "b": wide(3, 8, 4), "bias": wide(3, 4), "offs": tensors["offs"]}
    for a, b, bias, result in ((R, S2, S1, S1), (S1, S1, R, None)):
        check(tv.grouped_matmul, mesh, tensors, {"a": a, "b": b, "bias": bias}, result)
    x, (codes, scales, scale) = wide(4, 64), tv.nvfp4.quantize(torch.randn(8, 64))
    for a, b, result in ((S0, R, S0), (R, S0, S1), (S1, S1, Partial())):
        pairs = (x, a), (codes, b), (scales.view(torch.uint8), b), (scale, R)
        out = tv.nvfp4.matmul(*(placed(x, mesh, [p]) for x, p in pairs))
        assert out.placements == (result,)
        assert_same(out.full_tensor(), tv.nvfp4.matmul(x, codes, scales, scale))
    whole = x, codes, scales.view(torch.uint8), scale, wide(8), torch.tensor([3])
    for a, b in (R, S0), (S1, S1):
        parts = [placed(x, mesh, [p]) for x, p in zip(whole, (a, b, b, R, R, R), strict=True)]
        for product in (
            lambda x, *w: tv.nvfp4.matmul(x, *w[:3], bias=w[3]),
            lambda x, *w: tv.nvfp4.dual_matmul(x, w[:3], w[:3]),
            lambda x, *w: tv.nvfp4.grouped_matmul(x, w[0][None], w[1][None], w[2], offs=w[4]),
        ):
            assert_same(product(*parts).full_tensor(), product(*whole))


@on_ranks()
def test_retention(mesh):
    retain = functools.partial(tv.power_retention, return_final_state=True)
    for split, of_state, key_heads, result in [
        (S0, S0, 4, S0), (S2, S1, 4, S2), (S1, R, 4, S0), (S2, R, 1, S0),
    ]:  # fmt: skip
        tensors = tokens(key_heads=key_heads)
        placements = each(tensors, split) | {"initial_state": of_state}
        check(retain, mesh, tensors | {"initial_state": retain(**tensors)[1]}, placements, result)
    check(functools.partial(tv.power_retention, deg=4), mesh, tokens(), each(tokens(), S2), S2)


@on_ranks()
def test_the_step_updates_each_rank_s_state(mesh):
    before, token = tv.power_retention(**tokens(), return_final_state=True)[1], tokens(length=1)
    after = before.clone()
    expected = tv.power_retention_step(**token, state=after)
    for split, of_state in ((S0, S0), (S2, S1), (S0, S1), (S2, R)):
        with torch.inference_mode(split == S0):
            state = distribute_tensor(before.clone(), mesh, [of_state])
            given = {name: distribute_tensor(x, mesh, [split]) for name, x in token.items()}
            assert_same(tv.power_retention_step(**given, state=state).full_tensor(), expected)
            assert_same(state.full_tensor(), after)
    with pytest.raises(ValueError, match="updates it in place"):
        tv.power_retention_step(**given, state=distribute_tensor(before, mesh, [S2]))


@on_ranks(2)
def test_parameters_without_gradients(mesh):
    a, b = wide(4, 6), wide(6, 8)
    given = [torch.nn.Parameter(distribute_tensor(x, mesh, [S0])) for x in (a, b)]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(tv.matmul(*given).full_tensor(), a @ b)


@on_ranks(2)
def test_compiled(mesh):
    def model(q, k, v, b):
        out = tv.attention(q, k, v, causal=True)
        out = tv.power_retention(*[out.transpose(1, 2)] * 3)
        return tv.matmul(out.flatten(2), b)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")

    def either(**given):
        return (compiled if isinstance(given["q"], DTensor) else model)(**given)

    check(either, mesh, heads() | {"b": wide(32, 3)}, each("qkv", S1) | {"b": S0}, Partial())
    assert torch.compiler.config.cache_key_tag == f" rank {dist.get_rank()}"


@on_ranks(4)
def test_bad_arguments_raise_before_anything_is_sent(mesh):
    q, k, v = (distribute_tensor(x, mesh, [S2]) for x in heads().values())
    elsewhere = distribute_tensor(wide(8), square_mesh(), [R, R])
    short = distribute_tensor(wide(2, 1, 6, 6), mesh, [R])
    with CommDebugMode() as traffic:
        with pytest.raises(TypeError, match="q is a DTensor, so sinks must be one too"):
            tv.attention(q, k, v, sinks=wide(8))
        with pytest.raises(ValueError, match="sinks is on DeviceMesh"):
            tv.attention(q, k, v, sinks=elsewhere)
        with pytest.raises(ValueError, match="does not broadcast"):
            tv.attention(q, k, v, mask=short, dropout_p=0.1)
    assert traffic.get_total_counts() == 0
