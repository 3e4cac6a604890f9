"""The convolutions' epilogues, memory formats and life under PyTorch's transforms."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from convolutions import channels_last, check, formula, operands, ours
from devices import by_device
from products import assert_same_training
from support import captured, results_and_gradients, run_python
from torch._prims_common import suggest_memory_format
from torch.utils.flop_counter import FlopCounterMode

import torch_vidrial as tv

pytestmark = [pytest.mark.emulates(0), pytest.mark.filterwarnings("ignore:Using padding='same'")]


def with_epilogue(device, *shape, **options):
    tensors = operands(device, *shape, **options)
    input, filters = tensors["input"], len(tensors["bias"])
    residual = torch.randn(input[:, 0].numel(), filters, device=device).to(input.dtype)
    return tensors | {"residual": residual, "scale": torch.randn(filters, device=device)}


def fused(input, weight, bias, residual, scale, **options):
    def epilogue(x, row, col):
        return F.silu(x) * scale[col] + residual[row, col]

    return ours(input, weight, bias, padding="same", epilogue=epilogue, **options)


def unfused(input, weight, bias, residual, scale, **options):
    x = formula(input, weight, bias, padding="same", **options).movedim(1, -1)
    return (F.silu(x) * scale.to(x.dtype) + residual.view(x.shape)).movedim(-1, 1)


@pytest.mark.emulates(1)
def test_an_epilogue_sees_each_pixel_and_channel(device):
    for sizes, groups in ((9, 11), 1), ((3, 4, 5), 2), ((2, 2), 6):
        shape = 2, 384 if groups == 6 else 64 * groups, 64 * groups, sizes, [3] * len(sizes)
        tensors = with_epilogue(device, *shape, groups)
        found, plain = fused(**tensors, groups=groups), unfused(**tensors, groups=groups)
        exact = unfused(**{name: x.double() for name, x in tensors.items()}, groups=groups)
        tv.testing.assert_accurate(found, exact=exact, plain=plain, inputs=tensors.values())


@pytest.mark.parametrize("channels", [64, 12])
def test_an_epilogue_trains(device, channels):
    layout = channels_last if channels == 64 else torch.Tensor.contiguous
    tensors = with_epilogue(
        device, 2, 2 * channels, 2 * channels, (9, 11), (3, 3), 2, layout=layout
    )
    assert_same_training(*(functools.partial(f, groups=2) for f in (fused, unfused)), tensors)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_the_output_s_format_is_pytorch_s(dims):
    layouts = channels_last, torch.Tensor.contiguous, lambda x: channels_last(x)[..., ::2]
    for of_input, of_weight, channels, size, taps in itertools.product(
        layouts, layouts[:2], (1, 4), (1, 5), (1, 3)
    ):
        input = of_input(torch.ones(2, channels, *[size] * dims))
        weight = of_weight(torch.ones(6, channels, *[taps] * dims))
        found, expected = (f(input, weight, padding=1) for f in (ours, formula))
        if dims == 3 and torch.channels_last_3d in map(suggest_memory_format, (input, weight)):
            expected = channels_last(expected)  # as cuDNN's is. The CPU's back ends differ.
        for is_in in torch.Tensor.is_contiguous, lambda x: x.movedim(1, -1).is_contiguous():
            assert is_in(found) == is_in(expected), (input.stride(), weight.stride())


def test_a_weight_s_gradient_has_its_format():
    tensors = operands("cpu")
    for weight in tensors["weight"], tensors["weight"].contiguous():
        found = results_and_gradients(ours, tensors | {"weight": weight})
        assert found["d_weight"].stride() == weight.stride()


@pytest.mark.parametrize("function", [functools.partial(ours, stride=2, padding=1), fused])
def test_second_and_forward_derivatives(function):
    tensors = with_epilogue("cpu", 2, 2, 4, (3, 4), (2, 3), 2)
    leaves = [x.double().requires_grad_() for x in tensors.values()][
        : 5 if function is fused else 3
    ]
    function = functools.partial(function, groups=2)
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


def test_a_gradient_penalty_runs_on_the_kernels(device):
    def penalty(conv, input, weight):
        out = conv(input, weight, padding=1)
        return torch.autograd.grad(out, input, out, create_graph=True)[0]

    tensors = operands(device)
    del tensors["bias"]
    assert_same_training(*(functools.partial(penalty, f) for f in (ours, formula)), tensors)


def test_gradients_of_each_sample():
    input, weight, _ = operands("cpu", 3, 4, 5, dtype=torch.float64).values()

    def of_each(conv):
        gradient = torch.func.grad(lambda weight, x: conv(x, weight).square().sum())
        return torch.vmap(gradient, (None, 0))(weight, input)

    torch.testing.assert_close(of_each(ours), of_each(formula))


def test_autocast(device):
    tensors = operands(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found = results_and_gradients(ours, tensors)
    expected = results_and_gradients(ours, {name: x.bfloat16() for name, x in tensors.items()})
    assert found["out"].dtype == torch.bfloat16 and found["d_weight"].dtype == torch.float32
    assert all(torch.equal(found[name].bfloat16(), x) for name, x in expected.items())


@pytest.mark.parametrize("function", [ours, fused], ids=["plain", "fused"])
def test_torch_compile_has_one_graph_for_new_sizes(device, function):
    torch.compiler.reset()
    backend = by_device(device, "inductor", "aot_eager")
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for count, sizes in enumerate([(9, 11), (10, 12), (13, 7)]):
        make = with_epilogue if function is fused else operands
        tensors = make(device, 2, 64, 64, sizes)
        with torch.compiler.set_stance("fail_on_recompile" if count == 2 else "default"):
            found = results_and_gradients(compiled, tensors)
        for name, expected in results_and_gradients(function, tensors).items():
            torch.testing.assert_close(found[name], expected)


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph():
    tensors = operands("cuda")

    def step():
        leaves = [x.detach().requires_grad_() for x in tensors.values()]
        out = ours(*leaves, stride=2, padding=1)
        return out, *torch.autograd.grad(out, leaves, out)

    replay = captured(step)
    tensors["input"] += 1
    assert all(map(torch.equal, replay(), step()))


@pytest.mark.parametrize("frozen", ["input", "weight", "bias"])
def test_flops_are_pytorch_s(frozen):
    tensors = {name: x.requires_grad_(name != frozen) for name, x in operands("cpu").items()}
    counts = []
    for conv in ours, formula:
        with FlopCounterMode(display=False) as counter:
            conv(**tensors, stride=2).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


# In a process of its own, for importing them changes PyTorch's global settings.
SAVE_SAMPLES = """if True:
    import sys, torch
    from torch.testing._internal.common_methods_invocations import op_db
    ops = [op for op in op_db if op.name in [f"nn.functional.conv{n}d" for n in (1, 2, 3)]]
    call = lambda op, x: (op.name.rpartition(".")[2], x.input, x.args, x.kwargs)
    valid = [call(op, x) for op in ops for x in op.sample_inputs("cpu", torch.bfloat16)]
    wrong = [call(op, x.sample_input) for op in ops for x in op.error_inputs("cpu")]
    torch.save((valid, wrong), sys.argv[1])
"""


@pytest.mark.kernels
@pytest.mark.emulates(0)
def test_pytorch_s_own_samples(device, tmp_path):
    pytest.importorskip("expecttest")
    run_python("-c", SAVE_SAMPLES, tmp_path / "samples.pt")
    valid, wrong = torch.load(tmp_path / "samples.pt")
    assert len(valid) > 40 and len(wrong) > 15
    names = "weight", "bias", "stride", "padding", "dilation", "groups"
    for _, input, args, kwargs in valid:
        given = {"input": input} | dict(zip(names, args, strict=False)) | kwargs
        tensors = {name: x.to(device) for name, x in given.items() if torch.is_tensor(x)}
        check(tensors, **{name: x for name, x in given.items() if name not in tensors})
    for name, input, args, kwargs in wrong:
        with pytest.raises((TypeError, ValueError)):
            getattr(tv, name)(input, *args, **kwargs)
