"""tv.flex_attention under torch.compile, CUDA graphs and autocast, and its errors."""

import inspect

import pytest
import torch
from devices import by_device
from mods import check_training, formula, variants
from support import captured, never_synchronising, qkv, results_and_gradients
from torch.nn.attention import flex_attention as pytorch
from torch.utils.checkpoint import checkpoint

import torch_vidrial as tv
from torch_vidrial import jit


def causal(b, h, q, kv):
    return q >= kv


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.window = torch.nn.Embedding(9, 4), 40
        self.gain = torch.nn.Parameter(torch.ones(4, 2))

    def forward(self, q, k, v, block_mask=None):
        def score_mod(score, b, h, q, kv):
            return score * self.gain[h][b].to(score.dtype) + self.bias((q - kv).clamp(0, 8))[h]

        def near(b, h, i, j):
            return i - j < self.window + q.shape[2] // 8

        mask = (
            {"block_mask": block_mask}
            if block_mask
            else {"mask_mod": pytorch.and_masks(causal, near)}
        )
        return tv.flex_attention(q, k, v, score_mod, **mask)


def trained(function, layer, inputs, *more):
    found = results_and_gradients(
        lambda **x: function(*x.values(), *more), dict(zip("qkv", inputs, strict=True))
    )
    out = function(*inputs, *more)
    return found, torch.autograd.grad(out.float().square().sum(), list(layer.parameters()))


def test_it_has_pytorch_s_signature():
    ours, theirs = (inspect.signature(x.flex_attention).parameters for x in (tv, pytorch))
    assert [(x.name, x.kind, x.default) for x in list(ours.values())[:-1]] == [
        (x.name, x.kind, x.default) for x in theirs.values()
    ]


@pytest.mark.not_emulated
def test_compiled(device):
    torch.compiler.reset()
    layer = Layer().to(device)
    compiled = torch.compile(
        layer, fullgraph=True, backend=by_device(device, "inductor", "aot_eager")
    )
    for step, length in enumerate((150, 200, 90)):
        inputs = qkv(device, rows=length)
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            found = trained(compiled, layer, inputs)
        torch.testing.assert_close(found, trained(layer, layer, inputs), rtol=1e-3, atol=1e-3)
    layer.window = 7
    torch.testing.assert_close(compiled(*inputs), layer(*inputs))


@pytest.mark.not_emulated
@pytest.mark.slow
def test_compiled_alone_with_a_block_mask_and_changing_floats(device):
    torch.compiler.reset()
    compiled = torch.compile(
        tv.flex_attention, fullgraph=True, backend=by_device(device, "inductor", "aot_eager")
    )
    inputs, mask = qkv(device), pytorch.create_block_mask(causal, None, None, 150, 150, device)
    for cap, scale in (1.0, 0.1), (2.0, 0.2), (3.0, 0.2), (3.0, 0.3):

        def softcap(score, b, h, q, kv, cap=cap):
            return cap * torch.tanh(score / cap) + score.sigmoid() ** cap

        found, right = (
            f(*inputs, softcap, mask, scale, return_lse=True) for f in (compiled, tv.flex_attention)
        )
        torch.testing.assert_close(found, right)
    with pytest.raises(Exception, match=r"(?s)lgamma.*test_flex_in_pytorch"):
        compiled(*inputs, lambda score, b, h, q, kv: score.lgamma())


def test_exported_and_checkpointed():
    layer, inputs = Layer(), qkv("cpu")
    right = trained(layer, layer, inputs)

    def checkpointed(*x):
        return checkpoint(layer, *x, use_reentrant=False)

    for function in checkpointed, torch.compile(checkpointed, fullgraph=True, backend="aot_eager"):
        torch.testing.assert_close(trained(function, layer, inputs), right)
    exported = torch.export.export(layer, tuple(inputs)).module()
    torch.testing.assert_close(trained(exported, exported, inputs), right)


@pytest.mark.emulates(0)
def test_new_values_and_lengths_compile_nothing(device, monkeypatch):
    def run(length):
        score_mod, mask_mod, learned = variants(4, length, device)["all"]
        check_training(*qkv(device, rows=length, key_heads=2), score_mod, mask_mod, **learned)

    run(200)
    monkeypatch.setattr(jit.Template, "program", None)
    run(131)


