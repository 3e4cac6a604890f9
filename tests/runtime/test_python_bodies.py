"""tv.kernel with a body in Triton or in the CuTe DSL. A language that is missing is skipped."""

import dataclasses
import importlib
import re
import runpy

import flawed
import pytest
import torch
from flawed import NONE, OVERRUN, TRAP, UNCOMPILABLE, UNWRITTEN, WRONG
from support import HOPPER
from torch import Tensor

import torch_vidrial as tv
from torch_vidrial import cli, jit
from torch_vidrial.tuning import records, selection

gpu = pytest.mark.gpu
pytestmark = pytest.mark.usefixtures("no_records")
PACKAGES = {"triton": "triton.language", "cute": "cutlass.cute"}
# Where a body runs: in Triton's interpreter, or on a GPU.
RUNNING = [
    pytest.param("triton", "cpu", marks=pytest.mark.emulated("sm_90"), id="interpreter"),
    *(pytest.param(language, "cuda", marks=gpu, id=language) for language in PACKAGES),
]
running = pytest.mark.parametrize(("language", "device"), RUNNING)
each_language = pytest.mark.parametrize("language", PACKAGES)


def module_in(language, name):
    pytest.importorskip(PACKAGES[language])
    return importlib.import_module(name)


def body_in(language, interpreted=False, name="add_one"):
    module = module_in(language, f"flawed_{language}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", str(int(interpreted)))
        return module.body(name)


