"""tv.patch_sdpa: which calls reach us, and that it leaves nothing behind."""

import copy
import pickle
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from devices import on_kernels
from patching import assert_near, causal, is_routed, patched_if, routed_on_cpu  # noqa: F401
from support import assert_attention, bottom_right, captured, qkv, run_python
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right
from watching import expect_our_op, params_of_calls

import torch_vidrial as tv

pytestmark = pytest.mark.emulates(0)
WIDTH, HEADS, LENGTH = 128, 2, 40


class SelfAttention(nn.Module):
    def __init__(self, need_weights=False):
        super().__init__()
        self.need_weights = need_weights
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x, **masks):
        return self.attention(x, x, x, need_weights=self.need_weights, **masks)[0]


def encoder(activation="gelu", norm_first=False):
    layer = nn.TransformerEncoderLayer(
        WIDTH, HEADS, 64, 0.0, activation, batch_first=True, norm_first=norm_first
    )
    for parameter in layer.parameters():  # norms and biases start out alike
        parameter.data += 0.02 * torch.randn_like(parameter)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first)


def tokens(device):
    return torch.randn(2, LENGTH, WIDTH, device=device, dtype=torch.bfloat16)


def assert_like_stock(out, model, x, **options):
    exact = copy.deepcopy(model).double()(x.double(), **options)
    tv.testing.assert_accurate(out, exact=exact, plain=model(x, **options))


def test_the_function_is_routed_until_removal(device):
    q, k, v = qkv(device)
    patch = tv.patch_sdpa()
    with expect_our_op():
        out = causal(q, k, v)
    patch.remove()
    with expect_our_op(False):
        assert_attention(out, q, k, v, is_causal=True)


def test_the_latest_patch_decides_the_precision():
    q, k, v = qkv("cpu")
    layer = SelfAttention().bfloat16().eval()
    with params_of_calls() as seen, tv.patch_sdpa(precision="fp8"):
        causal(q, k, v)
        with tv.patch_sdpa():
            causal(q, k, v)
        with torch.no_grad():
            layer(tokens("cpu"))
        with pytest.raises(NotImplementedError, match="forward only"):
            causal(q.requires_grad_(), k, v)
    assert [p.precision for p in seen] == ["fp8", None, "fp8", "fp8"]
    with pytest.raises(ValueError, match="precision must be"):
        tv.patch_sdpa(precision="fp4")


def test_a_compiled_model_follows_the_precision():
    graphs = []
    compiled = torch.compile(
        causal, backend=lambda g, _: graphs.append(g.code) or g, fullgraph=True
    )
    for precision in None, "fp8", None:
        with tv.patch_sdpa(precision=precision):
            compiled(*qkv("cpu"))
    assert ["'fp8'" in code for code in graphs] == [False, True]


def test_patches_nest_and_end_in_any_order():
    first, second = tv.patch_sdpa(), tv.patch_sdpa()
    with tv.patch_sdpa():
        first.remove()
    first.remove()
    assert is_routed()
    second.remove()
    assert not is_routed()
    with tv.patch_sdpa():
        second.remove()
        assert is_routed()
    with pytest.raises(RuntimeError, match="has been removed"), second:
        pass


def test_an_error_ends_the_patch():
    with pytest.raises(ZeroDivisionError), tv.patch_sdpa():
        raise ZeroDivisionError
    assert not is_routed()


