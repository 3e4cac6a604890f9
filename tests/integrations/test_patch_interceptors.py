"""tv.patch_sdpa: whatever replaces or intercepts SDPA gets the result that it gets without us."""

import contextlib
import itertools
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from patching import causal, is_routed, patched_if, routed_on_cpu  # noqa: F401
from processes import on_ranks
from support import qkv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from watching import expect_our_op

import torch_vidrial as tv
from torch_vidrial.integrations import routing

pytestmark = pytest.mark.emulates(0)


def both_orders(make):
    for first, second in (tv.patch_sdpa, make), (make, tv.patch_sdpa):
        with first(), second():
            yield


def compiled_if(compiled, function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, disable=not compiled)


@on_ranks(2)
def test_pytorch_s_context_parallel(mesh):
    """Its ring has only CUDA kernels. On the CPU, DTensor gathers the sequence."""
    from torch.distributed.tensor.experimental import _attention, context_parallel

    # The other value size rules out the CPU's fused kernel, for which DTensor has no rule.
    whole = qkv("cpu", rows=16, value_size=32, dtype=torch.float32)
    expected = F.scaled_dot_product_attention(*whole).chunk(2, 2)[mesh.get_rank()]
    buffers = [x.clone() for x in whole]

    def split():
        return context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2, 2, 2])

    with (
        mock.patch.object(routing, "on_gpu", lambda x: True),
        mock.patch.object(_attention._cp_options, "enable_load_balance", False),
    ):
        for _ in both_orders(split):
            torch.testing.assert_close(F.scaled_dot_product_attention(*buffers), expected)
    assert F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention


# Ways in which a __torch_function__ knows the function.
LIBRARY = """if True:
    import torch, torch.nn.functional as F

    SDPA = F.scaled_dot_product_attention
    TABLE = {F.scaled_dot_product_attention: "value"}

    def is_sdpa(func):
        return func is F.scaled_dot_product_attention

    def make(base):
        enclosed = F.scaled_dot_product_attention

        class Handler(base):
            attribute = F.scaled_dot_product_attention

            def __torch_function__(self, func, types, args=(), kwargs=None):
                with torch._C.DisableTorchFunctionSubclass():
                    return args[2] * 2 if %s else func(*args, **(kwargs or {}))

            if base is torch.Tensor:
                __torch_function__ = classmethod(__torch_function__)

        return Handler

    Mode, Subclass = make(torch.overrides.TorchFunctionMode), make(torch.Tensor)
"""
RECOGNITIONS = [
    "func is F.scaled_dot_product_attention",
    "func is torch._C._nn.scaled_dot_product_attention",
    "func is SDPA",
    "func is enclosed",
    "func is self.attribute",
    "func in TABLE",
    "is_sdpa(func)",
    "func.__name__ == 'scaled_dot_product_attention'",
]
NUMBERS = itertools.count()


def library(monkeypatch, recognition):
    module = types.ModuleType(f"library_{next(NUMBERS)}")  # Dynamo caches modules by name
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(LIBRARY % recognition, vars(module))
    return module


@pytest.mark.parametrize("imported_under_patch", [False, True])
@pytest.mark.parametrize("kind", ["mode", "subclass"])
@pytest.mark.parametrize("recognition", RECOGNITIONS)
def test_a_torch_function_finds_the_call(monkeypatch, recognition, kind, imported_under_patch):
    q, k, v = qkv("cpu", rows=8)
    with patched_if(imported_under_patch):
        other = library(monkeypatch, recognition)
    q = q.as_subclass(other.Subclass) if kind == "subclass" else q
    with tv.patch_sdpa(), other.Mode() if kind == "mode" else contextlib.nullcontext():
        out = causal(q, k, v)
    assert torch.equal(out, v * 2)


