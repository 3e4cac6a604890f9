"""The accuracy bound: it rejects wrong results, and accepts those that only round differently."""

import math

import pytest
import small_flaws
import torch
from small_flaws import FLAWS, NO_SOFTMAX, NONE, Tuning

import torch_vidrial as tv
from torch_vidrial.ops.attention.kernels.backward import gradient_pass
from torch_vidrial.ops.attention.kernels.forward import forward

gpu = pytest.mark.gpu
# With this many classes, a light row's softmax is still within 2^-20 of the largest value.
CLASSES = {small_flaws.LIGHT_ROWS_NEGATED: 1000}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_plain_formula_has_tf32_products_where_they_are_allowed(matmul_precision, mode):
    a, b = torch.full((2, 1, 2), 1 + 3 * 2**-12), torch.eye(2)
    for precision, expected in ("highest", 1 + 3 * 2**-12), ("high", 1 + 2**-10):
        matmul_precision(precision)
        with mode(), tv.testing.at_matmul_precision():
            found = [a @ b, torch.einsum("bik,kj->bij", a, b), torch.nn.functional.linear(b, a[0])]
            assert [x.max().item() for x in found] == [expected] * 3
            assert (a.double() @ b.double() == a).all()


def test_the_largest_error():
    exact = torch.tensor([1, 0, -math.inf], dtype=torch.float64)
    plain = exact + torch.tensor([0, 0.01, 0])

    def check(*values):
        tv.testing.assert_accurate(torch.tensor(values).bfloat16(), exact=exact, plain=plain)

    check(1, 0.027, -math.inf)  # twice 0.01, and an ulp of 1 / 128
    for wrong in [(1, 0.029, -math.inf), (math.nan, 0, -math.inf), (1, 0, -1e30), (1, 0)]:
        with pytest.raises(AssertionError):
            check(*wrong)


def test_a_huge_mask_does_not_widen_the_bound_of_a_sweep():
    for kernel in (forward.definition, gradient_pass.definition):
        inputs = kernel.example_inputs("cpu", {"batch": 1, "heads": 1, "length": 8, "mask": "bias"})
        inputs[0].mask[..., 0] = torch.finfo(torch.bfloat16).min
        assert 1 < kernel.scale_of(inputs) < 10


def assert_cross_entropy(flaw, logits, lse, *rest):
    exact = small_flaws.formula(logits.double(), lse.double(), *rest)
    plain = small_flaws.formula(logits, lse, *rest)
    found = small_flaws.formula(logits, lse, *rest, flaw)
    tv.testing.assert_accurate(found, exact=exact, plain=plain, inputs=[logits])


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flaw_in_the_small_values_is_rejected(flaw):
    inputs = small_flaws.example("cpu", classes=CLASSES.get(flaw, 50_000))
    assert_cross_entropy(NONE, *inputs)
    with pytest.raises(AssertionError, match=r"values of a size near .* are too (small|large)"):
        assert_cross_entropy(flaw, *inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rows", [1, 8])
def test_a_missing_softmax_is_rejected_however_small_the_gradient(dtype, rows):
    logits, lse, targets, d_loss = small_flaws.example("cpu", rows)
    d_loss *= 1 if dtype == torch.float16 else 1e-6
    with pytest.raises(AssertionError, match=r"too small|are off by"):
        assert_cross_entropy(NO_SOFTMAX, logits.to(dtype), lse, targets, d_loss)


@pytest.mark.parametrize("copies", [1, 200])
def test_noise_in_what_is_small_by_cancellation_is_accepted(copies):
    for _ in range(20):
        weights = torch.randn(2000 // copies, 300).softmax(1).repeat(copies, 1)
        values = torch.randn(300, 64).bfloat16().float()
        exact = weights.double() @ values.double()
        found = (weights.bfloat16().float() @ values).bfloat16()
        tv.testing.assert_accurate(found, exact=exact, plain=exact.bfloat16())


@pytest.mark.kernels
@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.emulates(0)
def test_each_wrong_kernel_is_rejected(device, flaw):
    inputs = small_flaws.example(device, classes=CLASSES.get(flaw, 50_000))
    with pytest.raises(AssertionError, match=f"1 of 2 configs failed:\n  flaw={flaw}: .*are too"):
        tv.testing.check_configs(
            small_flaws.define(), *inputs, tunings=[Tuning(flaw), Tuning(NONE)]
        )


@gpu
def test_a_sweep_keeps_the_only_right_kernel(no_records):
    kernel = small_flaws.define(valid=lambda spec, tuning, gpu: tuning.flaw not in CLASSES)
    with pytest.warns(tv.TuningWarning, match="5 configs .* are wrong"), tv.autotune() as session:
        kernel(*small_flaws.example("cuda"))
    assert [record.tuning for record in session.records] == [{"flaw": NONE}]


@pytest.mark.kernels
@pytest.mark.emulates(0)
def test_a_kernels_own_check_takes_the_place_of_the_bound(device):
    def rows_add_up(actual, exact, logits, lse, targets, d_loss):
        assert exact[0].dtype == torch.float64 and logits.dtype == torch.bfloat16
        return "a row does not add up to zero" if actual[0].sum(1).abs().max() > 0.1 else None

    def close(actual, exact, *inputs):
        torch.testing.assert_close(actual[0].double(), exact[0], rtol=0.01, atol=0)

    def check(own, *flaws):
        kernel, tunings = small_flaws.define(check=own), map(Tuning, flaws)
        return tv.testing.check_configs(kernel, *small_flaws.example(device), tunings=tunings)

    assert check(rows_add_up, NONE, small_flaws.NEXT_COLUMN) == 2
    for own, reason in (rows_add_up, "a row does not add up"), (close, "not close"):
        with pytest.raises(AssertionError, match=f"1 of 2 .*\n.*its check says: .*{reason}"):
            check(own, NONE, NO_SOFTMAX)
    with pytest.raises(TypeError, match="a reason or None, not False"):
        check(lambda *_: False, NONE)
