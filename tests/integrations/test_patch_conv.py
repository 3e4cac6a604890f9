"""tv.patch_conv: which calls reach us, alone and beside tv.patch_sdpa."""

import contextlib
import copy
import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from patching import causal, is_routed, routed_on_cpu  # noqa: F401
from support import qkv
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from watching import expect_our_op

import torch_vidrial as tv

pytestmark = pytest.mark.emulates(0)


def expect_our_conv(expected=True):
    return expect_our_op(expected, "vidrial::conv")


def patched_if(routed):
    return tv.patch_conv() if routed else contextlib.nullcontext()


def layer_and_image():
    return nn.Conv2d(4, 4, 3, padding=1), torch.randn(2, 4, 5, 5, requires_grad=True)


@pytest.mark.parametrize(
    ("dims", "options"),
    [(1, {"stride": 2}), (2, {"padding": 1, "padding_mode": "reflect"}), (3, {"padding": "same"})],
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_modules_are_routed_until_removal(dims, options, batch):
    layer, x = getattr(nn, f"Conv{dims}d")(4, 6, 3, **options), torch.randn(*batch, 4, *[5] * dims)
    patch = tv.patch_conv()
    with expect_our_conv():
        out = layer(x)
    patch.remove()
    with expect_our_conv(False):
        torch.testing.assert_close(out, layer(x))


@pytest.mark.kernels
@pytest.mark.emulates(1)
def test_a_model_trains_on_our_kernels_under_autocast(device):
    layer = nn.Conv2d(8, 8, 7, padding=3, groups=8, device=device)
    x = torch.randn(2, 8, 9, 9, device=device)
    plain, wide = copy.deepcopy(layer).bfloat16(), copy.deepcopy(layer).double()
    with tv.patch_conv(), torch.autocast(device, torch.bfloat16), expect_our_conv():
        out = layer(x)
    found = []
    for module, y in (layer, out), (wide, wide(x.double())), (plain, plain(x.bfloat16())):
        found.append((y, torch.autograd.grad(y, module.weight, x.to(y.dtype))[0].to(y.dtype)))
    for actual, exact, rounded in zip(*found, strict=True):
        tv.testing.assert_accurate(actual, exact=exact, plain=rounded)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("removed", [0, 1])
def test_the_two_patches_begin_and_end_in_any_order(order, removed):
    layer, x = layer_and_image()
    patches = [begin() for begin in (tv.patch_sdpa, tv.patch_conv)[::order]][::order]
    assert is_routed() and F.conv2d is not torch.conv2d
    patches.pop(removed).remove()
    with expect_our_op(removed == 1):
        causal(*qkv("cpu", rows=5))
    with expect_our_conv(removed == 0):
        layer(x)
    assert is_routed() == (F.conv2d is torch.conv2d) == (removed == 1)
    patches[0].remove()


def test_other_threads_and_names_imported_before(monkeypatch):
    module, (layer, x) = types.ModuleType("convolving"), layer_and_image()
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("from torch.nn.functional import conv2d as convolve", vars(module))
    with tv.patch_conv(), ThreadPoolExecutor(1) as pool:
        out = pool.submit(module.convolve, input=x, weight=layer.weight).result()
        assert pickle.loads(pickle.dumps(F.conv2d)) is F.conv2d
    assert "vidrial" in out.grad_fn.name() and module.convolve is torch.conv2d


def test_a_compiled_model_follows_the_patch():
    layer, x = layer_and_image()
    compiled = torch.compile(nn.Sequential(layer), backend="aot_eager", fullgraph=True)
    for turn, routed in enumerate([False, True, False, True]):
        stance = torch.compiler.set_stance("fail_on_recompile" if turn > 1 else "default")
        with stance, patched_if(routed), expect_our_conv(routed):
            out = compiled(x)
        torch.testing.assert_close(out, layer(x))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("in_forward", [False, True])
@pytest.mark.parametrize("beside", [contextlib.nullcontext, tv.patch_sdpa])
def test_a_checkpoint_recomputes_as_its_forward_did(reentrant, in_forward, beside):
    layer, x = layer_and_image()
    with beside():
        with patched_if(in_forward):
            out = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=reentrant)
        with patched_if(not in_forward), expect_our_conv(in_forward):
            out.sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(layer(x).sin().sum(), x)[0])


def test_what_looks_for_pytorch_s_call_gets_it():
    (layer, x), seen = layer_and_image(), []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func is F.conv2d)
            return func(*args, **kwargs or {})

    class Subclass(torch.Tensor):
        pass

    with tv.patch_conv(), expect_our_conv(False):
        for context in Watch(), FlopCounterMode(display=False), torch.backends.cudnn.flags(False):
            with context:
                layer(x)
        assert any(seen) and type(layer(x.as_subclass(Subclass))) is Subclass
        torch.fx.symbolic_trace(layer)(x)
        F.conv2d(x.cfloat(), layer.weight.cfloat())
        layer(x[:0])
    with tv.patch_conv(), sdpa_kernel(SDPBackend.MATH), expect_our_conv():
        layer(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_calls_pytorch_s():
    layer, x = layer_and_image()
    with tv.patch_conv(), expect_our_conv(False):
        torch.jit.script(layer)(x)


def test_a_report_says_why(lenient, capsys):
    (layer, x), small = layer_and_image(), torch.ones(1, 4, 5, 5, dtype=torch.bfloat16)
    with tv.emulate("sm_90"), tv.report():
        layer(x)
        with tv.patch_conv():
            with pytest.warns(tv.FallbackWarning):
                layer(x)
            layer.bfloat16()(small)
    printed = capsys.readouterr().out
    assert "0 of 3 calls" in printed and printed.count("conv2d  Conv2d") == 3
    for words in "tv.patch_conv() is not on", "not torch.float32", "cuDNN":
        assert words in printed
