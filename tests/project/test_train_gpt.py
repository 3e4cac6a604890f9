"""The training example."""

import re

import pytest
import torch
from devices import on_kernels
from retention_gpt import Decoder, Retention
from support import ROOT, run_python
from transformer import Size, seeded

pytestmark = pytest.mark.emulates(0)


def train(device, folder, *more):
    """Returns the output, and the first and last loss of PyTorch's layer and of ours."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    plot, context = folder / "losses.png", 32 if device == "cpu" else 512
    options = "--steps", 40, "--context", context, "--out", plot, *more
    output = run_python(ROOT / "examples/train_gpt.py", *options, **hidden)
    assert plot.read_bytes().startswith(b"\x89PNG")
    runs = re.findall(r": loss ([\d.]+) -> ([\d.]+), [\d,]+ tokens/s", output)
    return output, *(map(float, run) for run in runs)


@pytest.mark.slow
@pytest.mark.not_emulated
@pytest.mark.gpu_cases(0)
def test_both_attentions_learn_alike(device, tmp_path):
    _, (their_start, their_end), (our_start, our_end) = train(device, tmp_path)
    assert abs(our_start - their_start) < 0.01
    assert our_end < 0.6 * our_start
    assert abs(our_end - their_end) < 0.05 * their_end


@pytest.mark.slow
@pytest.mark.not_emulated
@pytest.mark.gpu_cases(0)
def test_retention_learns_and_generates(device, tmp_path):
    options = "--layer", "retention", "--prompt", "Once upon", "--tokens", 20
    output, (_, their_end), (our_start, our_end) = train(device, tmp_path, *options)
    assert "vidrial retention: loss" in output
    assert our_end < 0.6 * our_start
    assert our_end < 1.15 * their_end
    assert "\nOnce upon" in output and "Generated 20 bytes" in output


@torch.no_grad()
def test_stepped_generation_equals_the_whole_sequence(device):
    size, dtype, tolerance = (
        (64, torch.bfloat16, 0.05) if on_kernels(device) else (16, torch.float32, 1e-3)
    )
    model = seeded(Size(layers=2, heads=4, key_heads=2, head_size=size), Retention)
    model, tokens = model.to(device, dtype), torch.randint(256, (2, 40), device=device)
    decoder, stepped = Decoder(model, tokens), []
    for _ in range(12):
        stepped.append(decoder.logits.clone())
        tokens = torch.cat([tokens, decoder.next_token()], 1)
    whole = model(tokens)[:, -13:-1]
    errors = (torch.stack(stepped, 1) - whole).norm(dim=-1) / whole.norm(dim=-1)
    assert errors.max() < tolerance
