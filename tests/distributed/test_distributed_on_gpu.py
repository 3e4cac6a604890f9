"""The kernels under DTensor and context parallelism, with the ranks sharing one card."""

import functools
import math

import pytest
import retention_formula
import torch
from processes import Group
from split import on_even_shards, split_attention, split_retention
from support import assert_trains_alike, plain_attention, qkv

import torch_vidrial as tv


def heads(device, batch=2, key_heads=2):
    """The pieces are no multiple of a tile."""
    return dict(zip("qkv", qkv(device, batch, 8, 600, key_heads=key_heads), strict=True))


def check_split_attention(mesh, tensors, strategy, layout="zigzag", **options):
    ours = functools.partial(split_attention(mesh, layout), strategy=strategy, **options)
    assert_trains_alike(ours, functools.partial(plain_attention, **options), **tensors)


def causal_attention(mesh):
    tensors = heads(mesh.device_type)
    check_split_attention(mesh, tensors, "all_to_all", causal=True, return_lse=True)
    check_split_attention(mesh, tensors, "ring", "contiguous", causal=True)
    check_split_attention(mesh, tensors, "ring")
    tensors["sinks"] = torch.randn(8, device=mesh.device_type)
    check_split_attention(mesh, tensors, "ring", causal=True, return_lse=True)


def windowed_attention(mesh):
    check_split_attention(mesh, heads(mesh.device_type), "ring", causal=True, window=(330, 0))


def retention(mesh):
    def tokens(length):
        return retention_formula.tokens(mesh.device_type, length, heads=8, key_heads=4)

    inputs = tokens(1200)
    inputs[3][0, 700] = -math.inf
    initial = retention_formula.state_of(*tokens(100)[1:]).float()
    trained = functools.partial(retention_formula.trained, return_final_state=True)
    exact = trained(retention_formula.quadratic, *inputs, initial, wide=True)
    for strategy, layout in ("state", "zigzag"), ("state", "contiguous"), ("all_to_all", "zigzag"):
        actual = trained(split_retention(mesh, layout), *inputs, initial, strategy=strategy)
        for name, x in exact.items():
            retention_formula.assert_close(actual[name], x, name=name)


def dtensor_attention(mesh):
    options = {"causal": True, "dropout_p": 0.25}
    for batch, key_heads, dims in [
        (4, 2, {"q": 0, "k": 0, "v": 0}),
        (1, 4, {"q": 1, "k": 1, "v": 1}),
        (1, 1, {"q": 1, "k": None, "v": None}),
    ]:
        ours = on_even_shards(functools.partial(tv.attention, **options), mesh, **dims)
        formula = functools.partial(plain_attention, **options)
        assert_trains_alike(ours, formula, **heads(mesh.device_type, batch, key_heads))


def dtensor_matmul(mesh):
    a, b = torch.randn(2, 256, 256, device=mesh.device_type).bfloat16()
    for dims in ({"a": 0, "b": None}, {"a": None, "b": 1}, {"a": 1, "b": 0}):
        ours = on_even_shards(tv.matmul, mesh, **dims)
        assert_trains_alike(lambda q, v, ours=ours: ours(a=q, b=v), lambda q, v: q @ v, q=a, v=b)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "check", [causal_attention, windowed_attention, retention, dtensor_attention, dtensor_matmul]
)
@pytest.mark.gpu_cases(1)
def test_the_ranks_equal_one_process(check):
    groups = [Group(count, "cuda") for count in (2, 4)]  # the second starts while the first works
    try:
        for group in groups:
            group.run(check)
    finally:
        for group in groups:
            group.stop()
