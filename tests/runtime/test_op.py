"""All that follows from a user's declaration of an op."""

from typing import Annotated, NamedTuple
from unittest import mock

import pytest
import rms_norm
import torch
from support import qkv
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import torch_vidrial as tv
from torch_vidrial.ops.attention import fallback
from torch_vidrial.ops.attention.kernels import decode
from torch_vidrial.ops.attention.op import op as attention
from torch_vidrial.ops.attention.params import Params as AttentionParams
from torch_vidrial.runtime import replay


class Params(NamedTuple):
    x: Annotated[Tensor, tv.Role("b-", grad=True, autocast=True)]
    weight: Annotated[Tensor, tv.Role("-", grad=True, autocast=True)]
    eps: float = 1e-6
    unused: Tensor | None = None


def copy_of(kernel, name, **more):
    given = kernel.definition
    options = {x: getattr(given, x) for x in ("header", "struct", "tuning", "valid", "reference")}
    return tv.kernel(name, **options, repeatable=True, **more)(given.plan)


def unregistered(kernel):
    return copy_of(kernel, kernel.definition.name, register=False)


FORWARD, BACKWARD = map(unregistered, (rms_norm.rms_norm, rms_norm.rms_norm_backward))


def formula(x, weight, eps=1e-6):
    return torch.rms_norm(x, weight.shape, weight, eps)


def check(p):
    if p.weight.shape != p.x.shape[1:]:
        raise ValueError("weight must have the last size of x")


def backward(p, results, d_results, wanted):
    d_x, shares = BACKWARD(d_results[0], p.x, p.weight, p.eps)
    return {"x": d_x, "weight": shares.sum(0).to(p.weight.dtype)}


def declared(name, **more):
    options = {
        "results": {"out": tv.Role("b-", grad=True)},
        "check": check,
        "fake": lambda p: p.x.new_empty(p.x.shape),
        "reference": lambda p: formula(p.x, p.weight, p.eps),
        "kernels": [lambda p: None, lambda p: FORWARD(p.x, p.weight, p.eps)],
        "unsupported": lambda p: "eps is large" if p.eps > 1 else None,
        "gradient": tv.KernelGradient(backward, flops=lambda p, d_results: 10 * p.x.numel()),
        "flops": lambda p: p.x.numel(),
        "repeatable": True,
    }
    return tv.Op(f"tests::{name}", Params, **options | more)


norm = declared("norm")


def leaves(device, *batch):
    return [
        torch.randn(shape, device=device, requires_grad=True)
        for shape in ((*batch, 5, 256), (256,))
    ]


def test_the_schemas_follow_from_the_params():
    fields = "Tensor x, Tensor weight, float eps"
    assert str(norm.op._schema).startswith(f"tests::norm({fields}=")
    assert str(torch.ops.tests._norm_backward.default._schema) == (
        f"tests::_norm_backward({fields}, Tensor? unused, Tensor? out, Tensor? d_out, str wanted)"
        " -> Tensor[]"
    )
    assert not hasattr(FORWARD, "op")


