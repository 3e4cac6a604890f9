"""A traced function, as C++ and as PyTorch, against the Python function itself."""

import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from devices import gpu_of, on_kernels
from mods import RandomMods, by_head, indices
from support import HOPPER, KERNELS

import torch_vidrial as tv
from torch_vidrial import jit, tracing
from torch_vidrial.jit.program import CppType
from torch_vidrial.tracing import printer
from torch_vidrial.tracing.interpreter import Values

LIKE = torch.empty(0)


@dataclass(frozen=True)
class Spec:
    function: CppType


def trace(function, like=LIKE):
    return tracing.trace(function, "score_mod", "fiiii", torch.float32, like)


def evaluated(function, scores, device):
    """The values and the derivatives."""
    traced = trace(function, scores)
    if not on_kernels(device):
        values = Values(traced, (scores, *indices(scores.shape, device)))
        return values.result.expand_as(scores), values[traced.graph.derivative].expand_as(scores)
    template = jit.Template("evaluate", KERNELS / "pointwise.cuh", "Evaluate")
    binary = jit.build(template.program(gpu_of(device), Spec(printer.struct(traced))))
    results = scores.clone(), torch.empty_like(scores)
    arguments = *results, *printer.arguments(traced)
    jit.Launcher(binary)(scores.get_device(), (math.prod(scores.shape[:3]), 1, 1), arguments)
    return results


def check(functions, device, tolerance, keys=70):
    scores = torch.randn(2, len(functions), 40, keys, device=device, requires_grad=True)
    function = by_head(functions, 2)
    expected = function(scores, *indices(scores.shape, device)).float()
    slope = torch.autograd.grad(expected.sum() + 0 * scores.sum(), scores)[0]
    for found, right in zip(
        evaluated(function, scores.detach(), device), (expected, slope), strict=True
    ):
        for head in range(len(functions)):
            torch.testing.assert_close(
                found[:, head], right[:, head], rtol=tolerance, atol=tolerance,
                msg=lambda text, head=head: f"function {head}: {text}",
            )  # fmt: skip


def test_functions_of_the_score(device):
    unary = [
        *(torch.abs, torch.atan, torch.asinh, torch.cos, torch.cosh, torch.erf, torch.erfc),
        *(torch.exp, torch.exp2, torch.expm1, torch.neg, torch.sin, torch.sinh, torch.tanh),
        *(torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign, torch.sigmoid),
        *(F.relu, F.gelu, F.silu, F.softplus, F.logsigmoid, F.elu, F.leaky_relu, F.mish),
        *(lambda x: x**3, lambda x: 2**x, lambda x: x % 0.7, lambda x: x.clamp(-0.5, 1)),
        *(lambda x: x.bfloat16() * 3, lambda x: (x.double() * x).half(), lambda x: 1 - x),
    ]
    positive = torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt
    unary += [lambda x, f=f: f(x * x + 0.5) for f in (*positive, torch.reciprocal, lambda x: x**x)]
    inside = torch.asin, torch.acos, torch.atanh, torch.tan
    unary += [lambda x, f=f: f(x.sin() * 0.9) for f in inside]
    check([lambda score, *at, f=f: f(score.clamp(-2, 2)) for f in unary], device, 2e-3)


