"""tv.causal_conv1d against F.conv1d in float64."""

import functools
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import captured, kernels_launched, never_synchronising, results_and_gradients
from torch.utils.flop_counter import FlopCounterMode
from training import trained

import torch_vidrial as tv
from torch_vidrial.ops.causal_conv1d.kernels import passes
from torch_vidrial.ops.causal_conv1d.op import op

BOTH_ORDERS = pytest.mark.parametrize("channels_last", [True, False])


def formula(x, weight, bias=None, activation=None, offsets=None):
    if offsets is not None:
        pieces = x.tensor_split(offsets, 2)
        outs = [formula(y, weight, bias, activation) if y.numel() else y for y in pieces[1:-1]]
        return torch.cat([torch.zeros_like(pieces[0]), *outs, torch.zeros_like(pieces[-1])], 2)
    weight, bias = (y if y is None else y.to(x.dtype) for y in (weight, bias))
    out = F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=x.shape[1])
    return F.silu(out) if activation else out


def inputs(device, batch=2, channels=24, length=70, width=4, last=True, dtype=torch.bfloat16):
    shapes = (batch, length, channels + 16), (channels, width), (channels,)
    projection, weight, bias = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    x = projection[..., 8:-8].mT
    return {"x": x if last else x.contiguous(), "weight": weight / width**0.5, "bias": bias}


def check(tensors, activation="silu", offsets=None):
    cu_seqlens = offsets and torch.tensor(offsets, device=tensors["x"].device)
    ours = functools.partial(tv.causal_conv1d, activation=activation, cu_seqlens=cu_seqlens)
    theirs = functools.partial(formula, activation=activation, offsets=offsets)
    actual, exact = trained(ours, tensors), results_and_gradients(theirs, tensors, wide=True)
    for name, wide in exact.items():
        plain = wide.to(actual[name].dtype)
        tv.testing.assert_accurate(actual[name], exact=wide, plain=plain, inputs=[wide])
    return actual


@BOTH_ORDERS
@pytest.mark.emulates(2)
def test_lengths_around_the_tiles_and_the_chunks(device, channels_last):
    for length in 1, 3, 8, 9, 129, 257, 1029 if channels_last else 4103:
        tensors = inputs(
            device, channels=136 if length == 9 else 8, length=length, last=channels_last
        )
        found = check(tensors)
        for name in ("out", "d_x") if length > 1 else ():
            assert (found[name].mT if channels_last else found[name]).is_contiguous()


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.gpu_cases(0)
def test_random_calls(device, seed):
    choose = random.Random(seed).choice
    length, packed = choose([2, 17, 300, 2500]), choose([False, True])
    sizes = 1 if packed else 3, choose([1, 5, 16, 67]), length, choose([1, 2, 3, 5, 7, 9, 12, 32])
    dtype = choose([torch.bfloat16, torch.float16, torch.float32])
    tensors = inputs(device, *sizes, choose([False, True]), dtype)
    if choose([False, True]):
        tensors |= {name: tensors[name].float() for name in ("weight", "bias")}
    if choose([False, True]):
        del tensors["bias"]
    offsets = sorted([0, length, *(choose(range(length)) for _ in range(6))]) if packed else None
    check(tensors, choose([None, "swish"]), offsets)


@BOTH_ORDERS
@pytest.mark.emulates(2)
def test_packed_sequences_are_kept_apart(device, channels_last):
    offsets = [5, 6, 6, 8, 11, 128, 150, 173, 199, 228, 255, 258, 290, 290]
    tensors = inputs(device, batch=1, length=300, last=channels_last)
    clean = check(tensors, offsets=offsets)
    cu_seqlens = torch.tensor(offsets, device=device, dtype=torch.int32)
    ours = functools.partial(tv.causal_conv1d, activation="silu", cu_seqlens=cu_seqlens)
    tensors["x"][..., :5] = tensors["x"][..., 290:] = math.nan
    for name, found in trained(ours, tensors).items():
        assert torch.equal(found, clean[name]), name
    tensors["x"][..., 8:11] = tensors["x"][..., 128:255] = math.nan
    found = trained(ours, tensors)
    for name, (begin, end) in itertools.product(("out", "d_x"), [(0, 8), (11, 128), (255, 300)]):
        assert torch.equal(found[name][..., begin:end], clean[name][..., begin:end])