def test_opcheck(device):
    assert set(torch.library.opcheck(norm.op, (*leaves(device), 0.5)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_it_trains(device, way):
    def run(x, weight):
        return norm(x, weight=weight, eps=0.5)

    run = torch.compile(run, fullgraph=True, backend="aot_eager") if way == "compiled" else run
    for _ in range(2):
        inputs = leaves(device)
        ours, theirs = (
            (out, *torch.autograd.grad(out.sin().sum(), inputs))
            for out in (run(*inputs), formula(*inputs, 0.5))
        )
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_second_derivatives_and_forward_mode_come_from_the_reference():
    inputs = [x[..., :4].detach().double().requires_grad_() for x in leaves("cpu")]
    assert torch.autograd.gradcheck(norm, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(norm, inputs)


def test_an_input_with_no_gradient_raises():
    x, weight = leaves("cpu")
    out = norm(x, weight, unused=weight * 2)
    with pytest.raises(NotImplementedError, match="no gradient for unused"):
        out.sum().backward()


def test_autocast_casts_just_its_roles():
    x, weight = leaves("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        assert norm(x, weight).dtype == torch.bfloat16
        assert norm.autocast(Params(x, weight, unused=x)).unused is x
        assert norm.op(x, weight).dtype == torch.float32


@pytest.mark.parametrize(("dims", "calls"), [((0, None), 1), ((1, None), 1), ((0, 0), 3)])
def test_vmap_joins_the_batch_where_it_can(dims, calls):
    x, weight = torch.randn(3, 3, 8), torch.randn((3, 8) if dims[1] == 0 else 8)
    with mock.patch.object(norm, "reference", side_effect=norm.reference) as reference:
        found = torch.vmap(norm, dims)(x, weight)
    assert reference.call_count == calls
    torch.testing.assert_close(found, torch.vmap(formula, dims)(x, weight))


def test_vmap_of_grad_keeps_each_gradient_of_a_shared_weight_apart():
    x, weight = torch.randn(3, 5, 8), torch.randn(8)
    ours, theirs = (
        torch.vmap(torch.func.grad(lambda *x, f=f: f(*x).sin().sum(), (0, 1)), (0, None))(x, weight)
        for f in (norm, formula)
    )
    torch.testing.assert_close(ours, theirs)


def test_its_flops_are_counted():
    x, weight = leaves("cpu")
    with FlopCounterMode(display=False) as counter:
        norm(x, weight).sum().backward()
    assert counter.get_total_flops() == 11 * x.numel()


@pytest.mark.kernels
def test_an_unsupported_call_is_announced(device, lenient):
    x, weight = leaves(device)
    with pytest.warns(tv.FallbackWarning, match="tests::norm falls back to PyTorch: eps is large"):
        out = norm(x, weight, 2.0)
    ours, theirs = (torch.autograd.grad(y.sum(), x) for y in (out, formula(x, weight, 2.0)))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_check_guards_every_way_in(device):
    x = torch.empty(5, 8, device=device)
    for run in norm, norm.op, torch.vmap(norm, (None, 0)):
        with pytest.raises(ValueError, match="last size"):
            run(x, x.T)


def test_a_forward_only_op_raises_in_its_backward():
    op = declared("frozen", gradient=None, forward_only=lambda p: "it is frozen")
    out = op(*leaves("cpu"))
    with pytest.raises(NotImplementedError, match="it is frozen"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mutates": ["x"]}, "cannot have a gradient"),
        ({"results": {"a": tv.Role(), "b": tv.Role(grad=True)}}, "must come first"),
    ],
)
def test_a_wrong_declaration_is_refused(change, words):
    with pytest.raises(ValueError, match=words):
        declared("wrong", **change)


@pytest.mark.kernels
def test_a_training_step_is_validated_once_and_the_next_not_at_all(device):
    replay.forget_all()
    with mock.patch.object(attention, "check", side_effect=attention.check) as validation:
        for rows in 150, 160:
            q, k, v = qkv(device, 2, 2, rows)
            tv.attention(q.requires_grad_(), k, v).backward(k)
            assert validation.call_count == 1
    replay.forget_all()


@pytest.mark.emulated("sm_90")
def test_what_does_not_know_a_new_argument_of_attention_leaves_the_call_alone():
    defaults = AttentionParams._field_defaults | {"new": None}
    p = AttentionParams(*qkv("cpu", rows=1, keys=300, key_heads=2))
    assert fallback._sdpa_is_right(p) and decode.if_preferred(p)
    with mock.patch.multiple(AttentionParams, _field_defaults=defaults, new=1.0, create=True):
        assert not fallback._sdpa_is_right(p) and decode.if_preferred(p) is None


def test_a_kernel_takes_keywords_under_compile():
    x, weight = leaves("cpu")
    run = torch.compile(
        lambda: rms_norm.rms_norm(x, eps=0.5, weight=weight), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(run(), formula(x, weight, 0.5))
    with pytest.raises(TypeError, match="weight"):
        rms_norm.rms_norm(x)


def test_on_autograd_takes_over_just_the_calls_that_need_gradients(device, lenient, recwarn):
    kernel, taken = copy_of(rms_norm.rms_norm, "tests::taken_over"), []

    @kernel.on_autograd
    def take_over(x, weight, eps):
        taken.append(eps)
        return kernel.differentiate_in_pytorch(x, weight, eps)

    x, weight = leaves(device)
    with torch.no_grad():
        torch.testing.assert_close(kernel(x, weight), formula(x, weight))
    assert not taken
    for run in kernel, kernel.op:
        outs = run(x, weight), formula(x, weight)
        torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in outs))
    assert taken == [1e-6, 1e-6]
