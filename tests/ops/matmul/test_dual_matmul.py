"""`tv.dual_matmul`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from devices import on_kernels
from products import ODD_LAYOUTS, assert_same_training, operands
from support import kernels_launched, peak_bytes

import torch_vidrial as tv
from torch_vidrial.ops.matmul import activations
from torch_vidrial.tracing.interpreter import Values

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def formula(a, b_gate, b_up, activation="silu"):
    return ACTIVATIONS.get(activation, activation)(a @ b_gate) * (a @ b_up)


def tensors(device, m=200, n=328, k=264, orders="rc", **options):
    a, b = operands(device, m, 2 * n, k, orders=orders, **options)
    gate, up = (x.clone() for x in (b / max(k, 1) ** 0.5).tensor_split(2, 1))
    return {"a": a, "b_gate": gate, "b_up": up}


def check(given, **options):
    out = tv.dual_matmul(**given, **options)
    exact = formula(**{name: x.double() for name, x in given.items()}, **options)
    assert out.dtype == given["a"].dtype
    tv.testing.assert_accurate(out, exact=exact, plain=formula(**given, **options))
    return out


def check_training(given, **options):
    ours, plain = (functools.partial(f, **options) for f in (tv.dual_matmul, formula))
    return assert_same_training(ours, plain, given)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.emulates(0)
def test_values_and_gradients(device, activation):
    check_training(tensors(device), activation=activation)


def swish(multiply, beta, **given):
    return multiply(**given, activation=lambda x: x * torch.sigmoid(1.5 * beta * x))


@pytest.mark.emulates(0)
def test_a_function_and_the_gradient_of_what_it_captures(device):
    given = tensors(device) | {"beta": torch.tensor(0.7, device=device)}
    assert_same_training(*(functools.partial(swish, f) for f in (tv.dual_matmul, formula)), given)


def test_a_function_compiles():
    torch.compiler.reset()
    given = tensors("cpu", 6, 5, 4) | {"beta": torch.tensor(0.7)}
    ours, plain = (functools.partial(swish, f) for f in (tv.dual_matmul, formula))
    assert_same_training(torch.compile(ours, backend="aot_eager", fullgraph=True), plain, given)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_shipped_graph_is_that_of_its_function(name):
    """By their values, for the releases of PyTorch may decompose a function differently."""
    x = torch.linspace(-30, 30, 601, dtype=torch.float64)
    shipped, fresh = (
        [Values(traced, [x])[node] for node in (traced.graph.value, traced.graph.derivative)]
        for traced in (activations.traced(name), activations.trace(name))
    )
    torch.testing.assert_close(shipped, fresh, rtol=1e-9, atol=1e-12)


@pytest.mark.emulates(0)
def test_a_named_activation_is_not_traced(device, monkeypatch):
    activations.traced.cache_clear()
    monkeypatch.setattr(tv.tracing, "trace", None)
    check_training(tensors(device))


def test_training_changes_no_bit_of_the_output(device):
    given = tensors(device)
    assert torch.equal(check(given), check_training(given)["out"])


@pytest.mark.emulates(0)
def test_float16_odd_sizes_and_the_other_orders(device):
    check_training(tensors(device, 131, 203, 77, "cr", dtype=torch.float16))


@pytest.mark.parametrize("shape", [(1, 8, 8), (17, 1032, 520), (1100, 2056, 72)])
def test_shapes(device, shape):
    check(tensors(device, *shape))


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_shapes(device, shape):
    check_training(tensors(device, *shape))


@pytest.mark.parametrize("layout", [*ODD_LAYOUTS, torch.Tensor.contiguous])
def test_one_weight_may_lie_differently(device, layout):
    given = tensors(device)
    check(given | {"b_up": layout(given["b_up"])})


def test_leading_dimensions_and_a_fused_weight(device):
    given = tensors(device)
    fused = torch.cat([given["b_gate"].T, given["b_up"].T])
    gate, up = fused.T.chunk(2, 1)
    check_training({"a": given["a"].view(4, 2, 25, -1), "b_gate": gate, "b_up": up})


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_huge_products_give_the_activations_limits(device, activation):
    given = tensors(device)
    given["b_gate"] *= 1e20
    given["b_up"] *= 1e-20
    found = tv.dual_matmul(
        **{k: x.requires_grad_() for k, x in given.items()}, activation=activation
    )
    found.sum().backward()
    a, gate, up = (x.detach().double().requires_grad_() for x in given.values())
    exact = F.relu(a @ gate) * (a @ up)
    exact.sum().backward()
    torch.testing.assert_close(found.double(), exact, atol=0.1, rtol=0.02)
    if on_kernels(device):  # PyTorch's own tanh form has NaN for a slope there
        torch.testing.assert_close(given["a"].grad.double(), a.grad, atol=0.05, rtol=0.02)


def test_a_weights_gradient_lies_as_the_weight_does(device):
    given = tensors(device)
    found = check_training(given)
    assert found["d_b_gate"].stride() == found["d_b_up"].stride() == given["b_up"].stride()


@pytest.mark.gpu
def test_inference_is_one_kernel_and_stores_only_its_output():
    given = tensors("cuda")
    assert kernels_launched(lambda: tv.dual_matmul(**given)) == ["vidrial_dual_matmul"]
    assert peak_bytes(lambda: tv.dual_matmul(**given)) == 2 * 200 * 328


def test_the_op_finds_the_products_again_if_it_has_not_kept_them(device):
    def op(a, b_gate, b_up):
        return torch.ops.vidrial.dual_matmul(a, b_gate, b_up)[0]

    assert_same_training(op, formula, tensors(device))


@pytest.mark.parametrize("activation", [*ACTIVATIONS, torch.tanh])
def test_second_and_forward_derivatives(activation):
    leaves = [x.requires_grad_() for x in tensors("cpu", 3, 4, 5, dtype=torch.float64).values()]
    function = functools.partial(tv.dual_matmul, activation=activation)
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves)


def test_autocast(device):
    given = tensors(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = tv.dual_matmul(**given)
    assert torch.equal(out, check({name: x.bfloat16() for name, x in given.items()}))


WRONG = {
    "a and b_up must have one floating-point dtype": lambda x: {"b_up": x["b_up"].half()},
    "a and b_gate must be": lambda x: {"b_gate": x["b_gate"][1:]},
    "must be matrices of one shape": lambda x: {"b_up": x["b_up"][:, 1:]},
    "b_up is on meta": lambda x: {"b_up": x["b_up"].to("meta")},
    "one of silu, gelu, gelu_tanh, not 'relu'": lambda x: {"activation": "relu"},
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments_are_named(message):
    given = tensors("cpu", 4, 5, 6)
    with pytest.raises((TypeError, ValueError), match=message):
        tv.dual_matmul(**given | WRONG[message](given))
