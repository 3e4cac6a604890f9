"""tv.flex_attention against its formula, and that formula against PyTorch's own."""

import math

import pytest
import torch
from devices import by_device
from mods import RandomMods, by_head, check_training, formula, random_mask, variants
from support import ROOT, assert_trains_alike, kernels_launched, qkv, results_and_gradients
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import torch_vidrial as tv
from torch_vidrial import tracing
from torch_vidrial.ops.attention import params
from torch_vidrial.ops.attention.kernels import configs
from torch_vidrial.ops.attention.kernels.variants import spec_of
from torch_vidrial.ops.attention.mods import Mods
from torch_vidrial.ops.built_in import KERNELS
from torch_vidrial.runtime import replay
from torch_vidrial.tuning import selection
from torch_vidrial.tuning.space import every_tuning

NAMES = list(variants(1, 1, "cpu"))


def assert_right(out, q, k, v, *mods, **options):
    exact = formula(q.double(), k.double(), v.double(), *mods, **options)
    tv.testing.assert_accurate(
        out, exact=exact, plain=formula(q, k, v, *mods, **options), inputs=[v]
    )


@pytest.mark.not_emulated
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", NAMES)
def test_the_formula_is_pytorch_s(device, name):
    """Which has no backward on the CPU."""
    if device == "cpu" and name != "all":
        pytest.skip("the one case has them all")
    torch.compiler.reset()  # it compiles each function, up to a limit
    score_mod, mask_mod, learned = variants(4, 200, device)[name]
    tensors = dict(zip("qkv", qkv(device, rows=200, key_heads=2), strict=True)) | learned
    mask = mask_mod and create_block_mask(mask_mod, 2, 4, 200, 200, device)

    def run(attend, **options):
        def function(q, k, v, **own):
            return attend(
                q,
                k,
                v,
                score_mod and (lambda s, b, h, i, j: score_mod(s, b, h, i, j, **own)),
                **options,
            )

        if device == "cuda":
            return results_and_gradients(function, tensors, wide=True)
        return function(**{name: x.double() for name, x in tensors.items()})

    theirs = run(flex_attention, block_mask=mask, enable_gqa=True)
    torch.testing.assert_close(run(formula, mask_mod=mask_mod), theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.emulates(0)
@pytest.mark.parametrize("name", NAMES[:-1])
@pytest.mark.gpu_cases(2)
def test_a_variant(device, name):
    length = by_device(device, 700, 200)
    score_mod, mask_mod, learned = variants(4, length, device)[name]
    check_training(*qkv(device, rows=length, size=128, key_heads=2), score_mod, mask_mod, **learned)


@pytest.mark.emulates(None)
def test_all_the_variants_together(device):
    for rows, keys in (200, 200), (70, 330), (257, 65):
        score_mod, mask_mod, learned = variants(4, max(rows, keys), device)["all"]
        inputs = qkv(device, rows=rows, keys=keys, key_heads=2)
        check_training(*inputs, score_mod, mask_mod, **learned)


@pytest.mark.emulates(0)
@pytest.mark.parametrize(
    ("seed", "size", "dtype"), [(0, 64, torch.float16), (1, 256, torch.bfloat16)]
)
@pytest.mark.gpu_cases(1)
@pytest.mark.slow
def test_random_expressions(device, seed, size, dtype):
    chance = RandomMods(seed, 300, device)
    score_mod = by_head([chance.real(2) for _ in range(2)], 2)
    inputs = qkv(device, heads=2, rows=300, size=size, dtype=dtype)
    check_training(*inputs, score_mod, random_mask(seed, 2, 300, device))


@pytest.mark.kernels
@pytest.mark.emulates(0)
def test_the_fused_backward(device, fused_backward):
    every = variants(4, 330, device)
    score_mod, mask_mod = every["softcap"][0], every["prefix"][1]
    check_training(*qkv(device, rows=330, key_heads=2), score_mod, mask_mod)


@pytest.mark.slow
def test_every_kind_of_learned_tensor_and_a_mod_that_is_undefined_under_the_mask(device):
    def score_mod(score, b, h, q, kv, gain, gates, buckets, dense, unused):
        distance = (q - kv + 1).log2()
        bucket = distance.nan_to_num(0, 0, 0).long()
        learned = gates[b, h, q] - gates[b, h, kv] + buckets[bucket, h] + dense[q, kv]
        return score * gain * (1 + distance / 9) + learned + 0 * unused[h]

    def judged(score, b, h, q, kv, **own):
        return score_mod(score, b, h, q, torch.minimum(q, kv), **own)

    def causal(b, h, q, kv):
        return q >= kv

    def run(attend, mod):
        return lambda q, k, v, **own: attend(q, k, v, lambda *x: mod(*x, **own), mask_mod=causal)

    shapes = {
        "gain": (),
        "gates": (2, 4, 150),
        "buckets": (8, 4),
        "dense": (150, 150),
        "unused": (4,),
    }
    learned = {name: torch.rand(shape, device=device) for name, shape in shapes.items()}
    learned["dense"] = learned["dense"].bfloat16().mT
    tensors = dict(zip("qkv", qkv(device), strict=True)) | learned
    assert_trains_alike(run(tv.flex_attention, score_mod), run(formula, judged), **tensors)


def test_decode(device):
    offset = torch.zeros(3, dtype=torch.int32, device=device)
    slopes = torch.rand(6, device=device) / 50

    def score_mod(score, b, h, q, kv):
        return score - slopes[h] * (q + offset[b] - kv)

    def mask_mod(b, h, q, kv):
        distance = q + offset[b] - kv
        return (distance >= 0) & ((distance < 40 * (h + 1)) | (kv < 4))

    for rows, keys in (1, 900), (16, 333), (3, 1):
        q, k, v = qkv(device, 3, 6, rows, keys=keys, key_heads=2)
        offset.copy_(torch.tensor([keys - rows, keys // 2, -20]))
        out = tv.flex_attention(q, k, v, score_mod, mask_mod=mask_mod, enable_gqa=True)
        assert_right(out, q, k, v, score_mod, mask_mod)
        if keys == 900 and (device == "cuda" or tv.jit.on_gpu(q)):
            k[0, :, 64:640] = v[0, :, 64:640] = math.nan  # in tiles that are never read

            def run(q=q, k=k, v=v, out=out):
                again = tv.flex_attention(q, k, v, score_mod, mask_mod=mask_mod, enable_gqa=True)
                assert again.equal(out)

            assert any("decode" in name for name in kernels_launched(run))


@pytest.mark.emulates(0)
def test_a_score_mod_in_cpp(device):
    widths = torch.tensor([10.0, 30, 90, 270], device=device)

    def soft_window(score, b, h, q, kv, widths):
        return score - ((q - kv) / widths[h]) ** 2

    header = ROOT / "examples/kernels/soft_window.cuh"
    mod = tv.ScoreMod(header, "SoftWindow", soft_window, widths)
    inputs = dict(zip("qkv", qkv(device), strict=True))
    assert_trains_alike(
        lambda q, k, v: tv.flex_attention(q, k, v, mod),
        lambda q, k, v: formula(q, k, v, mod),
        **inputs,
    )
    if device == "cuda" or tv.jit.on_gpu(widths):  # it is the C++ that runs
        other = tv.ScoreMod(header, "SoftWindow", lambda score, *others: score, widths)
        assert_right(tv.flex_attention(*inputs.values(), other), *inputs.values(), mod)
    widths.requires_grad_()
    with pytest.raises(NotImplementedError, match="get no gradient"):
        tv.flex_attention(*inputs.values(), mod)
    with pytest.raises(ValueError, match="cannot name"):
        tv.ScoreMod(header, "int; #error", soft_window)


@pytest.mark.emulates(0)
@pytest.mark.parametrize("scale", [None, -0.3, 0.0])
def test_auxiliary_results_with_keys_that_the_batch_shares(device, scale):
    score_mod, mask_mod, _ = variants(4, 150, device)["softcap"]
    q, k, v = qkv(device)
    k, v, request = k[:1], v[:1], AuxRequest(lse=True, max_scores=True)
    out, aux = tv.flex_attention(
        q, k, v, score_mod, scale=scale, return_aux=request, mask_mod=mask_mod
    )
    assert_right(out, q, k, v, score_mod, mask_mod, scale=scale)
    scores = q.double() @ k.double().mT * (0.125 if scale is None else scale)
    hidden = torch.ones(150, 150, device=device).triu(1).bool()
    scores = score_mod(scores, 0, 0, 0, 0).masked_fill(hidden, -math.inf).float()
    torch.testing.assert_close(aux.lse, scores.logsumexp(-1), rtol=0, atol=2e-3)
    torch.testing.assert_close(aux.max_scores, scores.amax(-1), rtol=0, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.slow
def test_as_many_tensors_as_may_be_captured():
    reals, flags = (
        torch.randn(16, 150, device="cuda") / 4,
        torch.rand(16, 150, device="cuda") < 0.99,
    )
    reals, flags = reals.unbind(), flags.unbind()

    def mask_mod(b, h, q, kv):
        return sum(x[q] * (i + 1.0) for i, x in enumerate(flags)) > kv

    check_training(*qkv("cuda"), lambda s, b, h, q, kv: s * sum(x[q] for x in reals), mask_mod)


@pytest.mark.kernels
@pytest.mark.emulates(0)
@pytest.mark.parametrize("tile", [80, 48, 32])
@pytest.mark.gpu_cases(1)
@pytest.mark.slow
def test_tiles_that_cut_across_the_blocks(device, tile, monkeypatch):
    def choose(kernel, call, gpu, choices, usual=selection.best_fit):
        fitting = [t for t in every_tuning(kernel.tuning) if getattr(t, "tile", 0) == tile]
        fitting = [t for t in fitting if kernel.can_run(call.spec, t, gpu)]
        if not fitting:
            return usual(kernel, call, gpu, choices)
        return selection.Choice(max(fitting, key=lambda t: t.warpgroups), "the test")

    monkeypatch.setattr(selection, "best_fit", choose)
    replay.forget_all()
    score_mod, mask_mod, learned = variants(4, 330, device)["all"]
    check_training(*qkv(device, rows=330, key_heads=2), score_mod, mask_mod, **learned)
    replay.forget_all()


@pytest.mark.parametrize("of", ["", "qb", "kv"])
@pytest.mark.sampled(1)
def test_long_functions_compile_into_the_main_loop(of):
    """A loop that is too large to be inlined becomes a call, which serialises WGMMA."""
    score_mod, mask_mod, learned = variants(4, 200, "cpu")["all"]
    (q, k, v), table = qkv("cpu"), learned["table"].requires_grad_()
    score = tracing.trace(lambda *x: score_mod(*x, table), "", "fiiii", torch.float32, q)
    mask = tracing.trace(mask_mod, "", "iiii", torch.bool, q)
    p = params.with_mods(params.Params(q, k, v), Mods(score, mask, None))
    kind, own = (configs.BackwardSpec, configs.pass_fields(of)) if of else (configs.ForwardSpec, {})
    spec, gpu = spec_of(kind, p, aligned_output=True, **own), tv.jit.target_named("sm_90")
    kernel = KERNELS["attention_backward" if of else "attention"].definition
    binary = tv.jit.build(kernel.template.program(gpu, spec, kernel.untuned(spec, gpu)))
    assert b"$vidrial" not in binary.cubin and "C75" not in binary.log
