"""What the tests of the matrix products share."""

import itertools

import torch
import torch.nn.functional as F
from ragged import integers
from support import results_and_gradients

import torch_vidrial as tv

ODD_LAYOUTS = [
    lambda x: x.repeat_interleave(2, -1)[:, ::2],
    lambda x: F.pad(x, (1, 2))[:, 1:-2],
    lambda x: x[:1].expand_as(x),
    lambda x: x[:1, :1].expand_as(x),
    torch._neg_view,
]


def operands(device, m, n, k, batch=(), orders="rr", dtype=torch.bfloat16):
    """`orders` says of each whether it is row-major or column-major."""
    a, b = (torch.randn(*batch, *shape, device=device).to(dtype) for shape in ((m, k), (k, n)))
    return [
        x.mT.contiguous().mT if order == "c" else x for x, order in zip((a, b), orders, strict=True)
    ]


def sliced_product(a, b, m=None, n=None, k=None):
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    products = []
    for index in itertools.product(*map(range, batch)):
        rows, cols, depth = (
            None if x is None else max(x.expand(batch)[index].item(), 0) for x in (m, n, k)
        )
        live = a[index][:rows, :depth] @ b[index][:depth, :cols]
        products.append(F.pad(live, (0, b.shape[-1] - live.shape[1], 0, a.shape[-2] - len(live))))
    return torch.stack(products).view(*batch, a.shape[-2], b.shape[-1])


def assert_product(out, a, b, **sizes):
    exact, plain = sliced_product(a.double(), b.double(), **sizes), sliced_product(a, b, **sizes)
    assert out.dtype == a.dtype
    tv.testing.assert_accurate(out, exact=exact, plain=plain, inputs=[a, b])
    assert (out[exact == 0] == 0).all()


def check(a, b, **sizes):
    assert_product(tv.matmul(a, b, **sizes), a, b, **sizes)


def assert_same_training(ours, formula, tensors):
    found, plain = (results_and_gradients(f, tensors) for f in (ours, formula))
    for name, exact in results_and_gradients(formula, tensors, wide=True).items():
        inputs = tensors.values()
        tv.testing.assert_accurate(found[name], exact=exact, plain=plain[name], inputs=inputs)
    return found


def check_training(a, b, **sizes):
    assert_same_training(tv.matmul, sliced_product, {"a": a, "b": b, **sizes})


def sizes_of(device, **sizes):
    return {name: integers(value, device) for name, value in sizes.items()}
