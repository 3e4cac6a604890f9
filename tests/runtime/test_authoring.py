"""tv.kernel, and the three example kernels that are written with it."""

import dataclasses
import shutil

import flawed
import pytest
import rms_norm
import softmax
import strided_copy
import torch
from devices import by_device
from support import HOPPER, KERNELS

import torch_vidrial as tv
from torch_vidrial import jit

gpu = pytest.mark.gpu
EXAMPLES = [strided_copy.copy_, softmax.softmax, rms_norm.rms_norm, rms_norm.rms_norm_backward]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("kernel", EXAMPLES, ids=lambda kernel: kernel.definition.name)
@pytest.mark.sampled(1)
def test_examples_compile_cleanly(kernel, arch):
    kernel, target = kernel.definition, jit.target_named(arch)
    spec = kernel.plan(*kernel.example_inputs("meta", {})).spec
    program = kernel.template.program(target, spec, kernel.untuned(spec, target))
    assert jit.build(program).slowdowns == []


MATRICES = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "gaps": lambda x: x.repeat_interleave(3, 1)[:, 1::3],
}


@pytest.mark.parametrize("to", MATRICES)
@pytest.mark.parametrize("of", MATRICES)
def test_copy(device, to, of):
    source = MATRICES[of](torch.randn(200, 136, device=device).bfloat16())
    destination = MATRICES[to](torch.zeros_like(source).contiguous())
    strided_copy.copy_(destination, source)
    assert torch.equal(destination, source)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.float32, torch.int64, torch.bool, torch.int16, torch.float64]
)
def test_copy_of_other_widths(device, dtype):
    source = torch.randint(100, (131, 77), device=device).to(dtype).T
    destination = torch.zeros(77, 131, device=device, dtype=dtype)
    strided_copy.copy_(destination, source)
    assert torch.equal(destination, source)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (5, 1), (37, 1000), (3, 20001)])
def test_softmax(device, shape):
    x = 5 * torch.randn(shape, device=device)
    torch.testing.assert_close(softmax.softmax(x), x.softmax(-1))


