"""The patch and the back end leave PyTorch the calls at which it may be faster."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import qkv
from test_transformers import build, logits_and_gradients, text
from watching import expect_our_op

import torch_vidrial as tv
from torch_vidrial import cli, jit
from torch_vidrial.cli import compare
from torch_vidrial.integrations import standings
from torch_vidrial.ops.attention.op import op


@pytest.fixture(autouse=True)
def _unmeasured(no_records, lenient, monkeypatch, request):
    """Who gets a call is the question, so ours runs the reference."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(op, "on_kernels", lambda p: False)
        monkeypatch.setattr(op, "run", op.plan_and_run)
    standings._losses.cache_clear()
    torch.compiler.reset()
    yield
    standings._losses.cache_clear()


def attend(*inputs, **options):
    return F.scaled_dot_product_attention(*inputs, **options)


@pytest.mark.parametrize(
    ("arch", "ours"), [("sm_86", True), ("sm_90", True), ("sm_100", False), ("sm_120", False)]
)
def test_until_it_is_measured_the_gpu_s_age_decides(arch, ours):
    with tv.emulate(arch), tv.patch_sdpa(), expect_our_op(ours):
        attend(*qkv("cpu", rows=20))


@pytest.mark.parametrize(("arch", "ours"), [("sm_86", False), ("sm_90", True), ("sm_100", False)])
@pytest.mark.parametrize("heads", [{"size": 512}, {"dtype": torch.float32}], ids=str)
def test_wide_heads_and_float32_are_known_to_win_only_on_hopper(arch, ours, heads):
    with tv.emulate(arch), tv.patch_sdpa(), expect_our_op(ours):
        attend(*qkv("cpu", rows=20, **heads))


def test_float32_decode_is_not_known_to_win():
    with tv.emulate("sm_90"), tv.patch_sdpa(), expect_our_op(False):
        attend(*qkv("cpu", rows=1, keys=20, dtype=torch.float32))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_tensors_stay_with_pytorch():
    x = torch.nested.nested_tensor([torch.randn(2, n, 8) for n in (3, 5)])
    with tv.emulate("sm_90"), tv.patch_sdpa(), expect_our_op(False):
        attend(x, x, x)


def test_direct_calls_and_strict_mode_keep_our_kernels(monkeypatch):
    with tv.emulate("sm_100"), tv.patch_sdpa():
        with expect_our_op():
            tv.scaled_dot_product_attention(*qkv("cpu", rows=20))
        monkeypatch.setenv("TORCH_VIDRIAL_STRICT", "1")
        with expect_our_op():
            attend(*qkv("cpu", rows=20))


def test_a_compiled_call_and_the_fast_path_stay_too():
    layer = torch.nn.TransformerEncoderLayer(128, 2, batch_first=True).bfloat16().eval()
    with tv.emulate("sm_100"), tv.patch_sdpa(), expect_our_op(False), torch.no_grad():
        torch.compile(attend, backend="aot_eager", fullgraph=True)(*qkv("cpu", rows=20))
        layer(torch.randn(2, 20, 128).bfloat16())


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", ["mistral", "bert"])
def test_the_back_end_then_gives_sdpa_s_bits(name, padding):
    ours, stock, _ = build(name, "cpu")
    stock.set_attn_implementation("sdpa")
    inputs = text("cpu", padding)
    with tv.emulate("sm_100"), expect_our_op(False):
        results = logits_and_gradients(ours, inputs)
    assert all(map(torch.equal, results, logits_and_gradients(stock, inputs)))


def test_what_would_fall_back_goes_straight_to_pytorch_with_the_warning():
    ours, _, stock = build("mistral", "cpu")
    stock.set_attn_implementation("sdpa")
    inputs = text("cpu", "left")
    with tv.emulate("sm_90"), tv.patch_sdpa():
        with pytest.warns(tv.FallbackWarning, match="head sizes"), expect_our_op(False):
            attend(*qkv("cpu", rows=20, value_size=520))
        with pytest.warns(tv.FallbackWarning, match="float64"), expect_our_op(False):
            logits = ours.double()(**inputs).logits
        with torch.autocast("cpu"), expect_our_op():
            ours.float()(**inputs)
    assert torch.equal(logits, stock.double()(**inputs).logits)


@torch.no_grad()
def test_a_softcap_is_never_left_to_sdpa():
    with tv.emulate("sm_100"), expect_our_op():
        build("gemma2", "cpu")[0](**text("cpu", "none"))


def test_the_comparison_decides_from_then_on(monkeypatch, capsys):
    """With made-up times: we win but for training, and but for wide heads under a mask."""

    def times(work, case):
        return 1, 0.5 if "training" in work or (case["mask"] and case["head_size"] > 64) else 2

    monkeypatch.setattr(compare, "_microseconds", times)
    monkeypatch.setattr(compare, "_gpu", lambda: jit.target_of(-1))
    monkeypatch.setattr(jit, "build_many", lambda programs: [])
    keep = torch.ones(20, dtype=torch.bool)
    with tv.emulate("sm_100"), tv.patch_sdpa():
        assert cli.main(["compare"]) == 0
        standings._losses.cache_clear()  # as in a new process
        for ours, inputs, options in [
            (True, qkv("cpu", rows=20, size=128), {}),
            (True, qkv("cpu", rows=20, size=40), {"attn_mask": keep[None]}),
            (True, qkv("cpu", rows=1, keys=20), {}),
            (True, qkv("cpu", rows=20, size=512), {"attn_mask": keep[None]}),
            (True, qkv("cpu", rows=20, dtype=torch.float32), {}),
            (False, qkv("cpu", rows=20, dtype=torch.float32), {"dropout_p": 0.5}),
            (False, qkv("cpu", rows=20, size=256), {"attn_mask": keep[None]}),
            (False, [x.requires_grad_() for x in qkv("cpu", rows=20)], {}),
            (False, qkv("cpu", rows=20), {"dropout_p": 0.5}),
        ]:
            with expect_our_op(ours):
                attend(*inputs, **options)
    assert re.search(r"masked decode +128 +0.50 +0.50 +PyTorch", capsys.readouterr().out)
    with tv.emulate("sm_120"), tv.patch_sdpa(), expect_our_op(False):
        attend(*qkv("cpu", rows=20))


@pytest.mark.parametrize(
    "content", [b"", b"[]", b'{"wins": {"decode, head size 64": "no"}}', b"[" * 200_000], ids=len
)
def test_a_damaged_comparison_is_named_and_skipped(content):
    with tv.emulate("sm_90"), tv.patch_sdpa():
        path = standings.path_of(jit.target_of(-1))
        path.parent.mkdir()
        path.write_bytes(content)
        with pytest.warns(UserWarning, match=path.name), expect_our_op():
            attend(*qkv("cpu", rows=20))


def test_compare_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["compare"]) == 1 and "needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.gpu_cases(0)
def test_compare_on_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(standings, "HEAD_SIZES", (64,))
    monkeypatch.setattr(
        standings, "SPLIT_D", [("float32 training", 64), ("float32 decode", 64), ("forward", 512)]
    )
    assert cli.main(["compare"]) == 0
    rows = re.findall(
        r" (?:64|512) +([\d.]+) +([\d.]+) +(?:vidrial|PyTorch)", capsys.readouterr().out
    )
    assert len(rows) == 9 and all(float(x) > 0.1 for row in rows for x in row)
    assert standings.path_of(jit.target_of(0)).exists()