@pytest.mark.parametrize("kind", ["mode", "subclass"])
@pytest.mark.parametrize("recognition", [RECOGNITIONS[i] for i in (0, 2, 5)])
def test_a_torch_function_finds_a_compiled_call(monkeypatch, recognition, kind):
    (q, k, v), other = qkv("cpu", rows=8), library(monkeypatch, recognition)
    attend = compiled_if(True, causal)
    with tv.patch_sdpa():
        with expect_our_op():
            attend(q, k, v)
        q = q.as_subclass(other.Subclass) if kind == "subclass" else q
        with other.Mode() if kind == "mode" else contextlib.nullcontext():
            out = attend(q, k, v)
        assert is_routed()
    assert torch.equal(out, v * 2)


def test_a_mode_finds_a_call_through_an_older_reference(monkeypatch):
    (q, k, v), other = qkv("cpu", rows=8), library(monkeypatch, RECOGNITIONS[0])
    held = F.scaled_dot_product_attention
    with tv.patch_sdpa(), other.Mode():
        out = held(q, k, v)
    assert torch.equal(out, v * 2)


def test_a_mode_finds_multi_head_attention():
    held, found = F.multi_head_attention_forward, []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            found.append(func is held and func is F.multi_head_attention_forward)
            return func(*args, **(kwargs or {}))

    model, x = torch.nn.MultiheadAttention(8, 2), torch.randn(5, 1, 8)
    with tv.patch_sdpa(), Watching():
        model(x, x, x, need_weights=False)
    assert sum(found) == 1


def test_a_dispatch_mode_sees_pytorch_s_ops(device):
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    inputs, seen = qkv(device), []
    with Recording():
        causal(*inputs)
    expected = seen.copy()
    for _ in both_orders(Recording):
        seen.clear()
        causal(*inputs)
        assert seen == expected


def test_the_flop_count_is_pytorch_s(device):
    inputs, counts = [x.requires_grad_() for x in qkv(device)], []
    for routed in False, True:
        with patched_if(routed), FlopCounterMode(display=False) as counter:
            F.scaled_dot_product_attention(*inputs, dropout_p=0.1).sum().backward()
        counts.append(counter.get_flop_counts()["Global"])
    assert counts[0] and counts[0] == counts[1]


def test_fx_records_pytorch_s_function():
    with tv.patch_sdpa():
        graph = torch.fx.symbolic_trace(causal).graph
    assert any(node.target is F.scaled_dot_product_attention for node in graph.nodes)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_choice_of_back_ends(device, compiled):
    def choosing(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return causal(q, k, v)

    inputs, attend = qkv(device), compiled_if(compiled, causal)
    with tv.patch_sdpa():
        for _ in range(2):
            with expect_our_op():
                attend(*inputs)
            with expect_our_op(False):
                compiled_if(compiled, choosing)(*inputs)
                with sdpa_kernel(SDPBackend.MATH):
                    attend(*inputs)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("ours_ends_first", [False, True])
@pytest.mark.parametrize("ours_starts_first", [False, True])
def test_another_library_s_patch(device, ours_starts_first, ours_ends_first, compiled):
    inputs, attend = qkv(device), compiled_if(compiled, causal)
    expected = -attend(*inputs)
    ours = tv.patch_sdpa() if ours_starts_first else None
    before = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda *args, **kwargs: -before(*args, **kwargs)
    ours = ours or tv.patch_sdpa()
    assert torch.equal(attend(*inputs), expected)
    if ours_ends_first:
        ours.remove()
        assert torch.equal(attend(*inputs), expected)
    F.scaled_dot_product_attention = before
    with expect_our_op(not ours_ends_first):
        causal(*inputs)
    ours.remove()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_default_device_and_offloading_leave_the_call_with_us(device, compiled):
    inputs, attend = [x.requires_grad_() for x in qkv(device)], compiled_if(compiled, causal)
    for context in torch.device(device), torch.autograd.graph.save_on_cpu():
        with tv.patch_sdpa(), context, expect_our_op():
            attend(*inputs)
