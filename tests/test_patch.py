"""tv.patch_sdpa: which calls reach us, and that it leaves nothing behind."""

import contextlib
import copy
import functools
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from support import assert_attention, bottom_right, qkv, run_python
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from watching import expect_our_op

import torch_vidrial as tv
from torch_vidrial.integrations import routing

WIDTH, HEADS, LENGTH = 128, 2, 40


def state():
    return (
        F.scaled_dot_product_attention,
        F.multi_head_attention_forward,
        torch.backends.mha.get_fastpath_enabled(),
    )


@pytest.fixture(autouse=True)
def _leaves_nothing_behind():
    before = state()
    torch.compiler.reset()
    yield
    assert state() == before


def patched_if(routed):
    return tv.patch_sdpa() if routed else contextlib.nullcontext()


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def is_routed():
    return F.scaled_dot_product_attention is routing.routed_sdpa


class SelfAttention(nn.Module):
    def __init__(self, need_weights=False):
        super().__init__()
        self.need_weights = need_weights
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x, **masks):
        return self.attention(x, x, x, need_weights=self.need_weights, **masks)[0]


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, 0.0, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def tokens(device):
    return torch.randn(2, LENGTH, WIDTH, device=device, dtype=torch.bfloat16)


def assert_like_stock(out, model, x, **options):
    exact = copy.deepcopy(model).double()(x.double(), **options)
    tv.testing.assert_accurate(out, exact=exact, plain=model(x, **options))


def assert_near(actual, expected):
    assert (actual.float() - expected.float()).norm() < 0.02 * expected.float().norm()


def test_the_function_is_routed_until_removal(device):
    q, k, v = qkv(device)
    patch = tv.patch_sdpa()
    with expect_our_op():
        out = causal(q, k, v)
    patch.remove()
    with expect_our_op(False):
        assert_attention(out, q, k, v, is_causal=True)


def test_patches_nest_and_end_in_any_order():
    first, second = tv.patch_sdpa(), tv.patch_sdpa()
    with tv.patch_sdpa():
        first.remove()
    first.remove()
    assert is_routed() and not torch.backends.mha.get_fastpath_enabled()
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


def test_a_fast_path_that_was_off_stays_off():
    torch.backends.mha.set_fastpath_enabled(False)
    tv.patch_sdpa().remove()
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(True)
    assert not enabled


@pytest.mark.parametrize("imported_under_patch", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_that_imported_the_function(monkeypatch, imported_under_patch, compiled):
    module = types.ModuleType("a_model")
    monkeypatch.setitem(sys.modules, "a_model", module)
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


@pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")
def test_the_fallback_does_not_come_back_to_us(device, lenient):
    q, k, v = qkv(device, dtype=torch.float32)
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


@pytest.mark.parametrize("build", [SelfAttention, encoder])
@torch.no_grad()
def test_modules_leave_their_inference_fast_path(device, build):
    model, x = build().to(device, torch.bfloat16).eval(), tokens(device)
    with tv.patch_sdpa(), expect_our_op():
        out = model(x)
    with expect_our_op(False):
        assert_like_stock(out, model, x)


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


def dropping(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5).tanh()


@pytest.mark.parametrize("kind", ["plain", "reentrant", "nested", "around a compiled block"])
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("in_forward", [False, True])
def test_a_checkpoint_recomputes_as_its_forward_ran(device, in_forward, in_backward, kind):
    inputs, block = qkv(device, rows=40), dropping
    if kind == "around a compiled block":
        block = torch.compile(dropping, backend="aot_eager", fullgraph=True)

    def checkpointed(*leaves):
        inner = functools.partial(checkpoint, block, use_reentrant=False)
        reentrant = kind in ("reentrant", "nested")
        return checkpoint(inner if kind == "nested" else block, *leaves, use_reentrant=reentrant)

    def gradients(run):
        leaves = [x.clone().requires_grad_() for x in inputs]
        torch.manual_seed(1)
        with patched_if(in_forward):
            out = run(*leaves)
        with patched_if(in_backward):
            with expect_our_op(in_forward) if run is checkpointed else contextlib.nullcontext():
                out.sum().backward()
            assert is_routed() == in_backward
        return [x.grad for x in leaves]

    for actual, expected in zip(gradients(checkpointed), gradients(block), strict=True):
        assert_near(actual, expected)  # with another dropout mask, they are unrelated


def test_threads_cannot_recompute_both_ways_at_once():
    errors = []

    def other_backward():
        try:
            stock.backward()
        except RuntimeError as error:
            errors.append(str(error))

    def block(x):
        if torch.is_grad_enabled():  # a reentrant checkpoint is recomputing
            thread = threading.Thread(target=other_backward)
            thread.start()
            thread.join()
        return x.sin()

    x = torch.ones((), requires_grad=True)
    stock = checkpoint(torch.sin, x, use_reentrant=True)
    with tv.patch_sdpa():
        checkpoint(block, x, use_reentrant=True).backward()
    assert len(errors) == 1 and "two threads" in errors[0]


def test_unknown_checkpoint_internals_are_refused(monkeypatch):
    monkeypatch.delattr(torch.utils.checkpoint, "_CheckpointFrame")
    with pytest.raises(RuntimeError, match="cannot follow the activation checkpoints"):
        tv.patch_sdpa()
    monkeypatch.undo()
    tv.patch_sdpa().remove()
    assert not is_routed()