@pytest.mark.gpu
def test_a_graph_follows_the_captured_tensors():
    q, k, v = (x.requires_grad_() for x in qkv("cuda", rows=700))
    ids, slopes = torch.zeros(700, dtype=torch.int32, device="cuda"), torch.zeros(4, device="cuda")
    slopes.requires_grad_()

    def run():
        out = tv.flex_attention(
            q, k, v, lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
            mask_mod=lambda b, h, i, j: ids[i] == ids[j],
        )  # fmt: skip
        return [out.detach(), *torch.autograd.grad(out, (q, k, v, slopes), v.detach())]

    replay = captured(run)
    for size in 50, 300:
        ids.copy_(torch.arange(700) // size), slopes.detach().uniform_(0, 0.1)
        with never_synchronising():
            right = run()
        torch.testing.assert_close(replay(), right, rtol=1e-3, atol=1e-3)


@pytest.mark.not_emulated
def test_autocast_and_the_fallback(device, lenient):
    score_mod, mask_mod, learned = variants(4, 150, device)["relative"]
    inputs = qkv(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        assert tv.flex_attention(*inputs, mask_mod=causal).dtype == torch.bfloat16
    inputs[2] = inputs[2].repeat(1, 1, 1, 5)
    with pytest.warns(tv.FallbackWarning) if device == "cuda" else torch.enable_grad():
        check_training(*inputs, score_mod, mask_mod, **learned)


@pytest.mark.emulates(0)
@pytest.mark.parametrize(("batch", "rows", "keys"), [(0, 9, 9), (2, 0, 9), (2, 9, 0)])
def test_empty_inputs(device, batch, rows, keys):
    inputs = [x.requires_grad_() for x in qkv(device, batch, rows=rows, keys=keys)]
    bias = torch.zeros(keys, device=device, requires_grad=True)
    out = tv.flex_attention(*inputs, lambda s, b, h, q, kv: s + bias[kv], mask_mod=causal)
    found = torch.autograd.grad(out.sum(), [*inputs, bias])
    assert out.shape == inputs[0].shape and not any(x.any() for x in (out, *found))


def test_a_learned_tensor_is_refused_in_deterministic_mode():
    bias = torch.zeros(150, requires_grad=True)
    with tv.emulate("sm_90"):
        out = tv.flex_attention(*qkv("cpu", rows=0), lambda s, b, h, q, kv: s + bias[kv])
    score_mod, mask_mod, learned = variants(4, 200, "cpu")["all"]
    torch.use_deterministic_algorithms(True)
    try:
        out.sum().backward()  # which has nothing to sum
        with tv.emulate("sm_90"), pytest.raises(RuntimeError, match="no fixed order"):
            check_training(*qkv("cpu", rows=200, key_heads=2), score_mod, mask_mod, **learned)
    finally:
        torch.use_deterministic_algorithms(False)


def test_errors_name_their_cause():
    q, k, v = qkv("cpu")
    short, elsewhere = torch.zeros(149), torch.zeros(150, device="meta")
    mask = pytorch.create_block_mask(causal, 3, None, 150, 150, "cpu")
    for arguments, error, message in [
        ({"key": k[:, :2], "value": v[:, :2]}, ValueError, "enable_gqa"),
        ({"query": q[0]}, ValueError, "query must be"),
        ({"value": v.half(), "mask_mod": causal}, TypeError, "one floating-point dtype"),
        ({"mask_mod": lambda b, h, q, kv: short[kv] > 0}, IndexError, "kv_idx.*size of 150"),
        ({"score_mod": lambda s, b, h, q, kv: s + short[None, :4][-2, h]}, IndexError, "size of 2"),
        ({"score_mod": lambda s, b, h, q, kv: elsewhere[q]}, ValueError, "a tensor on meta"),
        ({"score_mod": short}, TypeError, "score_mod must be a function"),
        ({"block_mask": short}, TypeError, "BlockMask"),
        ({"block_mask": mask}, ValueError, "do not broadcast"),
        ({"block_mask": mask, "query": q[:, :, :99]}, ValueError, "made for the lengths"),
        ({"block_mask": mask, "mask_mod": causal}, ValueError, "not both"),
    ]:
        with pytest.raises(error, match=message):
            tv.flex_attention(**{"query": q, "key": k, "value": v} | arguments)
    assert formula(q, k, v).allclose(tv.flex_attention(q, k, v), atol=0.03)


def test_vmap_and_its_gradients():
    inputs, biases = torch.randn(3, 1, 2, 20, 16).bfloat16(), torch.randn(3, 20)

    def run(attend):
        def loss(x, bias):
            out = attend(
                x,
                x,
                x,
                lambda s, b, h, q, kv: s + bias[kv],
                mask_mod=lambda b, h, q, kv: bias[kv] > -q,
            )
            return out.float().square().sum()

        leaves = [x.clone().requires_grad_() for x in (inputs, biases)]
        by_autograd = torch.autograd.grad(torch.vmap(loss)(*leaves).sum(), leaves)
        return by_autograd, torch.vmap(torch.func.grad(loss, (0, 1)))(inputs, biases)

    def wide(q, k, v, *mods, **named):
        return formula(q.float(), k.float(), v.float(), *mods, **named)

    torch.testing.assert_close(run(tv.flex_attention), run(wide), rtol=0.05, atol=0.1)
