"""A small call of every op in torch.ops.vidrial, for the tests that must forget none."""

import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_vidrial as tv
from torch_vidrial.cli.naming import BUILT_IN
from torch_vidrial.jit.call import leaves
from torch_vidrial.ops.conv.kernels import cases as conv_cases
from torch_vidrial.ops.matmul import activations
from torch_vidrial.ops.matmul.kernels import cases

NAMES = sorted(
    name.removeprefix("vidrial::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("vidrial::")
)
_KERNELS = {k.definition.name.removeprefix("vidrial::"): k.definition for k in BUILT_IN.values()}
_SMALL = {
    **{"batch": 1, "heads": 2, "key_heads": 2, "head_size": 32, "length": 8, "keys": 16},
    **{"m": 8, "n": 16, "k": 32, "groups": 2, "tokens": 8},
}


def op_named(name):
    return getattr(torch.ops.vidrial, name).default


class _Recorded(Exception):
    pass


def _first_call(name, run):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is op_named(name):
                calls.append(args)
                raise _Recorded
            return op(*args, **(kwargs or {}))

    with pytest.raises(_Recorded), Recorder():
        run()
    return [x.detach() if torch.is_tensor(x) else x for x in calls[0]]


def _of_backward(name, forward, device):
    inputs = inputs_of(forward, device)
    own = [x.requires_grad_() for x in inputs[:3]]
    out = op_named(forward)(*inputs)[0]
    return _first_call(name, lambda: torch.autograd.grad(out, own, torch.randn_like(out)))


def _nvfp4_products(a, weights):
    a, experts, offs = tv.nvfp4.quantize(a), tv.nvfp4.quantize(weights), a.new_tensor([3, 8]).int()
    gate, up = zip(*experts, strict=True)
    tv.nvfp4.matmul(a, *gate, bias=weights[0, :, 0])
    tv.nvfp4.grouped_matmul(a, *experts, offs=offs, bias=weights[..., 0])
    tv.nvfp4.dual_matmul(a, gate, up)
    tv.nvfp4.dual_matmul(a, gate, up, activation=torch.relu)


def inputs_of(name, device):
    """Fails for an op that is neither a built-in kernel nor listed here."""

    def random(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    if name == "power_retention":
        gates = -torch.rand(1, 8, 2, device=device)
        return [*(random(1, 8, 2, 32) for _ in "qkv"), gates, None, 2, None, True]
    if name == "_power_retention_backward":
        return _of_backward(name, "power_retention", device)
    if name == "_attention_backward":
        return _of_backward(name, "attention", device)
    if name == "_flex_attention_backward":
        return _of_backward(name, "_flex_attention", device)
    if name in ("_flex_attention", "_flex_block_kinds"):
        q, k, v = (random(1, 2, 8, 32) for _ in "qkv")
        mods = {"score_mod": lambda x, *at: x.tanh(), "mask_mod": lambda b, h, i, j: i != j}
        return _first_call(name, lambda: tv.flex_attention(q, k, v, **mods))
    if name == "causal_conv1d":
        return [random(2, 16, 8).mT, random(8, 4), random(8), "silu"]
    if name == "_causal_conv1d_backward":
        return _of_backward(name, "causal_conv1d", device)
    if name == "causal_conv1d_update":
        return [random(2, 8, 1), random(2, 8, 4), random(8, 4), random(8), "silu"]
    if name == "dropout_seeds":
        return [2, random(0)]
    if name == "_dual_gradients":
        return [random(8, 16), random(2, 8, 16), "silu", *activations.traced("silu")]
    if name == "_fused_dual_matmul":
        return [random(8, 32), *random(2, 32, 16), *activations.traced("silu")]
    if name == "_fused_matmul":
        return [random(8, 32), b := random(32, 16), None, None, None, *cases.bias_and_gelu(b, 16)]
    if name == "_epilogue_gradients":
        return [*(x := random(2, 8, 16)), None, None, *cases.bias_and_gelu(x, 16)]
    if "nvfp4" in name and name.endswith("matmul"):
        inputs = _first_call(name, lambda: _nvfp4_products(random(8, 32), random(2, 16, 32)))
        return [x.contiguous() if torch.is_tensor(x) else x for x in inputs]
    if name in ("conv", "_fused_conv", "_conv_gradients"):
        p = conv_cases.example(device, channels=8, size=5)
        fused = [*p, *cases.bias_and_gelu(p.input, 8)]
        return list({"conv": p, "_fused_conv": fused}.get(name) or conv_cases.of_gradients(p))
    kernel = _KERNELS[name]
    known = inspect.signature(kernel.example).parameters
    case = {key: value for key, value in _SMALL.items() if key in known}
    if "retention" in name:
        case |= {"keys": False, "length": 256, "chunk_size": 128}
    inputs = kernel.example_inputs(device, case)
    return list(inputs[0]) if "fp8" in name else leaves(inputs)  # whose params hold lists
