"""No op gives a derivative of zero in silence, and torch.func differentiates those that train."""

import every_op
import flawed
import pytest
import rms_norm
import softmax
import strided_copy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

import torch_vidrial as tv
from torch_vidrial.jit.call import tensors_in
from torch_vidrial.ops.matmul import reference
from torch_vidrial.ops.matmul.params import GroupedParams

pytestmark = pytest.mark.emulates(0)
EXAMPLES = {
    "rms_norm": (rms_norm.rms_norm, [(5, 8), (8,)]),
    "softmax": (softmax.softmax, [(5, 8)]),
    "copy_": (strided_copy.copy_, [(5, 8), (5, 8)]),
}
# The backward ops count their dependence on these towards the forward's inputs, which made them.
FORWARD_RESULTS = {"out", "lse", "statistics", "final_state", "remainders", "shifts"}
REFUSALS = "forward only", "no forward-mode derivative", "modified by an inplace operation"


def by_jvp(function, x):
    return torch.func.jvp(function, (x,), (torch.randn_like(x),))[1]


def by_dual_tensors(function, x):
    with forward_ad.dual_level():
        results = function(forward_ad.make_dual(x, torch.randn_like(x)))
        return [forward_ad.unpack_dual(y).tangent for y in results]


def by_vjp(function, x):
    results, pull_back = torch.func.vjp(function, x)
    return pull_back([torch.randn_like(y) for y in results])


def by_autograd(function, x):
    x = x.detach().requires_grad_()
    results = [y for y in function(x) if y.requires_grad]
    return torch.autograd.grad(results, x, [torch.randn_like(y) for y in results])


def of_one_input(op, inputs, position):
    """Its floating-point results, with the inputs that it updates."""

    def function(x):
        given = [*inputs[:position], x, *inputs[position + 1 :]]
        given = [y.clone() if torch.is_tensor(y) else y for y in given]
        updated = [y for y, it in zip(given, op._schema.arguments, strict=False) if it.alias_info]
        return [y for y in tensors_in(op(*given)) + updated if y.is_floating_point()]

    return function


@pytest.mark.parametrize("name", [*every_op.NAMES, *EXAMPLES])
def test_a_result_that_depends_on_an_input_has_a_derivative_or_raises(name):
    if name in EXAMPLES:
        op, inputs = EXAMPLES[name][0].op, [torch.randn(shape) for shape in EXAMPLES[name][1]]
    else:
        op, inputs = every_op.op_named(name), every_op.inputs_of(name, "cpu")
    of_backward = name in (
        "_attention_backward",
        "_flex_attention_backward",
        "_power_retention_backward",
    )
    for position, (x, parameter) in enumerate(zip(inputs, op._schema.arguments, strict=False)):
        floating = torch.is_tensor(x) and x.is_floating_point() and x.element_size() > 1
        if not floating or (of_backward and parameter.name in FORWARD_RESULTS):
            continue
        function = of_one_input(op, inputs, position)
        pairs = zip(function(x), function(x * 1.25), strict=True)
        depends = [not a.allclose(b, rtol=0.05, atol=1e-3, equal_nan=True) for a, b in pairs]
        for way in (by_jvp, by_dual_tensors, by_vjp, by_autograd) if any(depends) else ():
            try:
                found = way(function, x)
            except RuntimeError as error:
                assert any(words in str(error) for words in REFUSALS), parameter.name
                continue
            expected = depends if way in (by_jvp, by_dual_tensors) else [True]
            for wanted, derivative in zip(expected, found, strict=True):
                assert not wanted or derivative.any(), (parameter.name, way.__name__)


def products(device):
    """Our function, PyTorch's, and the shapes of their inputs."""
    offs, k = torch.tensor([3, 3, 8], device=device), torch.tensor(9, device=device)
    return {
        "matmul": (
            lambda a, b: tv.matmul(a, b, k=k),
            lambda a, b: a[:, :9] @ b[:9],
            [(8, 16), (16, 8)],
        ),
        "the matmul op": (torch.ops.vidrial.matmul, torch.matmul, [(2, 4, 16), (2, 16, 8)]),
        "dual": (
            tv.dual_matmul,
            lambda a, gate, up: F.silu(a @ gate) * (a @ up),
            [(8, 16), (16, 8), (16, 8)],
        ),
        "grouped": (
            lambda a, b: tv.grouped_matmul(a, b, offs=offs),
            lambda a, b: reference.grouped_matmul(GroupedParams(a, b, offs)),
            [(8, 16), (3, 16, 8)],
        ),
        "a user's kernel": (
            rms_norm.rms_norm.op,
            lambda x, weight: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight,
            [(4, 16), (16,)],
        ),
    }