def define(body, *flaws, spec=None, arguments=lambda x, y: (x, y, x.shape[0]), **more):
    options = flawed.options(*flaws or [NONE]) | {"header": None, "struct": None} | more

    @tv.kernel("tests::in_python", body=body, reference=lambda x: x + 1, **options)
    def add_one(x: Tensor) -> tv.Call[Tensor]:
        y, size = torch.empty_like(x), x.shape[0]
        grid = lambda tuning, gpu: -(-size // 128)  # noqa: E731
        return tv.Call(y, spec or flawed.Spec(), arguments(x.contiguous(), y), grid, {"size": size})

    return add_one


def build(kernel, *inputs, tuning=None):
    """With no GPU."""
    definition = kernel.definition
    call = definition.plan(*inputs or [torch.zeros(8)])
    return definition.implementation.build(
        call, tuning or definition.untuned(call.spec, HOPPER), HOPPER
    )


@running
@pytest.mark.emulates(None)
def test_any_size_and_alignment(language, device):
    add_one, x = define(body_in(language, device == "cpu")), torch.randn(1000, device=device)
    for part in (x[:992], x[1:], x[:0], x[:1], x[:992]):
        assert torch.equal(add_one(part), part + 1)


@running
def test_numbers_are_data_and_a_dtype_is_a_type(language, device):
    spec = dataclasses.make_dataclass("Spec", ["dtype"], frozen=True)(torch.float16)
    body, numbers = body_in(language, device == "cpu", "rounded"), []
    rounded = define(body, spec=spec, arguments=lambda x, y: (x, y, None, *numbers))
    x = torch.randn(128, device=device)
    for numbers[:] in (2.0, False), (0.5, True):
        factor, negate = numbers
        assert torch.equal(rounded(x), (x * (-factor if negate else factor)).half().float())


@running
def test_every_config_is_checked(language, device):
    flaws = WRONG, UNWRITTEN, OVERRUN, UNCOMPILABLE, NONE
    add_one = define(body_in(language, device == "cpu"), *flaws)
    with pytest.raises(AssertionError) as caught:
        tv.testing.check_configs(add_one, torch.randn(1000, device=device))
    expected = [
        "4 of 5 configs failed",
        f"flaw={WRONG}: wrong: .*1000 of 1000 values are off",
        rf"flaw={UNWRITTEN}: wrong: .*at \(999,\) it has nan",
        f"flaw={OVERRUN}: wrong: it wrote outside",
        f"flaw={UNCOMPILABLE}: (does not compile|faults): .*meant not to compile",
    ]
    for line, pattern in zip(str(caught.value).splitlines(), expected, strict=True):
        assert re.search(pattern, line)


@running
def test_it_is_an_op_with_a_gradient(language, device):
    add_one = define(body_in(language, device == "cpu"), backward=lambda ctx, grad: 3 * grad)
    torch.compiler.reset()
    compiled = torch.compile(add_one, backend="aot_eager", fullgraph=True, dynamic=True)
    for function in (add_one, torch.ops.tests.in_python, compiled):
        x = torch.randn(300, device=device, requires_grad=True)
        y = function(x)
        assert torch.equal(y, x + 1) and (torch.autograd.grad(y.sum(), x)[0] == 3).all()


@gpu
@each_language
def test_the_right_config_is_stored_and_used(language):
    flaws = WRONG, UNCOMPILABLE, NONE
    x = torch.randn(1000, device="cuda")
    with (
        pytest.warns(tv.TuningWarning, match="1 configs .* are wrong"),
        pytest.warns(tv.TuningWarning, match="1 configs .* do not compile"),
        tv.autotune(progress=False),
    ):
        assert torch.equal(define(body_in(language), *flaws)(x), x + 1)
    assert [record.tuning for record in records.stored()] == [{"flaw": NONE}]
    assert torch.equal(define(body_in(language), *flaws)(x), x + 1)  # untuned, it would be wrong


@gpu
@each_language
def test_a_first_call_within_a_capture(language):
    add_one, x = define(body_in(language)), torch.zeros(1000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with tv.autotune() as session, torch.cuda.graph(graph):
        y = add_one(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, x + 1) and session.records == []


@gpu
@each_language
def test_an_argument_on_another_device_is_refused(language):
    add_one = define(body_in(language), arguments=lambda x, y: (x.cpu(), y, 8))
    with pytest.raises(ValueError, match="runs on cuda:0, but has an argument on cpu"):
        add_one(torch.zeros(8, device="cuda"))


@gpu
def test_a_cute_config_that_does_not_launch():
    add_one = define(body_in("cute"), TRAP, NONE)
    with pytest.raises(AssertionError, match=f"1 of 2 configs failed:\n  flaw={TRAP}: does not"):
        tv.testing.check_configs(add_one, torch.randn(1000, device="cuda"))


@pytest.mark.parametrize(
    ("language", "reason"), [("triton", "TRITON_INTERPRET=1"), ("cute", "cannot run a body in")]
)
def test_the_emulator_says_why_it_runs_no_body(language, reason, lenient):
    add_one, x = define(body_in(language), WRONG), torch.zeros(3)
    assert add_one(x).tolist() == [1, 1, 1]  # the reference, as ever on the CPU
    with tv.emulate("sm_90"):
        with pytest.warns(tv.FallbackWarning, match=reason):
            assert add_one(x).tolist() == [1, 1, 1]
        with pytest.raises(ValueError, match=reason):
            tv.testing.check_configs(add_one, x)


@each_language
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arguments": lambda x, y: (x, y)}, "takes size, which is neither among the 2 arguments"),
        ({"arguments": lambda x, y: (x, y, 1, 2)}, "4 arguments, but .* source, destination, size"),
        ({"spec": flawed.Tuning()}, "Spec and the Tuning of tests::in_python both have flaw"),
    ],
)
def test_a_call_that_does_not_fit_its_body_is_explained(language, options, message):
    with pytest.raises(TypeError, match=message):
        build(define(body_in(language), **options))


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (2**31, "a 64-bit int, so its annotation must be Int64"),
        (0.5, "a float, so its annotation must be Float32 or Float64"),
        ("8", "a str: pass a tensor, a number or None"),
        (torch.zeros(1, dtype=torch.complex64), "torch.complex64, which the CuTe DSL lacks"),
    ],
)
def test_the_cute_dsl_gets_no_argument_that_it_would_alter(size, message):
    with pytest.raises(TypeError, match=f"the argument size of tests::in_python is {message}"):
        build(define(body_in("cute"), arguments=lambda x, y: (x, y, size)))


