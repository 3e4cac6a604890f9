"""Outside strict mode, cuDNN keeps the convolutions at which we are not known to win."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from watching import expect_our_op

import torch_vidrial as tv
from torch_vidrial.ops.conv import api, standings

pytestmark = pytest.mark.usefixtures("lenient")
VAE, CONVNEXT, MOBILE = (1, 128, 512, 512), (128, 192, 28, 28), (128, 144, 56, 56)


def reason(shape, weight, *, arch="sm_90", bias=True, last=True, trains=False, **options):
    with tv.emulate(arch), FakeTensorMode():
        x = torch.empty(shape[0], *shape[2:], shape[1], dtype=torch.bfloat16).movedim(-1, 1)
        w, b = x.new_empty(weight).requires_grad_(trains), x.new_empty(weight[0]) if bias else None
        options = {"groups": shape[1] // weight[1]} | options
        p = api.params_of(len(shape) - 2, x if last else x.contiguous(), w, b, **options)
        return standings.reason_to_leave(p)


@pytest.mark.parametrize(
    ("shape", "weight", "options", "words"),
    [
        (VAE, (128, 128, 3, 3), {"trains": True}, None),
        (VAE, (128, 128, 3, 3), {"arch": "sm_86"}, "not known to win on"),
        (VAE, (128, 128, 3, 3), {"arch": "sm_100"}, "not known to win on"),
        (VAE, (128, 128, 3, 3), {"bias": False}, "no bias"),
        (VAE, (128, 128, 3, 3), {"dilation": 2}, "a dilation"),
        (VAE, (128, 32, 3, 3), {}, "groups"),
        (VAE, (24, 128, 3, 3), {}, None),
        (VAE, (24, 128, 3, 3), {"trains": True}, "training"),
        ((2, 1280, 8, 8), (1280, 1280, 3, 3), {}, "so small"),
        ((64, 3, 224, 224), (768, 3, 16, 16), {"stride": 16}, "a stride"),
        ((1, 384, 6, 120, 104), (384, 384, 3, 3, 3), {"trains": True}, None),
        ((1, 512, 6, 120, 104), (512, 512, 3, 3, 3), {"trains": True}, "3-D"),
        (CONVNEXT, (192, 1, 7, 7), {"bias": False, "padding": 3}, None),
        (CONVNEXT, (384, 1, 7, 7), {}, "multiplier"),
        ((1, 192, 28, 28), (192, 1, 7, 7), {}, "so small"),
        (CONVNEXT, (192, 1, 15, 15), {"padding": 7}, "so large"),
        ((4, 4096, 8192), (4096, 1, 4), {}, "changes the memory format"),
        (MOBILE, (144, 1, 3, 3), {"stride": 2, "trains": True}, "with a stride"),
        (MOBILE, (144, 1, 3, 3), {"bias": False}, "no bias"),
        (MOBILE, (144, 1, 3, 3), {"bias": False, "last": False}, None),
    ],
    ids=str,
)
def test_the_rule(shape, weight, options, words):
    found = reason(shape, weight, **options)
    assert words in found if words else found is None


@pytest.mark.kernels
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.emulates(2)
def test_a_small_call_is_ours_only_in_strict_mode(device, compiled, monkeypatch):
    x, weight = (torch.randn(s, device=device).bfloat16() for s in ((2, 8, 9, 9), (8, 1, 7, 7)))
    for strict in False, True:
        monkeypatch.setenv("TORCH_VIDRIAL_STRICT", str(int(strict)))
        torch.compiler.reset()
        run = torch.compile(
            lambda: F.conv2d(x, weight, padding=3, groups=8),
            backend="aot_eager",
            fullgraph=True,
            disable=not compiled,
        )
        with tv.patch_conv(), expect_our_op(strict, "vidrial::conv"):
            run()


def test_the_rule_compiles_with_dynamic_sizes(monkeypatch):
    monkeypatch.setattr(standings, "_FEWEST_DEPTHWISE_OUTPUTS", 4000)
    layer, graphs = torch.nn.Conv2d(32, 32, 7, padding=3, groups=32).bfloat16(), []
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append("vidrial.conv" in graph.code)
        return lambda *_: [torch.zeros(())]

    compiled = torch.compile(
        lambda x: layer(x).sum(), backend=backend, fullgraph=True, dynamic=True
    )
    with tv.emulate("sm_90"), tv.patch_conv():
        for size in 4, 5, 9, 10:
            compiled(torch.ones(2, 32, size, size, dtype=torch.bfloat16))
    assert graphs == [False, True]
