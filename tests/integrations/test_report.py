"""tv.report() says which calls ran where, and why."""

import re

import pytest
import torch
import torch.nn.functional as F
from patching import patched_names
from support import qkv
from test_transformers import build, text
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import torch_vidrial as tv
from torch_vidrial.integrations import standings


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def lines_of(capsys):
    summary, *table = capsys.readouterr().out.splitlines()
    return summary, [re.split(r"\s{2,}", line.strip()) for line in table[2:]]


@pytest.mark.kernels
def test_each_call_is_counted_with_its_reason(device, lenient, capsys):
    inputs, module = [x.requires_grad_() for x in qkv(device)], Attention()
    tv.scaled_dot_product_attention(*inputs, is_causal=True).sum().backward()  # now it is replayed
    with tv.report():
        module(*inputs)
        with tv.patch_sdpa():
            for _ in range(2):
                module(*inputs).sum().backward()
            with pytest.warns(tv.FallbackWarning):
                module(*(x.double() for x in inputs))
            tv.attention(*(x.double() for x in inputs))
            with sdpa_kernel(SDPBackend.MATH):
                module(*inputs)
            with FlopCounterMode(display=False):
                module(*inputs)
    summary, lines = lines_of(capsys)
    assert summary == "torch_vidrial: 4 of 9 calls ran on its kernels"
    expected = [
        "1 scaled_dot_product_attention Attention .test_report.py:\\d+. PyTorch .* is not on",
        "2 vidrial::attention Attention .* vidrial",
        "2 vidrial::_attention_backward the backward vidrial",
        "1 scaled_dot_product_attention Attention .* PyTorch .* not torch.float64",
        "1 vidrial::attention test_report.py:.* PyTorch .* not torch.float64",
        "1 scaled_dot_product_attention .* PyTorch .* back ends off",
        "1 scaled_dot_product_attention .* PyTorch _FlopCounterMode may look for the call",
    ]
    for pattern, line in zip(expected, lines, strict=True):
        assert re.fullmatch(pattern, " ".join(line))


@pytest.mark.kernels
def test_a_graph_that_was_compiled_before(device, capsys):
    torch.compiler.reset()
    inputs, module = qkv(device), torch.compile(Attention(), backend="aot_eager", fullgraph=True)
    with tv.patch_sdpa():
        module(*inputs)
        with tv.report():
            module(*inputs), module(*inputs)
    assert "2 of 2 calls" in lines_of(capsys)[0]
    with tv.report():
        module(*inputs)
    assert lines_of(capsys)[1][0][-1] == "tv.patch_sdpa() is not on"


@torch.no_grad()
def test_the_back_end_on_a_gpu_that_was_never_measured(lenient, no_records, capsys):
    standings._losses.cache_clear()
    with tv.emulate("sm_100"), tv.report():
        build("llama", "cpu")[0](**text("cpu", "left"))
    ((count, _, caller, where, reason),) = lines_of(capsys)[1]
    assert (count, where) == ("2", "PyTorch") and "LlamaAttention" in caller and "compare" in reason


def test_it_changes_no_result_and_leaves_no_trace(capsys):
    inputs, before = qkv("cpu", rows=9), patched_names()
    with pytest.raises(ZeroDivisionError), tv.report():
        with tv.report():
            out = Attention()(*inputs)
        tv.matmul(inputs[0][0, 0], inputs[1][0, 0].T)
        raise ZeroDivisionError
    assert torch.equal(out, Attention()(*inputs)) and patched_names() == before
    output = capsys.readouterr().out
    assert re.findall(r"0 of (\d) calls", output) == ["1", "2"] and "not on a GPU" in output
