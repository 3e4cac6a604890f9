"""The attention that the tutorial ends in."""

import pytest
import torch
import torch.nn.functional as F
from flash_attention import attention, reference

import torch_vidrial as tv


@pytest.mark.kernels
@pytest.mark.emulates(2)
@pytest.mark.parametrize(
    ("dtype", "precision", "size", "causal"),
    [
        (torch.float32, "highest", 64, True),
        (torch.float32, "high", 64, False),
        (torch.bfloat16, "highest", 128, True),
    ],
)
def test_it_is_right_with_an_edge_in_each_tile(
    device, matmul_precision, dtype, precision, size, causal
):
    matmul_precision(precision)
    for length, keys in (200, 150), (70, 333), (1, 1):
        q, k, v = (
            torch.randn(2, 2, n, size, device=device).to(dtype) for n in (length, keys, keys)
        )
        with tv.testing.at_matmul_precision():
            plain = reference(q, k, v, causal)
        exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal)
        tv.testing.assert_accurate(attention(q, k, v, causal), exact=exact, plain=plain, inputs=[v])


def test_shapes_that_do_not_fit_are_refused():
    q = torch.randn(1, 2, 8, 64)
    for k, v in (q[:, :1], q[:, :1]), (q, q[:, :, :4]), (q[..., :32], q[..., :32]), (q[0], q[0]):
        with pytest.raises(ValueError, match="k and v"):
            attention(q, k, v)