@pytest.mark.parametrize("imported_under_patch", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_that_imported_the_function(monkeypatch, imported_under_patch, compiled):
    module = types.ModuleType(f"model_{imported_under_patch}")  # Dynamo caches modules by name
    monkeypatch.setitem(sys.modules, module.__name__, module)
    source = """if True:
        from torch.nn.functional import scaled_dot_product_attention as sdpa
        def attend(q, k, v): return sdpa(query=q, key=k, value=v)
    """
    with patched_if(imported_under_patch):
        exec(source, vars(module))
    attend = torch.compile(module.attend, backend="eager", fullgraph=True, disable=not compiled)
    for routed in False, True, False:
        with patched_if(routed), expect_our_op(routed):
            attend(*qkv("cpu"))


def test_a_causal_bias(device):
    q, k, v = qkv(device, rows=20, keys=50)
    held = F.scaled_dot_product_attention
    with tv.patch_sdpa():
        with expect_our_op():
            ours = F.scaled_dot_product_attention(q, k, v, causal_lower_right(20, 50))
        theirs = held(q, k, v, causal_lower_right(20, 50))
    for out in ours, theirs, held(q, k, v, causal_lower_right(20, 50)):
        assert_attention(out, q, k, v, bottom_right(q, k))


def test_a_compiled_call_with_a_causal_bias_through_an_older_reference():
    (q, k, v), bias = qkv("cpu", rows=20, keys=50), causal_lower_right(20, 50)
    held = F.scaled_dot_product_attention
    with tv.patch_sdpa():
        out = torch.compile(lambda: held(q, k, v, bias), backend="aot_eager", fullgraph=True)()
    assert_attention(out, q, k, v, bottom_right(q, k))


@pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")
def test_the_fallback_does_not_come_back_to_us(device, lenient):
    q, k, v = qkv(device, dtype=torch.float64)
    with tv.patch_sdpa(), torch.device(device):  # a function mode sees every call a second time
        out = causal(q, k, v)
    torch.testing.assert_close(out, causal(q, k, v), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_jagged_tensors_come_to_us():
    parts = [torch.randn(length, HEADS, 64) for length in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    with tv.patch_sdpa(), expect_our_op():
        out = F.scaled_dot_product_attention(x, x, x)
    torch.testing.assert_close(out.values(), F.scaled_dot_product_attention(x, x, x).values())


@pytest.mark.parametrize("build", [SelfAttention, encoder, lambda: encoder("relu", True)])
@torch.no_grad()
def test_the_inference_fast_path_comes_to_us(device, build):
    model, x = build().to(device, torch.bfloat16).eval(), tokens(device)
    with tv.patch_sdpa(), expect_our_op():
        out = model(x)
    with expect_our_op(False):
        assert_like_stock(out, model, x)
    assert out.stride() == model(x).stride()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("build", [SelfAttention, encoder, lambda: encoder("relu", True)])
@torch.no_grad()
def test_the_fast_path_keeps_its_result_with_padding(device, build):
    """An encoder gives zeros at padded positions."""
    model, x = build().to(device, torch.bfloat16).eval(), tokens(device)
    padding = torch.arange(LENGTH, device=device) >= torch.tensor([[LENGTH], [25]], device=device)
    mask = {"key_padding_mask" if build is SelfAttention else "src_key_padding_mask": padding}
    with tv.patch_sdpa():
        out = model(x, **mask)
    assert torch.equal(out, model(x, **mask))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_encoder_trains_with_padding(device, compiled):
    model, x = encoder().to(device, torch.bfloat16), tokens(device)
    padding = torch.arange(LENGTH, device=device) >= torch.tensor([[LENGTH], [25]], device=device)
    upstream = torch.randn_like(x)

    def results(model, x):
        x = x.detach().requires_grad_()
        out = model(x, src_key_padding_mask=padding)
        return out, *torch.autograd.grad(out, x, upstream.to(out.dtype))

    exact, plain = results(copy.deepcopy(model).double(), x.double()), results(model, x)
    if compiled:
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    with tv.patch_sdpa():
        results(model, x)  # tracing shows in a profile too
        with expect_our_op():
            ours = results(model, x)
    for actual, wide, narrow in zip(ours, exact, plain, strict=True):
        tv.testing.assert_accurate(actual, exact=wide, plain=narrow)


@torch.no_grad()
def test_need_weights_stays_with_pytorch(device):
    model, x = SelfAttention(need_weights=True).to(device, torch.bfloat16), tokens(device)
    with tv.patch_sdpa(), expect_our_op(False):
        out = model(x)
    assert torch.equal(out, model(x))


@pytest.mark.parametrize("kind", ["function", "module", "module in training mode"])
@torch.no_grad()
def test_a_compiled_model_follows_the_patch(device, kind):
    model, inputs = causal, qkv(device)
    if kind != "function":
        model = SelfAttention().to(device, torch.bfloat16).train(kind != "module")
        inputs = [tokens(device)]
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for routed in False, True, False, True:
        with patched_if(routed):
            compiled(*inputs)  # tracing shows in a profile too
            with expect_our_op(routed):
                out = compiled(*inputs)
        assert_near(out, model(*inputs))
    assert len(graphs) == 2


@torch.no_grad()
def test_inductor_s_caches_keep_the_two_apart(device):
    model, x = SelfAttention().to(device, torch.bfloat16), tokens(device)
    for routed in False, True, False:
        torch.compiler.reset()  # leaves only the caches on disk
        compiled = torch.compile(model, fullgraph=True)
        with patched_if(routed):
            compiled(x)
            with expect_our_op(routed):
                out = compiled(x)
        assert_near(out, model(x))


def test_dynamo_may_first_start_under_the_patch():
    """It lists PyTorch's functions by name, once."""
    script = """if True:
        import torch, torch_vidrial as tv
        tv.integrations.routing.on_gpu = lambda x: True
        model, x = torch.nn.MultiheadAttention(8, 2).requires_grad_(False), torch.randn(5, 1, 8)
        run = torch.compile(
            lambda x: model(x, x, x, need_weights=False)[0], backend="aot_eager", fullgraph=True
        )
        def ours_runs():
            run(x)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
                run(x)
            return any(event.name == "vidrial::attention" for event in seen.events())
        with tv.patch_sdpa():
            under = ours_runs()
        print("routed:", under, ours_runs())
    """
    assert "routed: True False" in run_python("-c", script)


def test_cpu_tensors_stay_with_pytorch(monkeypatch):
    monkeypatch.undo()
    inputs, model = [x.requires_grad_() for x in qkv("cpu", rows=20, keys=50)], encoder()

    def results():
        bias = causal_lower_right(20, 50)
        outputs = [causal(*inputs), F.scaled_dot_product_attention(*inputs, bias)]
        compiled = torch.compile(causal, backend="aot_eager", fullgraph=True)(*inputs)
        x = torch.linspace(-1, 1, 6 * WIDTH).view(2, 3, WIDTH)
        with torch.no_grad():
            inferred = model.eval()(x)
        gradients = torch.autograd.grad(sum(outputs).sum(), inputs)
        return *outputs, compiled, *gradients, inferred, model.train()(x)

    with tv.patch_sdpa(), expect_our_op(False):
        actual = results()
    assert all(map(torch.equal, actual, results()))


class Causal(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_export_holds_our_op_for_cuda_tensors(monkeypatch, device, strict):
    monkeypatch.undo()
    with FakeTensorMode():
        inputs = tuple(torch.empty(2, 4, 40, 64, device=device, dtype=torch.half) for _ in "qkv")
    with tv.patch_sdpa():
        program = torch.export.export(Causal(), inputs, strict=strict)
    assert ("vidrial.attention" in str(program.graph)) == on_kernels(device)


def test_torchscript_gets_pytorch_s_attention():
    model, x = encoder(), tokens("cpu").float()
    with tv.patch_sdpa(), expect_our_op(False):
        out = torch.jit.script(model)(x)
    torch.testing.assert_close(out, model(x))


def test_a_model_that_holds_the_function_can_be_copied():
    with tv.patch_sdpa():
        held = F.scaled_dot_product_attention
    assert pickle.loads(pickle.dumps(held)) is copy.deepcopy(held) is held


@pytest.mark.gpu
def test_a_cuda_graph_keeps_our_kernel():
    q, k, v = qkv("cuda")
    with tv.patch_sdpa():
        replay = captured(lambda: causal(q, k, v))
    assert torch.equal(replay(), tv.scaled_dot_product_attention(q, k, v, is_causal=True))
