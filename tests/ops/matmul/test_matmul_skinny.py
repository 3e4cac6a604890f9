"""`tv.matmul` with up to 32 rows or columns."""

import math

import pytest
import torch
import torch.nn.functional as F
from devices import large
from products import assert_product, check, check_training, operands, sizes_of
from support import captured, kernels_launched

import torch_vidrial as tv

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("orders", ["rr", "rc", "cr", "cc"])
@pytest.mark.parametrize("narrow", [1, 7, 16, 17, 32])
def test_either_side_may_be_the_narrow_one(device, narrow, orders):
    for m, n in (narrow, 1003), (1003, narrow):
        check(*operands(device, m, n, 2059, orders=orders))


@pytest.mark.parametrize(
    ("n", "k"),
    [(1, 256), (64, 7000), (9000, 264), large(64, 70_000), large(4096, 4096), large(40_000, 520)],
)
@pytest.mark.parametrize("orders", ["rr", "rc"])
def test_tiles_are_shared_by_many_blocks_or_by_none(device, n, k, orders):
    a, b = operands(device, 5, n + -n % 8, k, orders=orders)
    check(a, b[:, :n])
    assert kernels_launched(lambda: tv.matmul(a, b)) == ["vidrial_skinny_matmul"]


@pytest.mark.emulates(0)
def test_float16(device):
    check(*operands(device, 3, 1000, 2056, orders="rc", dtype=torch.float16))


def test_each_product_of_a_batch_has_its_own_sizes(device):
    sizes = {"m": [9, 0, 4, 1, 99], "n": [520, 520, 1, 129, 300], "k": [2055, 9, 0, 1028, 1 << 30]}
    check_training(*operands(device, 9, 520, 2056, batch=(5,)), **sizes_of(device, **sizes))


def test_one_graph_serves_every_size_and_reads_nothing_past_it(device):
    shape = 16, 1000, 2056
    (a, b), sizes = operands(device, *shape, orders="rc"), sizes_of(device, m=1, n=1, k=1)
    given_a, given_b = a.clone(), b.clone()
    replay = captured(lambda: tv.matmul(given_a, given_b, **sizes))
    for m, n, k in shape, (0, 0, 0), (1, 63, 65), (15, 65, 1999), (3, 999, 16), shape:
        for size, value in zip(sizes.values(), (m, n, k), strict=True):
            size.fill_(value)
        given_a.copy_(F.pad(a[:m, :k], (0, 2056 - k, 0, 16 - m), value=math.nan))
        given_b.copy_(F.pad(b[:k, :n], (0, 1000 - n, 0, 2056 - k), value=math.nan))
        assert_product(replay(), a, b, **sizes)


@pytest.mark.gpu
def test_a_chain_waits_for_the_product_before_it():
    """Each starts early, and must read its operands only once the last has written them."""
    x, weight = operands("cuda", 16, 2048, 2048, orders="rc")
    weight = weight / 2048**0.5

    def chain(between):
        y = x
        for _ in range(20):
            y = between(tv.matmul(y, weight))
        return y

    in_step = chain(lambda y: torch.cuda.synchronize() or y)
    replay = captured(lambda: chain(lambda y: y))
    assert all(torch.equal(replay(), in_step) for _ in range(50))