@BOTH_ORDERS
@pytest.mark.emulates(2)
def test_only_steps_deep_within_a_sequence_skip_their_masks(device, channels_last):
    """At an odd length each channel's steps start elsewhere, so some start at every distance."""
    tensors = inputs(device, 1, 8, 2593, last=channels_last)
    tensors["x"].uniform_(1, 2), tensors["weight"].uniform_(1, 2)  # so that every tap shows
    check(tensors, offsets=[0, 250, 1019, 1540, 1566, 2055, 2590])


def test_offsets_that_fall(device):
    tensors, counts = inputs(device, batch=1), torch.tensor([0, 50, 20], device=device)
    ours = functools.partial(tv.causal_conv1d, activation="silu", cu_seqlens=counts)
    if tv.jit.on_gpu(counts):
        assert all(x.isnan().all() for x in trained(ours, tensors).values())
    else:
        with pytest.raises(ValueError, match="cu_seqlens must not fall"):
            ours(**tensors)


def test_a_module_s_weight_and_each_gradient_alone(device):
    tensors = inputs(device)
    every = check(tensors)
    for name in tensors:

        def ours(name=name, **leaf):
            x, weight, bias = (tensors | leaf).values()
            return tv.causal_conv1d(x, weight[:, None], bias, activation="silu")

        assert torch.equal(trained(ours, {name: tensors[name]})[f"d_{name}"], every[f"d_{name}"])


@pytest.mark.emulates(0)
def test_a_gradient_of_other_strides(device):
    tensors = {name: x.requires_grad_() for name, x in inputs(device).items()}
    tv.causal_conv1d(**tensors, activation="silu").sum().backward()
    wide = {name: x.detach().double().requires_grad_() for name, x in tensors.items()}
    formula(**wide, activation="silu").sum().backward()
    for x, exact in zip(tensors.values(), wide.values(), strict=True):
        tv.testing.assert_accurate(x.grad, exact=exact.grad, plain=exact.grad.to(x.dtype))