def differentiated(way, function, *inputs):
    every = tuple(range(len(inputs)))
    grad = torch.func.grad(lambda *x: function(*x).square().sum(), every)
    if way == "grad":
        return grad(*inputs)
    if way == "vjp":
        out, pull_back = torch.func.vjp(function, *inputs)
        with torch.no_grad():
            return pull_back(out)
    if way == "jacrev":
        return torch.func.jacrev(function, every)(*inputs)
    if way == "vmap of grad":
        dims = (0, *[None] * len(inputs[1:]))
        return torch.vmap(grad, dims)(torch.stack([inputs[0], inputs[0].flip(0)]), *inputs[1:])
    if way == "grad of vmap":
        mapped = torch.vmap(function, (0, *[None] * len(inputs[1:])))
        return differentiated("grad", mapped, torch.stack([inputs[0]] * 2), *inputs[1:])
    if way == "grad of grad":
        return torch.func.grad(lambda *x: grad(*x)[0].square().sum(), every)(*inputs)
    outer = {"jvp": function, "jvp of grad": grad}[way]
    return tensors_in(torch.func.jvp(outer, inputs, tuple(x.flip(0) for x in inputs))[1])


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # no vmap rule for the user's
@pytest.mark.parametrize("way", ["grad", "vjp", "jacrev", "vmap of grad", "grad of vmap"])
@pytest.mark.parametrize("name", products("cpu"))
def test_torch_func_finds_gradients_with_no_fallback(device, name, way, monkeypatch):
    monkeypatch.setattr(tv.Op, "in_pytorch", None)  # which is silent on the CPU
    ours, formula, shapes = products(device)[name]
    inputs = [torch.randn(shape, device=device).bfloat16() for shape in shapes]
    exact = differentiated(way, formula, *(x.double() for x in inputs))
    for found, expected in zip(differentiated(way, ours, *inputs), exact, strict=True):
        # A few roundings to 8 bits.
        assert found.dtype == torch.bfloat16
        assert (found - expected).norm() <= 2**-6 * expected.norm()


@pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")
@pytest.mark.parametrize("way", ["grad", "grad of grad", "jvp", "jvp of grad"])
@pytest.mark.parametrize("name", products("cpu"))
def test_derivatives_of_each_order_and_mode_are_exact(device, lenient, name, way):
    ours, formula, shapes = products(device)[name]
    inputs = [torch.randn(shape, device=device, dtype=torch.float64) for shape in shapes]
    torch.testing.assert_close(*(differentiated(way, f, *inputs) for f in (ours, formula)))


@pytest.mark.parametrize("way", [by_jvp, by_dual_tensors])
def test_forward_mode_under_torch_compile_is_right_or_raises(way):
    x, weight = torch.randn(1, 1, 8, 16), torch.randn(16, 8)

    def tangents(function, compiled):
        torch.compiler.reset()
        torch.manual_seed(0)
        run = torch.compile(way, backend="aot_eager") if compiled else way
        return list(run(lambda x: [function(x)], x))

    found = tangents(lambda x: tv.matmul(x, weight), True)
    torch.testing.assert_close(found, tangents(lambda x: x @ weight, False))
    for op in lambda x: torch.ops.vidrial.matmul(x[0, 0], weight), lambda x: tv.attention(x, x, x):
        try:
            found = tangents(op, True)
        except RuntimeError as error:
            assert "no forward-mode derivative under torch.compile" in str(error)
        else:  # as in PyTorch 2.16
            torch.testing.assert_close(found, tangents(op, False))


def test_forward_mode_through_the_backward_of_retention():
    q, k, v, d_out, tangent = torch.randn(5, 1, 8, 2, 4, dtype=torch.float64)
    pull_back = torch.func.vjp(tv.power_retention, q, k, v)[1]
    # It is linear.
    torch.testing.assert_close(
        torch.func.jvp(pull_back, (d_out,), (tangent,))[1], pull_back(tangent)
    )


def test_the_global_scale_of_an_nvfp4_weight_is_not_detached():
    codes, scales, scale = tv.nvfp4.quantize(torch.randn(8, 32))
    unit = tv.nvfp4.dequantize(codes, scales, torch.ones(()), dtype=torch.float32)
    weight = tv.nvfp4.dequantize(codes, scales, scale.requires_grad_(), dtype=torch.float32)
    torch.testing.assert_close(torch.autograd.grad(weight.sum(), scale)[0], unit.sum())
    with pytest.raises(RuntimeError, match="forward only"):
        tv.nvfp4.matmul(torch.randn(4, 32), codes, scales, scale).sum().backward()


def define_sum(backward):
    def setup_context(ctx, inputs, output):
        ctx.factor, ctx.seen = inputs[2], (ctx.needs_input_grad, type(output))

    @tv.kernel(
        "tests::scaled_sum",
        reference=lambda x, others, factor: [factor * (x + sum(others)), x + 1],
        backward=backward,
        setup_context=setup_context,
        **flawed.options(),
    )
    def scaled_sum(x: Tensor, others: list[Tensor], factor: float = 2.0) -> tv.Call[list[Tensor]]:
        return tv.Call([torch.empty_like(x), torch.empty_like(x)])

    return scaled_sum


def test_a_backward_gets_lists_and_defaults_as_from_register_autograd():
    def backward(ctx, d_results):
        assert ctx.seen == (ctx.needs_input_grad, list) == ((True, [False, True], False), list)
        flow = ctx.factor * d_results[0]
        return flow + d_results[1], [None, flow]

    x, y = (torch.ones(1, requires_grad=True) for _ in "xy")
    total = sum(define_sum(backward)(x, [torch.ones(1), y]))
    assert [float(d) for d in torch.autograd.grad(total, (x, y))] == [3, 2]


def test_a_backward_that_leaves_out_a_needed_gradient_raises():
    x, y = (torch.ones(1, requires_grad=True) for _ in "xy")
    with pytest.raises(RuntimeError, match="tests::scaled_sum returned 1 gradients for 3 inputs"):
        define_sum(lambda ctx, d_results: d_results[0])(x, [y])[0].backward()
