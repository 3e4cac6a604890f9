"""attn_implementation="vidrial", against each model's eager attention."""

import copy
import math

import pytest
import torch
import transformers
from support import math_sdpa, qkv, run_python
from torch import nn
from watching import expect_our_op, params_of_calls

from torch_vidrial.integrations.transformers import attention_function

pytestmark = pytest.mark.emulates(0)
LENGTH, WORDS = 48, 96
# Weights this large give scores of about 1 and more, so that a wrong mask shows in the logits.
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
}
DECODER = {**SIZES, "vocab_size": WORDS, "num_key_value_heads": 1, "head_dim": 64}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", {**DECODER, "sliding_window": 8}),
    "gemma4": (
        "Gemma4ForCausalLM",
        {
            **DECODER,
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "global_head_dim": 64,
            "vocab_size_per_layer_input": WORDS,
            "hidden_size_per_layer_input": 8,
        },
    ),
    "gemma2": (
        "Gemma2ForCausalLM",
        {
            **DECODER,
            "sliding_window": 8,
            "attn_logit_softcapping": 1.0,
            "query_pre_attn_scalar": 32,
        },
    ),
    "bert": ("BertForMaskedLM", {**SIZES, **NO_DROPOUT, "vocab_size": WORDS}),
    "vit": (
        "ViTForImageClassification",
        {**SIZES, **NO_DROPOUT, "image_size": 24, "patch_size": 4, "num_labels": WORDS},
    ),
}


def build(name, device, **changes):
    """The model in bfloat16: with our attention, with the stock one, and that in float32.

    Not float64, where the mask overflows eager attention's float32 softmax in a row with no key.
    """
    class_name, options = MODELS[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**{**options, **changes}, attn_implementation="eager")
    plain = model_class(config).to(device, torch.bfloat16)
    ours = copy.deepcopy(plain)
    ours.set_attn_implementation("vidrial")
    return ours, plain, copy.deepcopy(plain).float()


def text(device, padding):
    live = torch.ones(2, LENGTH, dtype=torch.long, device=device)
    if padding != "none":
        live[1, slice(0, 17) if padding == "left" else slice(-17, None)] = 0
    return {"input_ids": torch.randint(3, WORDS, live.shape, device=device), "attention_mask": live}


def logits_and_gradients(model, inputs):
    """What a padded position holds is unspecified, so it is left out of both."""
    inputs = {k: x.to(model.dtype) if x.is_floating_point() else x for k, x in inputs.items()}
    logits = model(**inputs).logits
    if "attention_mask" in inputs:
        logits = logits[inputs["attention_mask"].bool()]
    upstream = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    gradients = torch.autograd.grad(logits, list(model.parameters()), upstream.to(logits))
    return [logits.detach(), *gradients]


def error(actual, exact):
    return (actual.float() - exact).norm().item()


def assert_as_accurate(actual, plain, exact, name="logits"):
    """Twice the stock model's error. A norm varies far less with rounding than a maximum does."""
    rounding = torch.finfo(torch.bfloat16).eps * exact.norm().item()
    ours, bound = error(actual, exact), 2 * error(plain, exact) + rounding
    assert ours <= bound, name


def check(ours, plain, exact, inputs):
    with expect_our_op():
        actual = logits_and_gradients(ours, inputs)
    names = ["logits", *dict(plain.named_parameters())]
    stock = (logits_and_gradients(model, inputs) for model in (plain, exact))
    for name, result, narrow, wide in zip(names, actual, *stock, strict=True):
        # Softmax ignores a key's bias, so that gradient is rounding noise and nothing else.
        if not name.endswith(("key.bias", "k_proj.bias")):
            assert_as_accurate(result, narrow, wide, name)