def test_integers_are_exact(device):
    small = torch.arange(-128, 128, 3, device=device).to(torch.int8)
    large = torch.randint(-(2**62), 2**62, (70,), device=device)
    words, flags = large.int(), large > 0
    times = 1e9 + torch.rand(70, device=device, dtype=torch.float64)
    binary = [
        *(lambda a, b: (a - 30) // (b + 1), lambda a, b: (a - 30) // -(b + 1)),
        *(lambda a, b: (a - b) // 8, lambda a, b: (a - b) // 7, lambda a, b: a // 7 - b % 5),
        *(lambda a, b: (a - b) % 8, lambda a, b: (a - b) % -7, lambda a, b: torch.fmod(a - b, 7)),
        lambda a, b: torch.div(a - b, 7, rounding_mode="trunc"),
        lambda a, b: torch.div(a - b, 7, rounding_mode="floor"),
        *(lambda a, b: (a ^ b) | (~a & 12), lambda a, b: ((a - b) << 40 >> b) % 1000),
        *(lambda a, b: (a * 2**30 * b + 1) % 1009, lambda a, b: (a - b) ** 3),
        *(lambda a, b: small[a] * small[b] + 100, lambda a, b: small[a].to(torch.uint8) - 9),
        *(lambda a, b: large[a] * large[b] % 997, lambda a, b: (words[a] * 31 + words[b]) % 997),
        *(lambda a, b: flags[a] + flags[b], lambda a, b: ~flags[b] * 2, lambda a, b: small[a - b]),
        *(lambda a, b: times[a] + 0.1 > times[b], lambda a, b: (a - b).sign() * a.new_ones(())),
        lambda a, b: (((a - b).abs() + 1).log2() * 2).long(),  # a bucket, as in T5
        *(lambda a, b: (a * 49 * (b + 1) / (b + 1)).floor(), lambda a, b: a / b > 3),
        *(lambda a, b: (a * a * b * b).sqrt().floor(), lambda a, b: (a - b) // (small[b] | 1)),
        *(lambda a, b: (a - b) % (small[b] | 1), lambda a, b: torch.fmod(a - b, small[b] | 1)),
    ]
    check([lambda score, b, h, q, kv, f=f: f(q, kv).float() for f in binary], device, 0)


@pytest.mark.parametrize("seed", range(3))
def test_random_expressions(device, seed):
    chance = RandomMods(seed, 70, device)
    check([chance.real() for _ in range(10)], device, 3e-3)


def test_an_index_outside_a_tensor_reads_nothing(device):
    reals = torch.ones(3, 50, device=device, dtype=torch.bfloat16)[:, 10:30:2]
    integers = torch.ones(10, device=device, dtype=torch.int32)
    scores = torch.zeros(1, 3, 1, 40, device=device)

    def function(score, b, h, q, kv):
        index = (kv - 20) * torch.where(h == 2, 2**32, 1)
        return torch.where(h == 0, integers[index], reals[h][index])

    found, key = evaluated(function, scores, device)[0][0, :, 0], torch.arange(40, device=device)
    inside = (key >= 10) & (key < 30)
    assert found[0].equal(inside.float())
    assert found[1].isnan().equal(~inside) and found[2].isnan().equal(key != 20)


def test_new_numbers_and_tensors_give_the_same_graph():
    def text(window, slope, length):
        bias = torch.ones(length)
        traced = trace(lambda x, b, h, q, kv: x * slope + bias[kv] * (q - kv < window))
        assert (traced.integers, traced.reals) == ([window], [slope])
        return traced.text

    assert text(100, 0.5, 7) == text(4096, -3.0, 900)


def test_an_operator_in_place_changes_every_name_for_the_value():
    def function(score, b, h, q, kv):
        distance = alias = q - kv
        distance += 2
        return score + alias

    check([function], "cpu", 0)


BIAS = torch.zeros(4, 9)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, b, h, q, kv: x.lgamma(), "lgamma"),
        (lambda x, b, h, q, kv: x + torch.rand_like(x), "rand_like"),
        (lambda x, b, h, q, kv: x if q > kv else 0, "torch.where"),
        (lambda x, b, h, q, kv: x + math.log(q), "Python"),
        (lambda x, b, h, q, kv: x + q.item(), "item"),
        (lambda x, b, h, q, kv: x + BIAS[h], "each dimension"),
        (lambda x, b, h, q, kv: x + BIAS[:, q].sum(), "slice"),
        (lambda x, b, h, q, kv: x + BIAS[h, q, kv], "too many"),
        (lambda x, b, h, q, kv: x + BIAS[h, x], "int32 or int64"),
        (lambda x, b, h, q, kv: x.expand(3).sum(), "scalars"),
        (lambda x, b, h, q, kv: x.add_(1), "in place"),
        (lambda x, b, h, q, kv: torch.no_grad()(torch.exp)(x), "no_grad"),
        (lambda x, b, h, q, kv: x & q, "and"),
    ],
)
def test_an_error_names_the_operation_and_the_line(function, message):
    with pytest.raises(tv.TraceError, match=message) as raised:
        trace(function)
    assert f'{__file__}", line {function.__code__.co_firstlineno}' in str(raised.value)


def test_limits():
    def long(score, *at):
        while True:
            score = score.abs()

    with pytest.raises(tv.TraceError, match="more than 1000 operations"):
        trace(long)
    with pytest.raises(tv.TraceError, match="more than 16 tensors"):
        trace(lambda score, *at: sum([torch.ones(()) * score for _ in range(17)]))
    with pytest.raises(tv.TraceError, match="must return a bool"):
        tracing.trace(lambda b, h, q, kv: q - kv, "mask_mod", "iiii", torch.bool, LIKE)
    with pytest.raises(ValueError, match="cannot hold"):
        tracing.Graph.of(trace(lambda x, *at: x.exp()).text.replace("exp", "system"))


def test_a_bucket_calls_no_function():
    """Any call would serialise the WGMMA of the kernel around it."""
    width = torch.tensor(7, dtype=torch.int32)

    def function(score, b, h, q, kv):
        bucket = (((q - kv).abs() / 8).log() / 2.77 * 8).long() + (q + 1).sqrt().long()
        return score + bucket + q // width - kv % width

    template = jit.Template("evaluate", KERNELS / "pointwise.cuh", "Evaluate")
    binary = jit.build(template.program(HOPPER, Spec(printer.struct(trace(function)))))
    assert b"$__internal" not in binary.cubin and b"$__cuda_sm" not in binary.cubin
