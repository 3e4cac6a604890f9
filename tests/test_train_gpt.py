"""The training example."""

import re

import pytest
from support import ROOT, run_python


@pytest.mark.slow
def test_both_attentions_learn_alike(device, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    plot, context = tmp_path / "losses.png", 32 if device == "cpu" else 512
    options = "--steps", 40, "--context", context, "--out", plot
    output = run_python(ROOT / "examples/train_gpt.py", *options, **hidden)
    runs = re.findall(r"attention: loss ([\d.]+) -> ([\d.]+), [\d,]+ tokens/s", output)
    (their_start, their_end), (our_start, our_end) = (map(float, run) for run in runs)
    assert abs(our_start - their_start) < 0.01
    assert our_end < 0.6 * our_start
    assert abs(our_end - their_end) < 0.05 * their_end
    assert plot.read_bytes().startswith(b"\x89PNG")