@pytest.mark.parametrize("shape", [(0, 8), (5, 7), (1300, 1000)])
def test_rms_norm_and_its_gradients(device, shape):
    x, weight = (torch.randn(s, device=device, requires_grad=True) for s in (shape, shape[1:]))
    grad = torch.randn(shape, device=device)
    results = [
        (y, *torch.autograd.grad(y, (x, weight), grad))
        for y in (rms_norm.rms_norm(x, weight), torch.rms_norm(x, shape[1:], weight, 1e-6))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("kernel", "case"),
    list(zip(EXAMPLES, [{"size": 200}, *[{"rows": 1111, "cols": 2040}] * 3], strict=True)),
    ids=[kernel.definition.name for kernel in EXAMPLES],
)
@pytest.mark.emulates(0)
def test_every_config_of_an_example(device, kernel, case):
    case = by_device(device, case, {name: size // 8 for name, size in case.items()})
    assert tv.testing.check_configs(kernel, *kernel.definition.example_inputs(device, case)) > 4


def small_model(x, weight):
    normed = rms_norm.rms_norm(x, weight)
    turned = x.new_empty(x.shape[::-1])
    strided_copy.copy_(turned.T, softmax.softmax(normed.detach()))
    return normed, turned


@pytest.mark.emulates(0)
def test_examples_pass_opcheck(device):
    x, weight = torch.randn(9, 40, device=device), torch.randn(40, device=device)
    calls = [
        (strided_copy.copy_, (torch.zeros_like(x), x)),
        (softmax.softmax, (x,)),
        (rms_norm.rms_norm, (x.clone().requires_grad_(), weight.clone().requires_grad_())),
    ]
    for kernel, inputs in calls:
        assert set(torch.library.opcheck(kernel.op, inputs).values()) == {"SUCCESS"}


@pytest.mark.emulates(0)
def test_examples_compile_into_one_graph(device):
    torch.compiler.reset()
    compiled = torch.compile(small_model, backend="aot_eager", fullgraph=True, dynamic=True)
    weight = torch.randn(40, device=device, requires_grad=True)
    for rows in (9, 700):
        x = torch.randn(rows, 40, device=device)
        results = [
            (*outputs, *torch.autograd.grad(outputs[0].sum(), weight))
            for outputs in (compiled(x, weight), small_model(x, weight))
        ]
        torch.testing.assert_close(*results)


@gpu
def test_examples_replay_in_a_cuda_graph():
    x, weight = torch.randn(9, 40, device="cuda"), torch.randn(40, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = small_model(x, weight)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(outputs, small_model(x, weight), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")
def test_no_derivative_is_silently_lost(device, lenient):
    x = torch.randn(5, 8, device=device, requires_grad=True)
    weight = torch.randn(8, device=device)

    def derivatives(softmax, norm):
        (first,) = torch.autograd.grad(norm(x, weight).square().sum(), x, create_graph=True)
        return (
            torch.autograd.grad(softmax(x)[:, 0].sum(), x),
            torch.autograd.grad(first.square().sum(), x),
            torch.func.jvp(lambda x: norm(x, weight), (x.detach(),), (torch.ones_like(x),)),
        )

    def plain_norm(x, weight):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight

    ours = derivatives(softmax.softmax, rms_norm.rms_norm)
    torch.testing.assert_close(
        ours, derivatives(lambda x: x.softmax(-1), plain_norm), rtol=1e-3, atol=1e-3
    )


def test_autograd_notices_an_update_in_place(device):
    x, weight = torch.zeros(10, device=device), torch.ones(10, device=device, requires_grad=True)
    loss = (x * weight).sum()
    flawed.define_add_one_in_place()(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_defining_a_name_again_redirects_the_old_object(device):
    old, _ = (flawed.define_add_one("again", flawed.NONE) for _ in range(2))
    assert old(torch.zeros(3, device=device)).tolist() == [1, 1, 1]


@pytest.mark.kernels
def test_editing_the_header_recompiles(device, tmp_path):
    header = shutil.copy(KERNELS / "flawed.cuh", tmp_path / "edited.cuh")
    x = torch.zeros(3, device=device)
    assert flawed.define_add_one("edited", flawed.NONE, header=header)(x).tolist() == [1, 1, 1]
    header.write_text(header.read_text().replace("1.01f : 1", "1.01f : 5"))
    assert flawed.define_add_one("edited", flawed.NONE, header=header)(x).tolist() == [5, 5, 5]


@pytest.mark.kernels
def test_running_one_config(device):
    add_one, x = flawed.define_add_one("add_one", flawed.NONE), torch.zeros(3, device=device)
    assert add_one.run_with(flawed.Tuning(flawed.WRONG), x).tolist() == pytest.approx([1.01] * 3)
    with pytest.raises(ValueError, match="not on a GPU"):
        add_one.run_with(flawed.Tuning(), x.to("meta"))


def test_pruning():
    kernel = flawed.define_add_one("pruned", 0, 1, 2, promising=lambda s, t, gpu: t.flaw != 2)
    assert [t.flaw for t in kernel.definition.tunings(flawed.Spec(), HOPPER)] == [1, 0]
    with pytest.raises(ValueError, match="no config of tests::pruned is valid"):
        flawed.define_add_one("pruned").definition.untuned(flawed.Spec(), HOPPER)


def tuning_with(*field, frozen=True):
    return dataclasses.make_dataclass("Tuning", [field], frozen=frozen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"header": "nowhere.cuh"}, "nowhere.cuh, does not exist"),
        ({"tuning": tuning_with("tile", int, 1, frozen=False)}, "frozen dataclass"),
        ({"tuning": tuning_with("tile", int)}, "tile needs values"),
        ({"tuning": tuning_with("tile", int, tv.choices(1, 2.5))}, "tile must be all int"),
        ({"struct": None}, "either a body, or a header and a struct"),
        ({"body": print}, "either a body, or a header and a struct"),
        ({"body": print, "header": None, "struct": None}, "a @triton.jit or a @cute.jit function"),
        ({"mutates": ["y"]}, "y"),
    ],
)
def test_a_wrong_definition_is_explained(options, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        flawed.define_add_one("wrong", **options)
