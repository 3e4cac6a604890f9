"""The attention op under torch.compile, CUDA graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    assert_attention,
    bottom_right,
    kernels_launched,
    never_synchronising,
    qkv,
    run_python,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_vidrial as tv
from torch_vidrial.runtime.op import Op

pytestmark = pytest.mark.emulates(0)
gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def causal_sdpa(q, k, v):
    return tv.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("options", [(), (True, False, 0.2, True)])
def test_opcheck(device, options):
    q, k, v = qkv(device, rows=20, keys=30, key_heads=2)
    report = torch.library.opcheck(
        torch.ops.vidrial.attention.default, (q, k, v.mT.contiguous().mT, *options)
    )
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("function", [causal_sdpa, lambda *x: tv.attention(*x, causal=True)])
def test_one_dynamic_graph_serves_every_size(device, function):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    compiled(*qkv(device, 3, 4, 70, key_heads=2))
    for batch, rows in [(3, 70), (5, 33), (7, 300)]:
        q, k, v = qkv(device, batch, 4, rows, key_heads=2)
        with torch.compiler.set_stance("fail_on_recompile"):
            out = compiled(q, k, v)
        assert_attention(out, q, k, v, is_causal=True, enable_gqa=True)
    assert "vidrial.attention" in counter.graphs[-1].code


@pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")
@pytest.mark.parametrize("case", ["mask", "gradients", "plain", "window"])
def test_fallbacks_compile_whole(device, lenient, case):
    q, k, v = qkv(device, rows=32, dtype=torch.float64)
    keep = bottom_right(q, k)
    functions = {
        "mask": lambda q: tv.scaled_dot_product_attention(q, k, v, keep),
        "window": lambda q: tv.attention(q, k, v, window=(None, 0)),
    }
    function = functions.get(case, lambda q: causal_sdpa(q, k, v))
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    out = compiled(q.requires_grad_(case == "gradients"))
    assert_attention(out, q, k, v, keep)
    if case == "gradients":
        gradients = (torch.autograd.grad(y.sum(), q) for y in (out, function(q)))
        torch.testing.assert_close(*gradients)


def test_export(device):
    class Model(torch.nn.Module):
        forward = staticmethod(causal_sdpa)

    inputs = tuple(qkv(device))
    with torch.no_grad():
        program = torch.export.export(Model(), inputs)
    assert "vidrial.attention" in program.graph_module.code
    assert torch.equal(program.module()(*inputs), causal_sdpa(*inputs))


def test_inference_mode_and_frozen_leaves(device):
    q, k, v = qkv(device)
    with torch.inference_mode():
        assert_attention(tv.attention(q.clone(), k, v), q, k, v)
    with torch.no_grad():
        assert_attention(tv.attention(torch.nn.Parameter(q), k, v), q, k, v)


@pytest.mark.kernels
def test_observers_see_the_op(device):
    seen, inputs = [], qkv(device)

    def record(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **(kwargs or {}))

    class Functions(TorchFunctionMode):
        __torch_function__ = record

    class Dispatches(TorchDispatchMode):
        __torch_dispatch__ = record

    for mode in (Functions(), Dispatches()):
        seen.clear()
        with mode:
            causal_sdpa(*inputs)
        assert torch.ops.vidrial.attention.default in seen
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        causal_sdpa(*inputs)
    assert "vidrial::attention" in [event.name for event in profile.events()]


@pytest.mark.kernels
def test_the_shortcut_past_the_dispatcher(device, monkeypatch):
    q, k, v = qkv(device)
    expected = torch.ops.vidrial.attention(q, k, v)[0]
    zeros = torch._efficientzerotensor(v.shape, dtype=v.dtype, device=device)
    assert not tv.attention(q, k, zeros).any()
    with pytest.raises(RuntimeError, match="causal"):
        tv.attention(q, k, v, causal="yes")
    monkeypatch.setattr(Op, "_through_dispatcher", None)
    for mode in (torch.enable_grad(), torch.inference_mode()):
        with mode:
            assert torch.equal(tv.attention(q, k, v), expected)
    tv.attention(q.requires_grad_(), k, v).sum().backward()
    assert q.grad.any()
    with torch._C._AutoDispatchBelowAutograd():  # as within another op
        assert not tv.attention(q, k, v).requires_grad


def test_vmap(device):
    q, k, v = (x.unflatten(0, (3, 2)) for x in qkv(device, batch=6))
    assert_attention(torch.vmap(causal_sdpa)(q, k, v), q, k, v, is_causal=True)


@gpu
def test_a_model_s_layout_takes_one_launch_and_no_memory():
    packed = torch.randn(2, 500, 3, 8, 64, device="cuda", dtype=torch.bfloat16)
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    causal_sdpa(q, k, v)
    assert kernels_launched(lambda: causal_sdpa(q, k, v)) == ["vidrial_attention"]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = causal_sdpa(q, k, v)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes
    assert out.transpose(1, 2).is_contiguous()


@gpu
def test_nothing_synchronises():
    inputs = qkv("cuda", size=7)
    with never_synchronising():
        out = causal_sdpa(*inputs)
    assert_attention(out, *inputs, is_causal=True)


@gpu
def test_graph_replays_read_new_inputs():
    inputs, graph = qkv("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = causal_sdpa(*inputs)
    for _ in range(3):
        for x in inputs:
            x.normal_()
        graph.replay()
        assert_attention(out, *inputs, is_causal=True)


@gpu
def test_reduce_overhead():
    compiled = torch.compile(causal_sdpa, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        inputs = qkv("cuda")
        assert_attention(compiled(*inputs), *inputs, is_causal=True)


@gpu
def test_the_first_call_may_come_inside_a_capture(empty_cache):
    script = """if True:
        import torch, torch_vidrial as tv
        x = torch.randn(2, 4, 200, 64, device="cuda", dtype=torch.bfloat16)
        graph = torch.cuda.CUDAGraph()
        with tv.autotune() as session, torch.cuda.graph(graph):
            out = tv.attention(x, x, x)
        graph.replay()
        expected = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        print(len(session.records), torch.allclose(out, expected, atol=0.04))
    """
    assert run_python("-c", script).split()[-2:] == ["0", "True"]
    assert len(list(empty_cache.rglob("*.zip"))) == 1


@gpu
def test_it_runs_on_the_current_stream():
    q, k, v = qkv("cuda")
    late = torch.zeros_like(v)
    causal_sdpa(q, k, late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out = causal_sdpa(q, k, late.copy_(v))
    torch.cuda.synchronize()
    assert_attention(out, q, k, v, is_causal=True)


@gpu
def test_threads_that_have_no_context():
    inputs = [qkv("cuda") for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda x: causal_sdpa(*x), inputs))
    for out, each in zip(outputs, inputs, strict=True):
        assert_attention(out, *each, is_causal=True)


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    q, k, v = qkv("cuda:1")
    assert_attention(causal_sdpa(q, k, v), q, k, v, is_causal=True)
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="one device"):
        causal_sdpa(q, k.to("cuda:0"), v)