@pytest.mark.parametrize("padding", ["none", "right", "left"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
@pytest.mark.gpu_cases(3)
def test_text_models(device, name, padding):
    check(*build(name, device), text(device, padding))


def test_vit(device):
    check(
        *build("vit", device), {"pixel_values": torch.randn(4, 3, 24, 24, device=device).bfloat16()}
    )


@pytest.mark.parametrize("change", [{"sliding_window": LENGTH}, {"attn_logit_softcapping": None}])
@torch.no_grad()
def test_the_bound_would_notice_gemma_s_window_or_cap_missing(change):
    _, plain, exact = build("gemma2", "cpu")
    without = build("gemma2", "cpu", **change)[0]
    without.load_state_dict(plain.state_dict())
    inputs = text("cpu", "none")
    with pytest.raises(AssertionError):
        assert_as_accurate(*(model(**inputs).logits for model in (without, plain, exact)))


def test_a_compiled_model(device):
    ours, plain, exact = build("gemma2", device)
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=True)
    inputs = text(device, "right")
    ours(**inputs)  # tracing shows in a profile too
    check(ours, plain, exact, inputs)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_prefill_and_decoding(device, name, static, padding):
    ours, plain, exact = build(name, device)
    inputs = text(device, padding)
    ids, live = inputs.values()
    cache = transformers.DynamicCache(config=ours.config)
    if static:
        cache = transformers.StaticCache(config=ours.config, max_cache_len=LENGTH + 16)
    pieces = []
    for start, end in (0, 40), (40, 46), (46, 47), (47, 48):
        with expect_our_op():
            pieces.append(ours(ids[:, start:end], live[:, :end], past_key_values=cache).logits)
    logits = torch.cat(pieces, 1), plain(**inputs).logits, exact(**inputs).logits
    assert_as_accurate(*(x[live.bool()] for x in logits))


@torch.no_grad()
def test_packed_sequences_stay_apart(device):
    ours, plain, exact = build("llama", device)
    ids = text(device, "none")["input_ids"]
    positions = torch.arange(LENGTH, device=device).repeat(2)[None]
    packed = ours(ids.view(1, -1), position_ids=positions, use_cache=False).logits
    assert_as_accurate(packed.view(2, LENGTH, -1), plain(ids).logits, exact(ids).logits)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kept", [1, 3])
@torch.no_grad()
def test_layers_that_drop_their_earlier_queries(device, kept, static):
    """Gemma 4 does, from transformers 5.23 on."""
    ids = text(device, "none")["input_ids"]

    def logits(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=64) if static else None
        return model(ids, past_key_values=cache, logits_to_keep=kept).logits

    assert_as_accurate(*map(logits, build("gemma4", device)))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_a_plain_prefill_needs_no_mask(name, static):
    model = build(name, "cpu")[0]
    cache = transformers.StaticCache(config=model.config, max_cache_len=64) if static else None
    with params_of_calls() as seen:
        model(**text("cpu", "none"), past_key_values=cache)
    assert [(p.k.shape[2], p.mask, p.causal) for p in seen] == [(LENGTH, None, True)] * 2


OTHER_MODELS = {
    "sinks": lambda **chosen: transformers.GptOssForCausalLM(
        transformers.GptOssConfig(
            **DECODER, num_local_experts=2, num_experts_per_tok=2, sliding_window=8, **chosen
        )
    ),
    "position_bias": lambda **chosen: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=WORDS,
            d_model=64,
            d_ff=64,
            num_layers=1,
            num_heads=2,
            dropout_rate=0.0,
            **chosen,
        )
    ),
}


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("feature", OTHER_MODELS)
def test_sinks_and_position_bias(feature, padding):
    stock, ours = (OTHER_MODELS[feature](attn_implementation=n) for n in ("eager", "vidrial"))
    ours.load_state_dict(stock.state_dict())
    inputs = text("cpu", padding)
    if feature == "position_bias":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with expect_our_op():
        results = logits_and_gradients(ours, inputs)
    for actual, expected in zip(results, logits_and_gradients(stock, inputs), strict=True):
        assert error(actual, expected) <= 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("causal", "rows", "keys"), [(True, 9, 9), (True, 9, 20), (True, 1, 9), (False, 9, 9)]
)
def test_a_window_and_a_bias_without_a_mask(causal, rows, keys):
    q, k, v = qkv("cpu", rows=rows, keys=keys, key_heads=2, dtype=torch.float64)
    bias = torch.randn(1, 4, rows, keys, dtype=torch.float64)
    out, _ = attention_function(
        nn.Module(), q, k, v, None, is_causal=causal, sliding_window=3, position_bias=bias
    )
    behind = torch.arange(keys - rows, keys)[:, None] - torch.arange(keys)
    keep = (behind.abs() < 3) & ((behind >= 0) | (not causal))
    expected = math_sdpa(q, k, v, bias.where(keep, -math.inf), enable_gqa=True)
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_key_heads_arrive_unrepeated():
    with params_of_calls() as seen:
        build("llama", "cpu")[0](**text("cpu", "left"))
    assert [(p.q.shape[1], p.k.shape[1], p.v.shape[1]) for p in seen] == [(2, 1, 1)] * 2


def test_dropout_acts_only_in_training():
    model, inputs = build("llama", "cpu", attention_dropout=0.5)[0], text("cpu", "none")
    for training in True, False:
        first, second = (model.train(training)(**inputs).logits for _ in range(2))
        assert torch.equal(first, second) != training


@pytest.mark.parametrize(
    "option",
    [
        {"output_attentions": True},
        {"indices": torch.zeros(1)},
        {"block_indices": torch.zeros(1)},
        {"head_mask": torch.ones(2)},
        {"block_table": torch.zeros(1)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_cannot_be_honoured_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        build("llama", "cpu")[0](**text("cpu", "none"), **option)


def eager_attention_forward(module, query, key, value, attention_mask, slopes=None, **kwargs):
    """Stands beside `SlopedAttention`, as in a model's file."""


class SlopedAttention(nn.Module):
    is_causal = False


def test_an_argument_that_only_the_model_s_eager_attention_reads_is_refused():
    arguments = SlopedAttention(), *qkv("cpu", rows=9), None
    with pytest.raises(ValueError, match="`slopes`"):
        attention_function(*arguments, slopes=torch.ones(4))
    out, _ = attention_function(*arguments, slopes=None, num_items_in_batch=7)
    assert torch.equal(out, attention_function(*arguments)[0])


def test_a_model_with_its_own_attention_is_refused():
    config = transformers.BloomConfig(vocab_size=WORDS, attn_implementation="vidrial")
    with pytest.raises(ValueError, match="BloomConfig"):
        transformers.BloomModel(config)(**text("cpu", "none"))


def test_importing_the_package_leaves_transformers_alone():
    script = "import sys, torch_vidrial; print('transformers' in sys.modules)"
    assert run_python("-c", script).split()[-1] == "False"