@pytest.mark.parametrize("empty", ["batch", "channels", "length"])
def test_empty_inputs(device, empty):
    tensors = inputs(device, **{empty: 0})
    found = results_and_gradients(tv.causal_conv1d, tensors)
    assert found["out"].shape == tensors["x"].shape
    assert not found["d_weight"].any() and not found["d_bias"].any()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": torch.ones(3, 5)}, "x must be .batch, channels, length"),
        ({"x": torch.ones(1, 3, 5, dtype=torch.int32)}, "x must be of a floating"),
        ({"weight": torch.ones(5, 4)}, r"weight must be \(3, width\)"),
        ({"weight": torch.ones(3, 2, 4)}, r"weight must be \(3, width\)"),
        ({"weight": torch.ones(3, 0)}, "a width of 1 or more"),
        ({"weight": torch.ones(3, 4, device="meta")}, "weight is on meta"),
        ({"bias": torch.ones(4)}, r"bias must be \(3,\)"),
        ({"bias": torch.ones(3).half()}, "bias is torch.float16"),
        ({"activation": "gelu"}, "activation must be"),
        ({"cu_seqlens": [0, 5]}, "cu_seqlens must be a tensor"),
        ({"cu_seqlens": torch.ones(2)}, "int32 or int64"),
        ({"cu_seqlens": torch.tensor([[0, 5]])}, "sequences . 1"),
        ({"cu_seqlens": torch.tensor([0, 5]), "x": torch.ones(2, 3, 5)}, "a batch of 1"),
    ],
)
def test_bad_arguments(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tv.causal_conv1d(**{"x": torch.ones(1, 3, 5), "weight": torch.ones(3, 4)} | change)


@pytest.mark.kernels
def test_what_no_kernel_covers_is_announced(device):
    for case, words in ({"width": 33}, "widths up to 32"), ({"dtype": torch.float64}, "float64"):
        with pytest.raises(tv.FallbackError, match=words):
            tv.causal_conv1d(**inputs(device, **case))


def test_it_compiles_once_for_all_lengths(device):
    torch.compiler.reset()
    ours = functools.partial(tv.causal_conv1d, activation="silu")
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in (70, "default"), (133, "fail_on_recompile"):
        tensors = inputs(device, length=length)
        with torch.compiler.set_stance(stance):
            found = trained(compiled, tensors)
        assert all(torch.equal(found[name], x) for name, x in trained(ours, tensors).items())


def test_autocast(device):
    tensors = inputs(device)
    with torch.autocast(device, torch.bfloat16):
        out = tv.causal_conv1d(*(x.float() for x in tensors.values()), activation="silu")
    assert torch.equal(out, tv.causal_conv1d(**tensors, activation="silu"))


def test_in_pytorch():
    tensors = inputs("cpu", 1, 2, 9, dtype=torch.float64)
    leaves, cu_seqlens = [x.requires_grad_() for x in tensors.values()], torch.tensor([0, 4, 9])
    ours = functools.partial(tv.causal_conv1d, activation="silu", cu_seqlens=cu_seqlens)
    assert torch.autograd.gradgradcheck(ours, leaves)
    torch.library.opcheck(op.op, (*leaves, "silu", cu_seqlens), test_utils="test_faketensor")
    x, weight, bias = leaves
    mapped = torch.vmap(lambda y: ours(y, weight, bias))(torch.stack([x, -x]))
    torch.testing.assert_close(mapped[1], ours(-x, weight, bias))
    with FlopCounterMode(display=False) as counter:
        ours(*leaves).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * x.numel() * 4


@pytest.mark.gpu
def test_one_graph_serves_any_offsets():
    tensors, cu_seqlens = inputs("cuda", batch=1, length=300), torch.tensor([0, 9, 300]).cuda()
    ours = functools.partial(tv.causal_conv1d, activation="silu", cu_seqlens=cu_seqlens)
    replay = captured(lambda: ours(**tensors))
    cu_seqlens[1] = 200
    with never_synchronising():
        expected = ours(**tensors)
    assert torch.equal(replay(), expected)
    assert all(name.startswith("vidrial_") for name in kernels_launched(lambda: ours(**tensors)))


@pytest.mark.gpu
@BOTH_ORDERS
def test_past_two_billion_elements(channels_last):
    tensors = inputs("cuda", batch=1, channels=512, length=4096, last=channels_last)
    one, copies = trained(functools.partial(tv.causal_conv1d, activation="silu"), tensors), 1025
    x = (
        tensors["x"].mT.repeat(copies, 1, 1).mT
        if channels_last
        else tensors["x"].repeat(copies, 1, 1)
    )
    out = tv.causal_conv1d(
        x.requires_grad_(), tensors["weight"], tensors["bias"], activation="silu"
    )
    assert out.numel() > 2**31 and torch.equal(out[-1], one["out"][0])
    (d_x,) = torch.autograd.grad(out, x, out.detach())
    assert torch.equal(d_x[-1], d_x[0]) and d_x[-1].any()


@pytest.mark.kernels
@BOTH_ORDERS
@pytest.mark.parametrize("kernel", [passes.forward, passes.backward], ids=["forward", "backward"])
def test_every_config_is_right(device, kernel, channels_last, request):
    if not request.config.getoption("--every-config"):
        pytest.skip("needs --every-config")
    case = {"batch": 1, "channels": 40, "length": 531, "channels_last": channels_last}
    assert tv.testing.check_configs(kernel, *kernel.definition.example_inputs(device, case)) > 1
