"""`tv.matmul`."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from devices import by_device, on_kernels
from products import ODD_LAYOUTS, assert_product, check, check_training, operands, sizes_of
from ragged import integers
from support import captured, kernels_launched

import torch_vidrial as tv

gpu = pytest.mark.gpu
# The first has too little K to be split, and the second is split.
both_kinds = pytest.mark.parametrize(
    "shape", [(200, 328, 264), (72, 136, 2056)], ids=["whole", "split"]
)


@both_kinds
@pytest.mark.parametrize("orders", ["rr", "rc", "cr", "cc"])
@pytest.mark.emulates(2)
def test_every_order_at_every_kind_of_edge(device, shape, orders):
    a, b = operands(device, *shape, orders=orders)
    check(a, b)
    for depth in (0, 1, 15, 16, 17, 63, 64, 65, shape[2] - 9):
        check(a, b, **sizes_of(device, k=depth, m=shape[0] - depth % 7, n=shape[1] - depth % 5))
    if on_kernels(device):
        assert kernels_launched(lambda: tv.matmul(a, b)) == ["vidrial_matmul"]


@both_kinds
@pytest.mark.emulates(0)
def test_float16_and_odd_sizes(device, shape):
    a, b = operands(device, *(size + 3 for size in shape), dtype=torch.float16)
    check(a, b)
    check(a, b, **sizes_of(device, m=1, n=33, k=shape[2] - 1))


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 8, 1)])
def test_tiny_and_empty_shapes(device, shape):
    check(*operands(device, *shape))


@both_kinds
def test_each_product_of_a_batch_has_its_own_sizes(device, shape):
    m, n, k = shape
    sizes = sizes_of(
        device, m=[m, 0, 65, 1, -3], n=[n, n, 1, 129, n], k=[k - 1, k, 0, k // 2, 1 << 30]
    )
    check_training(*operands(device, *shape, batch=(5,)), **sizes | {"n": sizes["n"].long()})


@both_kinds
def test_what_lies_past_a_size_changes_no_bit(device, shape):
    (a, b), (m, n, k) = operands(device, *shape, batch=(5,)), (size - 13 for size in shape)
    d_out = torch.randn(5, *shape[:2], device=device).bfloat16()

    def past(x, rows, cols, garbage):
        return F.pad(x[:, :rows, :cols], (0, 13, 0, 13), value=garbage)

    def run(garbage):
        leaves = past(a, m, k, garbage).requires_grad_(), past(b, k, n, garbage).requires_grad_()
        out = tv.matmul(*leaves, **sizes_of(device, m=m, n=n, k=k))
        return out, *torch.autograd.grad(out, leaves, past(d_out, m, n, garbage))

    assert all(map(torch.equal, run(0), run(math.nan)))


@pytest.mark.parametrize(("a_batch", "b_batch"), [((3,), ()), ((), (3,)), ((2, 1), (3,))])
@pytest.mark.emulates(0)
def test_batches_broadcast(device, a_batch, b_batch):
    a, b = operands(device, 200, 328, 264, a_batch)[0], operands(device, 200, 328, 264, b_batch)[1]
    batch = torch.broadcast_shapes(a_batch, b_batch)
    check_training(a, b, k=integers(100, device))
    check_training(a, b, m=torch.randint(201, batch, device=device))


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_layouts(device, layout):
    check(*map(layout, operands(device, 120, 632, 264)), k=integers(70, device))


@pytest.mark.kernels
def test_random_live_sizes_of_a_large_batch(device):
    *shape, count = by_device(device, (300, 520, 200, 40), (200, 328, 264, 5))
    a, b = operands(device, *shape, (count,))
    draw = random.Random(0).randint
    for _ in range(3):
        sizes = {
            name: [draw(-30, most) for _ in a] for name, most in zip("mnk", shape, strict=True)
        }
        check(a, b, **sizes_of(device, **sizes))


@gpu
@pytest.mark.parametrize("shape", [(4096, 4104, 1000), (33, 4096, 8192), (16, 4096, 8192)])
def test_large_products_repeat_to_the_bit(shape):
    (a, b), k = operands("cuda", *shape), integers(shape[2] - 5, "cuda")
    first = tv.matmul(a, b, k=k)
    assert_product(first, a, b, k=k)
    assert not torch.stack([(tv.matmul(a, b, k=k) != first).any() for _ in range(300)]).any()


@both_kinds
def test_one_graph_serves_every_size(device, shape):
    (a, b), sizes = operands(device, *shape), sizes_of(device, m=1, n=1, k=1)
    replay = captured(lambda: tv.matmul(a, b, **sizes))
    for live in (shape, (0, 0, 0), *[(size,) * 3 for size in (63, 64, 65)], shape):
        for size, value in zip(sizes.values(), live, strict=True):
            size.fill_(value)
        assert_product(replay(), a, b, **sizes)


def test_autocast(device):
    a, b = operands(device, 200, 248, 248, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = tv.matmul(a.requires_grad_(), b.bfloat16())
    assert_product(out.detach(), a.detach().bfloat16(), b.bfloat16())
    assert torch.autograd.grad(out.sum(), a)[0].dtype == torch.float32


def test_second_and_forward_derivatives():
    leaves = [x.requires_grad_() for x in operands("cpu", 4, 5, 6, (2,), dtype=torch.float64)]
    sizes = sizes_of("cpu", m=[3, 4], n=4, k=[6, 2])
    assert torch.autograd.gradcheck(
        lambda a, b: tv.matmul(a, b, **sizes), leaves, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(lambda a, b: tv.matmul(a, b, **sizes), leaves)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_vmap(device, batch):
    a, b = operands(device, 200, 328, 264, (3, *batch))
    k = integers([5, 264, 70], device)
    out = torch.vmap(lambda a, k: tv.matmul(a, b[0], k=k))(a, k)
    assert_product(out, a, b[0], k=k.view(3, *[1] * len(batch)))


@pytest.mark.kernels
def test_float64_takes_the_fallback(device, lenient):
    with pytest.warns(tv.FallbackWarning, match="not torch.float64"):
        check(*operands(device, 9, 8, 7, dtype=torch.float64), k=integers(3, device))


WRONG = {
    "one floating-point dtype": lambda a, b: (a, b.half(), {}),
    r"\(..., M, K\) and \(..., K, N\)": lambda a, b: (a, b[:, 1:], {}),
    r"but have shapes \(6,\)": lambda a, b: (a[0, 0], b, {}),
    "b is on meta": lambda a, b: (a, b.to("meta"), {}),
    "do not broadcast": lambda a, b: (a, b[:2], {}),
    "k must be a tensor, not int": lambda a, b: (a[0], b[0], {"k": 3}),
    "m must be int32 or int64": lambda a, b: (a, b, {"m": torch.tensor(1.0)}),
    "n is on meta": lambda a, b: (a, b, {"n": integers(1, "meta")}),
    "k must be one size with no dimensions, or": lambda a, b: (
        a,
        b,
        {"k": integers([1, 2], "cpu")},
    ),
    "k must be one size with no dimensions, but": lambda a, b: (
        a[0],
        b[0],
        {"k": integers([1, 2], "cpu")},
    ),
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments_are_named(message):
    a, b, sizes = WRONG[message](*operands("cpu", 4, 5, 6, (3,)))
    with pytest.raises((TypeError, ValueError), match=message):
        tv.matmul(a, b, **sizes)