def test_only_a_config_is_constant_in_the_cute_dsl():
    cutlass = module_in("cute", "cutlass")

    @cutlass.cute.jit
    def constant_size(x, y, size: cutlass.Constexpr, stream):
        pass

    @cutlass.cute.jit
    def dynamic_flaw(x, y, size, flaw, stream):
        pass

    with pytest.raises(TypeError, match=r"size .* is a Constexpr: make it a field of the Spec"):
        build(define(constant_size))
    with pytest.raises(TypeError, match="must take flaw as a Constexpr"):
        build(define(dynamic_flaw))


def test_a_cute_body_that_does_not_compile_names_its_config():
    with pytest.raises(tv.CompileError, match=rf"(?s)flaw={UNCOMPILABLE}.*meant not to compile"):
        build(define(body_in("cute"), UNCOMPILABLE))


def test_a_cute_kernel_needs_a_function_that_launches_it():
    with pytest.raises(TypeError, match="function with a parameter `stream`"):
        define(module_in("cute", "flawed_cute").add_one_kernel)


def test_triton_s_own_decorators_are_refused():
    body = module_in("triton", "triton").heuristics({"flaw": lambda _: 0})(body_in("triton"))
    with pytest.raises(TypeError, match=r"the @triton.jit function itself"):
        define(body)
    with pytest.raises(ValueError, match="cannot be repeatable"):
        define(body.fn, repeatable=True)


SOURCE = """
import triton
import triton.language as tl

SCALE = tl.constexpr(2)
size = 7

@triton.jit
def scaled(x):
    return SCALE * x

@triton.jit
def body(x, y, size):
    tl.store(y, scaled(tl.load(x)) + size)
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("+ size", "- size", True),
        ("SCALE * x", "SCALE + x", True),
        ("constexpr(2)", "constexpr(3)", True),
        ("size = 7", "size = 8\n\n\nother = 1", False),
    ],
)
def test_records_follow_the_source(tmp_path, old, new, counts):
    pytest.importorskip("triton")
    kernels = []
    for name, text in ("before.py", SOURCE), ("after.py", SOURCE.replace(old, new)):
        (tmp_path / name).write_text(text)
        kernels.append(define(runpy.run_path(str(tmp_path / name))["body"]).definition)
    before, after = kernels
    call = before.plan(torch.zeros(8))
    key = before.name, before.current_revision(), HOPPER.model, HOPPER.arch, {}, call.bucket()
    records.save(records.Record(*key, {"flaw": NONE}, 1.0, True, records.now()))
    assert selection.choose(before, call, HOPPER).origin == "your record"
    assert (selection.choose(after, call, HOPPER).origin != "your record") == counts


@pytest.mark.parametrize("command", ["explain", "precompile"])
def test_the_command_line_says_what_is_only_for_cpp(command, capsys):
    module_in("triton", "triton_softmax")
    assert cli.main([command, "triton_softmax:softmax", "--arch", "sm_90"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "written in Triton" in line and "only a kernel in C++" in line


def test_the_gemv_compiles_and_keeps_its_revision():
    example = module_in("cute", "cute_gemv")
    revision = example.gemv.definition.current_revision()
    for blocks in (1, 4):
        build(example.gemv, *example.example("cpu", 8, 64), tuning=example.Tuning(blocks))
    assert dataclasses.replace(example.gemv.definition).current_revision() == revision


@gpu
def test_the_gemv_in_every_size_of_cluster():
    example = module_in("cute", "cute_gemv")
    sizes = (1, 2, 4, 8) if jit.target_of(0).generation.has_clusters else (1,)
    a, x = example.example("cuda", 37, 20008)
    tv.testing.check_configs(example.gemv, a, x, tunings=map(example.Tuning, sizes))
    for inputs in (a[:1], x), (a[:, 1:-7], x[8:]), (a.T.contiguous().T, x), (a[:, :0], x[:0]):
        exact = torch.mv(*(t.double() for t in inputs))
        tv.testing.assert_accurate(example.gemv(*inputs), exact=exact, plain=exact.bfloat16())


@gpu
def test_the_triton_softmax():
    example = module_in("triton", "triton_softmax")
    x = torch.randn(37, 1000, device="cuda")
    assert tv.testing.check_configs(example.softmax, x) > 4
    for part in (x.T, x[:0], x[:, :0]):
        torch.testing.assert_close(example.softmax(part), part.softmax(-1))
