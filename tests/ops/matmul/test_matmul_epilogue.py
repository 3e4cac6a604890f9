"""`tv.matmul(..., epilogue=)`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from config_checks import assert_every_setting_is_right
from devices import by_device
from products import assert_same_training, operands, sizes_of, sliced_product
from support import HOPPER, captured, kernels_launched

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.ops.matmul.kernels import cases, product, skinny
from torch_vidrial.ops.matmul.params import FusedParams
from torch_vidrial.tuning import selection

pytestmark = pytest.mark.emulates(0)


def bias_and_gelu(x, row, col, bias):
    return F.gelu(x + bias[col])


def add_residual(x, row, col, residual):
    return x + residual[row, col]


def scales(x, row, col, by_row, by_col):
    return x * by_row[row] * by_col[col]


def every_load(x, row, col, bias, by_row, residual, scalar):
    return F.silu(x * by_row[row] + bias[col]) * residual[row, col] * 0.5 + scalar


def computed_indices(x, row, col, table, flipped, residual):
    gathered = table[row % 3, col // 50] + table[-1, col % 7] * table[row // 50, 0]
    return (
        torch.where(row < col, x * gathered, torch.tanh(x + residual[row, col])) + flipped[col, row]
    )


FUNCTIONS = bias_and_gelu, add_residual, scales, every_load, computed_indices


def tensors(device, function, m=200, n=328, k=264, batch=(), **options):
    a, b = operands(device, m, n, k, batch, **options)
    shapes = {"bias": [n], "by_col": [n], "by_row": [m], "residual": [m, n], "flipped": [n, m]}
    shapes |= {"scalar": [], "table": [5, 7]}
    names = function.__code__.co_varnames[3 : function.__code__.co_argcount]
    own = {name: torch.randn(shapes[name], device=device) for name in names}
    own = {name: x if name.startswith("by_") else x.to(a.dtype) for name, x in own.items()}
    return {"a": a, "b": b / max(k, 1) ** 0.5, **own}


def ours(function, a, b, m=None, n=None, k=None, **own):
    return tv.matmul(a, b, m=m, n=n, k=k, epilogue=lambda *inputs: function(*inputs, **own))


def formula(function, a, b, m=None, n=None, k=None, **own):
    sums = sliced_product(a, b, m, n, k)
    row, col = (torch.arange(size, device=a.device) for size in sums.shape[-2:])
    ones = a.new_ones(*a.shape[:-1], 1), b.new_ones(1, b.shape[-1])
    live = sliced_product(*ones, m, n) != 0
    return function(sums, row[:, None], col, **own).where(live, 0).to(a.dtype)


def check(function, given):
    out = ours(function, **given)
    wide = {name: x.double() if x.is_floating_point() else x for name, x in given.items()}
    exact, plain = formula(function, **wide), formula(function, **given)
    assert out.dtype == given["a"].dtype
    tv.testing.assert_accurate(out, exact=exact, plain=plain)
    return out


def check_training(function, given):
    return assert_same_training(*(functools.partial(f, function) for f in (ours, formula)), given)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.gpu_cases(2)
def test_values_and_gradients(device, function):
    check_training(function, tensors(device, function))


@pytest.mark.emulates(1)
def test_a_batch_with_live_sizes(device):
    """With no live K the sums are zero, whatever lies in the operands."""
    given = tensors(device, every_load, batch=[3])
    given |= sizes_of(device, m=[200, 70, 131], n=[100, 328, 5], k=[264, 0, 1])
    given["a"][1] = torch.nan
    out = check_training(every_load, given)["out"]
    assert not out[1, 70:].any() and not out[0, :, 100:].any()


@pytest.mark.parametrize("shape", [(3, 200, 2056), (200, 16, 520)])
def test_skinny_shapes(device, shape):
    given = tensors(device, every_load, *shape)
    check(every_load, given)
    check(every_load, given | sizes_of(device, m=2, n=13, k=0))


@pytest.mark.parametrize("shape", [(3, 200, 2056), (136, 200, 4000)], ids=["skinny", "split"])
def test_training_where_k_is_split(device, shape):
    check_training(every_load, tensors(device, every_load, *shape) | sizes_of(device, n=150))


def test_float16_odd_sizes_and_the_other_orders(device):
    given = tensors(device, every_load, 131, 203, 77, orders="cc", dtype=torch.float16)
    check_training(every_load, given)


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.T.contiguous().T,
        lambda x: F.pad(x, (1, 1))[:, 1:-1],
        lambda x: F.pad(x, (2, 4))[:, 2:-4],
        lambda x: F.pad(x, (0, 8, 0, 5)),
        lambda x: x[:1].expand_as(x),
        torch.Tensor.float,
        torch._neg_view,
    ],
)
def test_a_residual_may_lie_in_any_way(device, layout):
    given = tensors(device, add_residual)
    check(add_residual, given)  # whose replay must not serve the next call
    check_training(add_residual, given | {"residual": layout(given["residual"])})


def test_rows_count_within_each_matrix_of_a_folded_batch(device):
    given = tensors(device, every_load, 50, batch=[2, 2])
    check_training(every_load, given | {"b": given["b"][0, 0]})


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_shapes(device, shape):
    check_training(every_load, tensors(device, every_load, *shape))


def test_an_index_may_depend_on_the_sum():
    def function(x, row, col, table):
        return x * table[(x > 0).long(), col % 7]

    check_training(function, tensors("cpu", function, 9, 8, 7))


def test_a_residual_within_an_activation(device):
    """Its gradient is that of the sums, and the second backward is a replay."""

    def function(x, row, col, residual):
        return F.relu(x + residual[row, col])

    for _ in range(2):
        check_training(function, tensors(device, function))


def test_a_gradient_that_was_not_traced_is_refused():
    a, b = operands("cpu", 4, 5, 6)
    traced = tv.tracing.trace(lambda x, row, col: x * a[0, 0], "", "fii", torch.float32, a)
    a.requires_grad_()
    (out,) = torch.ops.vidrial._fused_matmul(a.detach(), b, None, None, None, *traced)
    with pytest.raises(RuntimeError, match="traced without a gradient that is now needed"):
        out.sum().backward()


def test_a_tensor_that_is_only_compared_gets_no_gradient():
    a, b, limit = (torch.randn(4, 4, requires_grad=True) for _ in range(3))
    tv.matmul(a, b, epilogue=lambda x, i, j: x.where(x < limit[i, j], 0)).sum().backward()
    assert limit.grad is None and a.grad.any()


def test_new_values_and_sizes_compile_nothing(device, monkeypatch):
    def run(factor, rows):
        def function(x, row, col, residual):
            return x * factor + residual[row, col]

        check(function, tensors(device, function, rows))

    run(0.5, 200)
    monkeypatch.setattr(jit.Template, "program", None)
    run(-3.0, 197)


def inputs_of_kernel(device, m, n, k):
    a, b = operands(device, m, n, k)
    sizes = sizes_of(device, m=m - 1, n=n - 9, k=k - 20).values()
    return FusedParams(a, b / k**0.5, *sizes, *cases.bias_and_gelu(a, n), for_backward=True)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(520, 776, 400), (136, 200, 4000)], ids=["whole", "split"])
def test_every_setting_is_right(device, shape, request):
    if not request.config.getoption("--every-config"):
        pytest.skip("needs --every-config")
    assert_every_setting_is_right(product.product, inputs_of_kernel(device, *shape))


@pytest.mark.sampled(0)
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (512, 512, 8192), (16, 4096, 4096)])
def test_shipped_configs_compile_cleanly(shape, some_of):
    kernel = (skinny.skinny if shape[0] <= 32 else product.product).definition
    a, b = operands("meta", *shape)
    bias, residual = b[0], a @ b
    traced = tv.tracing.trace(
        lambda x, i, j: F.gelu(x + bias[j]) + residual[i, j], "", "fii", torch.float32, a
    )
    spec = kernel.plan(FusedParams(a, b, None, None, None, *traced)).spec
    for tuning in some_of(selection.reachable(kernel, spec, HOPPER)):
        assert jit.build(kernel.template.program(HOPPER, spec, tuning)).slowdowns == [], tuning


def test_second_and_forward_derivatives():
    given = tensors("cpu", every_load, 3, 4, 5, dtype=torch.float64)
    leaves, sizes = [x.double().requires_grad_() for x in given.values()], sizes_of("cpu", m=2)

    def function(*values):
        return ours(every_load, **dict(zip(given, values, strict=True)), **sizes)

    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves)


@pytest.mark.parametrize("mapped", ["a", "bias"])
def test_vmap_and_its_gradients(mapped):
    given = tensors("cpu", bias_and_gelu, 3, 4, 5, dtype=torch.float32)
    given[mapped] = torch.randn(2, *given[mapped].shape)

    def with_vmap(function, **given):
        return torch.vmap(lambda x: function(bias_and_gelu, **given | {mapped: x}))(given[mapped])

    assert_same_training(*(functools.partial(with_vmap, f) for f in (ours, formula)), given)


def test_autocast_leaves_the_captured_tensors(device):
    given = tensors(device, bias_and_gelu, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = ours(bias_and_gelu, **given)
    assert torch.equal(out, check(bias_and_gelu, given | {x: given[x].bfloat16() for x in "ab"}))


def test_torch_compile(device):
    torch.compiler.reset()
    backend = by_device(device, "inductor", "aot_eager")
    compiled = torch.compile(functools.partial(ours, every_load), backend=backend, fullgraph=True)
    for rows in 50, 60:
        given = tensors(device, every_load, rows, batch=[4])
        given["b"] = given["b"][0]
        assert_same_training(compiled, functools.partial(formula, every_load), given)


@pytest.mark.gpu
def test_a_graph_of_one_kernel_follows_its_tensors_and_sizes():
    given = tensors("cuda", every_load) | sizes_of("cuda", m=200, k=264)
    assert kernels_launched(lambda: ours(every_load, **given)) == ["vidrial_matmul"]
    replay = captured(lambda: ours(every_load, **given))
    for name in "bias", "scalar", "m", "k":
        given[name] -= 7
    assert torch.equal(replay(), check(every_load, given))


WRONG = {
    "epilogue must be a function": "gelu",
    "with col, which needs a size of 5": lambda x, row, col: x + torch.ones(4)[col],
    "captures a tensor on meta": lambda x, row, col: x + torch.ones(5, device="meta")[col],
    "cannot turn a value into a Python one": lambda x, row, col: x if row > col else 0,
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_functions_are_named(message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        tv.matmul(*operands("cpu", 4, 5, 6), epilogue=WRONG[message])
