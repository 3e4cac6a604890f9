"""The generation example, run in this process: a new one would spend its time on imports."""

import re
import runpy
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import ROOT
from torch.fx.experimental.proxy_tensor import make_fx

import torch_vidrial as tv

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/generate.py")))
# Weights this large make each token depend on which keys were seen.
SIZES = {
    "vocab_size": 259,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
}


def tiny(config_class=transformers.LlamaConfig, **more):
    config = config_class(**SIZES, **more)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def run(model, folder, *options, device="cpu"):
    model.save_pretrained(folder)
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(folder)
    common = "--model", folder, "--device", device, "--prompt", "Once", "--tokens", 24
    return example.main([str(option) for option in (*common, *options)])


@pytest.mark.not_emulated
def test_it_matches_eager_generation(device, tmp_path, capsys):
    assert run(tiny(), tmp_path, "--capacity", 512, device=device) == 0
    output = capsys.readouterr().out
    assert "tokens match eager generation" in output
    assert re.findall(r"(\w+) attention: [\d,.]+ tokens/s", output) == ["vidrial", "sdpa"]
    assert ("no graph was captured" in output) == (device == "cpu")


def test_a_length_frozen_at_the_prompt_s_is_noticed(tmp_path, capsys, monkeypatch):
    def frozen(q, k, v, mask, bias, scale, *options):
        return tv.attention(q, k[:, :, :5], v[:, :, :5], causal=True, scale=scale)

    monkeypatch.setattr("torch_vidrial.integrations.transformers.attention._attend", frozen)
    assert run(tiny(), tmp_path) == 1
    assert re.search(r"Token \d+ is wrong", capsys.readouterr().out)


@torch.no_grad()
def test_a_step_keeps_nothing_on_the_host():
    """A trace, like a graph, freezes Python's values and refuses to read a tensor's."""
    model = tiny(attn_implementation="vidrial")
    decoder = example.Decoder(model, torch.tensor([[5, 6, 7]]), 32)
    expected = decoder.generate(12)[0]
    decoder._next = make_fx(lambda: decoder._step())()
    assert decoder.generate(12)[0] == expected


@torch.no_grad()
def test_a_tie_may_fall_either_way():
    model, prompt = tiny(attn_implementation="vidrial"), torch.tensor([[5, 6, 7]])
    (first, _), _ = example.Decoder(model, prompt, 32).generate(2)
    model.lm_head.weight[:2] = 2 * model.lm_head.weight[first]  # eager takes 0, and we take 1
    rest, _ = example.Decoder(model, torch.tensor([[5, 6, 7, 1]]), 32).generate(7)
    right, verdict = example.compare_with_eager(model, prompt, [1, *rest])
    assert right and "The first 0 of 8" in verdict and "near tie" in verdict
    # What follows a tie is still judged.
    rest[-1] = (rest[-1] + 100) % SIZES["vocab_size"]
    right, verdict = example.compare_with_eager(model, prompt, [1, *rest])
    assert not right and "Token 8 is wrong" in verdict


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({}, ["--capacity", 16], "--capacity is 16"),
        ({}, ["--tokens", 1], "--tokens must be"),
        ({"max_position_embeddings": 16}, [], "context is 16"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, capsys, config, options, reason):
    with pytest.raises(SystemExit):
        run(tiny(**config), tmp_path, *options)
    assert reason in capsys.readouterr().err


def test_a_cache_that_counts_on_the_host_is_refused():
    model = tiny(transformers.MistralConfig, sliding_window=8)
    with pytest.raises(NotImplementedError, match="SlidingWindow"):
        example.Decoder(model, torch.tensor([[5, 6, 7]]), 32)
