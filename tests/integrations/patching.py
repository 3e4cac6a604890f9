"""What the tests of tv.patch_sdpa share."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import torch_vidrial as tv
from torch_vidrial.integrations import routing


def patched_if(routed):
    return tv.patch_sdpa() if routed else contextlib.nullcontext()


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def is_routed():
    return F.scaled_dot_product_attention is routing.routed_sdpa


def assert_near(actual, expected):
    assert (actual.float() - expected.float()).norm() < 0.02 * expected.float().norm()


def patched_names():
    return (
        type(F),
        id(F.scaled_dot_product_attention),
        id(F.multi_head_attention_forward),
        id(F.conv2d),
        id(torch._native_multi_head_attention),
        id(torch._transformer_encoder_layer_fwd),
        torch.backends.mha.get_fastpath_enabled(),
    )


@pytest.fixture(autouse=True)
def routed_on_cpu(monkeypatch):
    """In a module that imports this, the patch takes CPU tensors too, and must leave no trace."""
    monkeypatch.setattr(routing, "on_gpu", lambda x: x.is_cuda or x.is_cpu)
    before = patched_names()
    torch.compiler.reset()
    yield
    assert patched_names() == before
