"""The cross-entropy example, and through it the core's unaligned rows and online log-sum-exp."""

import math

import pytest
import torch
import torch.nn.functional as F
from cross_entropy import (
    IGNORE_INDEX,
    cross_entropy,
    cross_entropy_backward,
    cross_entropy_with_gradient,
)
from devices import by_device

import torch_vidrial as tv

KERNELS = [cross_entropy, cross_entropy_backward, cross_entropy_with_gradient]
# With 8 rows and an odd number of classes, a row starts at every offset within 16 bytes.
LAYOUTS = {
    "odd": lambda x: x[:, :20_011].contiguous(),
    "aligned": lambda x: x[:, :16_384].contiguous(),
    "shorter than a load": lambda x: x[:, :3].contiguous(),
    "cut from wider rows": lambda x: x[:, 5:1000],
    "transposed": lambda x: x[:, :100].T.contiguous().T,
    "no rows": lambda x: x[:0],
}


def in_pytorch(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none"), logits.logsumexp(1)


def with_gradient(function, logits, targets, grads):
    logits = logits.detach().requires_grad_()
    results = function(logits, targets)
    grads = [grad.to(x.dtype) for grad, x in zip(grads, results, strict=True)]
    return *results, *torch.autograd.grad(results, logits, grads)


def assert_right(logits, targets):
    d_loss, d_lse = torch.rand(2, len(logits), device=logits.device)

    def expected(dtype):
        both = with_gradient(in_pytorch, logits.to(dtype), targets, (d_loss, d_lse))
        loss, _, gradient = with_gradient(
            in_pytorch, logits.to(dtype), targets, (d_loss, 0 * d_lse)
        )
        return *both, loss, gradient

    found = with_gradient(cross_entropy, logits, targets, (d_loss, d_lse))
    found += cross_entropy_with_gradient(logits, targets, d_loss)
    for x, exact, plain in zip(found, expected(torch.double), expected(torch.float), strict=True):
        tv.testing.assert_accurate(x, exact=exact, plain=plain.to(x.dtype), inputs=[logits])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.emulates(0)
def test_losses_and_gradients(device, layout, dtype):
    assert_right(*inputs_in(layout, device, dtype))


def inputs_in(layout, device, dtype=torch.bfloat16):
    logits = LAYOUTS[layout](3 * torch.randn(8, 20_011, device=device, dtype=dtype))
    classes = logits.shape[1]
    targets = torch.tensor([0, classes - 1, IGNORE_INDEX, *torch.randint(classes, (5,))])
    return logits, targets[: len(logits)].to(device)


@pytest.mark.kernels
def test_every_layout_masked_logits_and_targets_that_are_no_class(device):
    """One test, so that its emulated case compiles the kernels once."""
    for layout in LAYOUTS:
        assert_right(*inputs_in(layout, device))

    logits, targets = inputs_in("odd", device)
    logits[0, 1:], logits[1, :-9] = -math.inf, -math.inf
    logits[3] -= 300
    assert_right(logits, targets)

    logits[5, 77], targets[6], targets[7] = math.nan, -1, 2**32 + 1
    for x in cross_entropy_with_gradient(logits, targets, torch.ones(8, device=device)):
        assert x[:5].isfinite().all() and x[5:].isnan().all()


@pytest.mark.kernels
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.definition.name)
@pytest.mark.emulates(0)
@pytest.mark.sampled(1)
def test_every_config(device, kernel):
    case = {"rows": by_device(device, 300, 3), "classes": 70_001}
    assert tv.testing.check_configs(kernel, *kernel.definition.example_inputs(device, case)) > 4


def test_targets_of_another_shape_or_dtype_are_refused():
    logits, targets = inputs_in("odd", "cpu")
    with pytest.raises(ValueError, match="a value for each row"):
        cross_entropy(logits, targets[1:])
    with pytest.raises(ValueError, match="int32 or int64"):
        cross_entropy(logits, targets.float())
