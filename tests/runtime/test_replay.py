"""A traced call is repeated from C++, at other addresses and sizes, with the same launches."""

import contextlib
import dataclasses
import functools
import math
import operator
import random
import struct
import threading
from unittest import mock

import pytest
import softmax
import torch
from devices import by_device
from support import assert_attention, check_sdpa, qkv

import torch_vidrial as tv
from torch_vidrial import _launcher, _torch_compat, jit, settings
from torch_vidrial.emulator.launch import EmulatedKernel
from torch_vidrial.jit.bodies import cpp
from torch_vidrial.ops.attention.kernels.deltas import Output, with_deltas
from torch_vidrial.ops.attention.op import op as attention
from torch_vidrial.ops.causal_conv1d.kernels.update import update
from torch_vidrial.ops.causal_conv1d.params import UpdateParams
from torch_vidrial.runtime import lowering, replay
from torch_vidrial.runtime.symbols import Tape
from torch_vidrial.runtime.trace import Trace
from torch_vidrial.tuning import autotune

pytestmark = pytest.mark.kernels


@pytest.fixture
def counts(monkeypatch):
    """The traces, and the launches that come from Python and so not from a replay."""
    replay.forget_all()
    found = mock.Mock()
    found.traces.side_effect, launch = lowering.replay_of, jit.Launcher.__call__
    monkeypatch.setattr(lowering, "replay_of", found.traces)
    monkeypatch.setattr(jit.Launcher, "__call__", lambda *a: found.planned() and launch(*a))
    yield found
    replay.forget_all()


@contextlib.contextmanager
def in_python():
    with mock.patch.object(autotune, "sessions", [mock.Mock(tune=lambda *call: False)]):
        yield


def trained(attend, q, k, v):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves)
    return [out, *torch.autograd.grad(out, leaves, out.detach())]


def random_like(device, *shapes):
    return [torch.randn(shape, device=device).bfloat16() for shape in shapes]


def padded(device, n, rows):
    mask = torch.rand(2, 1, rows, n, device=device) < 0.5
    return [*qkv(device, 2, 2, rows, keys=n), mask]


def offsets(device, n):
    return torch.tensor([0, n // 3, n], device=device)


# For a device and a length, the inputs; and the call.
CALLS = {
    "forward": (
        lambda device, n: qkv(device, 2, 2, n),
        lambda *x: tv.attention(*x, causal=True, return_lse=True),
    ),
    "training": (lambda device, n: qkv(device, 2, 2, n), functools.partial(trained, tv.attention)),
    "grouped heads": (
        lambda device, n: qkv(device, 1, 4, n, key_heads=1),
        functools.partial(trained, tv.attention),
    ),
    "window": (
        lambda device, n: qkv(device, 1, 2, n // 2 + 17, keys=n),
        lambda *x: [tv.attention(*x, window=(100, 3))],
    ),
    "mask": (
        lambda device, n: padded(device, n, n),
        lambda q, k, v, mask: trained(functools.partial(tv.attention, mask=mask), q, k, v),
    ),
    "packed": (
        lambda device, n: [*random_like(device, *[(n, 2, 64)] * 3), offsets(device, n)],
        lambda q, k, v, ends: trained(lambda *x: tv.varlen_attention(*x, ends, ends), q, k, v),
    ),
    "decode": (
        lambda device, n: [*qkv(device, rows=1, keys=n, key_heads=2), offsets(device, n)[1:]],
        lambda q, k, v, lengths: [tv.attention(q, k, v, kv_lengths=lengths)],
    ),
    "masked decode": (
        lambda device, n: padded(device, 256 + n, 1),
        lambda q, k, v, mask: [tv.scaled_dot_product_attention(q, k, v, mask)],
    ),
    "matmul": (
        lambda device, n: [*random_like(device, (n, 512), (64, 512)), offsets(device, n)[1]],
        lambda a, b, k: [tv.matmul(a, b.mT, k=k)],
    ),
    "skinny": (
        lambda device, n: random_like(device, (3, 512), (n, 512)),
        lambda a, b: [tv.matmul(a, b.mT)],
    ),
    "dual": (
        lambda device, n: random_like(device, (n, 64), (64, 128), (64, 128)),
        lambda *x: [tv.dual_matmul(*x)],
    ),
    "grouped": (
        lambda device, n: [*random_like(device, (n, 64), (2, 64, 128)), offsets(device, n)[1:]],
        lambda a, b, ends: [tv.grouped_matmul(a, b, offs=ends)],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_at_a_new_length_equals_the_plan_in_python(device, name, counts):
    check_a_new_length(device, counts, *CALLS[name])


def test_each_matmul_precision_has_its_own_replay(device, counts, matmul_precision):
    def plan(inputs):
        x, weight, _ = inputs
        return tv.matmul(x[: 2 if settings.allows_tf32() else 1], weight.mT)

    replayed, operands = replay.Replayed(plan), random_like(device, (2, 512), (64, 512))
    for precision, rows in [("high", 2), ("highest", 1)] * 2:
        matmul_precision(precision)
        assert len(replayed((*operands, torch.ones(1, device=device)))) == rows
    assert (counts.traces.call_count, counts.planned.call_count) == (2, 0)


@pytest.mark.usefixtures("fused_backward")
def test_a_fused_backward_is_replayed(device, counts):
    causal = functools.partial(trained, functools.partial(tv.attention, causal=True))
    check_a_new_length(device, counts, CALLS["training"][0], causal)


def check_a_new_length(device, counts, make, call):
    earlier = call(*make(device, 150))
    kept, inputs = [x.clone() for x in earlier], make(device, 171)
    counts.reset_mock()
    repeated = call(*inputs)
    assert not counts.traces.called and not counts.planned.called
    with in_python():
        for ours, expected in zip(repeated, call(*inputs), strict=True):
            assert torch.equal(ours, expected) and ours.stride() == expected.stride()
    assert counts.planned.called and all(map(torch.equal, earlier, kept))


@pytest.fixture
def launches(monkeypatch):
    """Of an emulated GPU that compiles a stand-in for each config, and runs nothing."""
    found, build, binaries = [], jit.build, {}

    def first_of_its_spec(program):
        binary = binaries.setdefault(key := (program.name, program.config.split("\n")[0]), None)
        binaries[key] = binary = binary or build(program)
        return dataclasses.replace(binary, log=program.config)

    def note(kernel, grid, packed, layouts):
        numbers = [
            packed[x["offset"] : x["offset"] + getattr(torch, x["dtype"]).itemsize]
            for position, x in enumerate(kernel._binary.facts["parameters"])
            if position not in layouts
        ]
        tensors = [(address % 16, *layout) for address, *layout in layouts.values()]
        found.append((kernel._binary.log, grid, numbers, tensors))

    monkeypatch.setattr(cpp, "build", first_of_its_spec)
    monkeypatch.setattr(EmulatedKernel, "launch", note)
    # No other test has so many multiprocessors, and so none gets these stand-ins.
    with tv.emulate("sm_90", multiprocessors=131):
        yield found


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.sampled(1)
def test_random_lengths_get_the_configs_and_arguments_of_the_plan(name, launches, counts):
    check_random_lengths(launches, counts, *CALLS[name])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.sampled(0)
def test_random_lengths_get_the_backward_s_form_of_the_plan(launches, counts, causal):
    def make(device, n):
        return [torch.empty(8, heads, 3 * n, 64, dtype=torch.bfloat16) for heads in (8, 4, 4)]

    call = functools.partial(trained, functools.partial(tv.attention, causal=causal))
    configs = check_random_lengths(launches, counts, make, call)
    assert {"of_queries=True, of_keys=True" in x for x in configs} == {False, True}


def check_random_lengths(launches, counts, make, call):
    configs = set()
    for length in random.Random(0).sample(range(33, 1200), 150):
        inputs = make("cpu", length)
        call(*inputs)
        repeated, launches[:] = launches[:], []
        with in_python():
            call(*inputs)
        assert repeated == launches != [], length
        configs |= {config for config, *_ in launches}
        launches.clear()
    assert counts.traces.call_count < 75
    return configs


def test_memory_stays_bounded_over_many_shapes(launches):
    """Every hundredth call has a scale that was never seen, which no trace can serve."""
    q, k, v = qkv("cpu", 1, 4, 1, keys=8, key_heads=2)
    k, v = (x[:, :, :1].expand(-1, -1, 100_001, -1) for x in (k, v))
    for keys in range(1, 100_001):
        scale = 1 / keys if keys % 100 == 0 else None
        tv.attention(q, k[:, :, :keys], v[:, :, :keys], scale=scale)
        launches.clear()
    assert 0 < attention.replayed.replays.count <= 512


def test_the_launcher_computes_as_python_does():
    """For random expressions at random sizes, which an emulated launch gets as its one argument."""
    found = []
    number = _launcher.Parameter("", _launcher.Kind.INTEGER, 0, None, None, 8, 0, 1, 0, 0, 0)
    kernel = _launcher.Kernel(
        "", "", 1, 1, False, 0, 8, [number], lambda grid, x, _: found.append(x)
    )
    operations = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    operations += [lambda a, b: math.ceil(a / b), lambda a, b: a if a < b else b * (a != 7)]
    rng, agreed = random.Random(0), 0

    def expression(seed, *values):
        own, values = random.Random(seed), [*values, 3, -64]
        for _ in range(6):
            a, b = own.sample(values, 2)
            values.append(own.choice(operations)(a, b or 1))
        return values[-1]

    for seed in range(100):
        tape, replays = Tape([0, 5, 9, 0, 0]), _launcher.Replays((torch.Tensor,), None, None)
        value = _launcher.Argument(tape.place_of(expression(seed, *tape.inputs[1:3])), 0, 0, [], [])
        launch = _launcher.Launch(kernel, [1, 1, 1], [value])
        traced = _launcher.Replay([*tape.instructions], [launch], [], None, [], list, None)
        replays.add((torch.empty(1, 1),), 1, False, traced)
        for _ in range(20):
            shape = rng.randrange(1, 30), rng.randrange(1, 30)
            if replays.run((torch.empty(shape),), 1, False) == []:  # or a guard has failed
                assert struct.unpack_from("q", found.pop()) == (expression(seed, *shape),)
                agreed += 1
    assert agreed > 1000


def test_a_tensor_whose_memory_lacks_its_values_is_not_replayed(device):
    q, k, v = qkv(device, 1, 2)
    out, escaped = tv.attention(q, k, v), []
    assert torch.equal(tv.attention(q, k, torch._neg_view(v)), -out)
    assert not tv.attention(
        q, k, torch._efficientzerotensor(v.shape, dtype=v.dtype, device=device)
    ).any()
    torch.func.grad(lambda x: escaped.append(x) or x.sum())(v)
    with torch.no_grad():
        assert torch.equal(tv.attention(q, k, escaped[0]), out)


def test_a_replay_records_gradients_just_where_they_are_needed(device):
    q, k, v = qkv(device, 1, 2)
    leaf = v.clone().requires_grad_()
    for _ in range(2):
        assert tv.attention(q, k, leaf).requires_grad and not tv.attention(q, k, v).requires_grad
        for mode in torch.no_grad, torch.inference_mode, _torch_compat.BelowAutograd:
            with mode():
                assert not tv.attention(q, k, leaf).requires_grad


def test_inputs_that_were_one_tensor_may_be_several(device, counts):
    q, k, v = qkv(device, 1, 2)
    for inputs in [(q, q, q), (q, k, k), (q, k, v), (k, v, k)]:
        check_sdpa(*inputs)
    assert counts.traces.call_count == 1 and not counts.planned.called


def test_every_number_and_layout_tells_calls_apart(device):
    q, k, v = qkv(device, *by_device(device, (), (1, 2, 70)))
    shifted = torch.randn(k.numel() + 1, device=device).bfloat16()[1:].view_as(k)
    by_length = k.transpose(1, 2).contiguous().transpose(1, 2)
    for _ in range(2):
        for keys in (k, shifted, by_length):
            for options in [{}, {"is_causal": True}, {"scale": 0.5}, {"scale": -0.5}]:
                check_sdpa(q, keys, v, **options)
        check_sdpa(q[:, :, :50], k, v)
        q, k = k.clone(), q.clone()
        shifted.normal_()
    with pytest.raises(ValueError, match="one device"):
        tv.attention(q, k.to("meta"), v)
    with pytest.raises(ValueError, match="key has length"):  # which only a guard can tell
        tv.attention(q, k, v[:, :, 1:])


def test_a_zeroed_gradient_is_not_replayed(device):
    q, k, v = qkv(device, 1, 2)
    bias = torch.randn(1, 2, 150, 150, device=device, dtype=q.dtype, requires_grad=True)
    found = []
    for _ in range(3):
        tv.testing.poison_free_memory()
        found += torch.autograd.grad(tv.attention(q, k, v, mask=bias), bias, q)
    assert found[0].any() and torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_a_call_that_cannot_repeat_is_not_traced_at_every_length(launches, counts):
    for length in range(130, 190):
        q, k, v = qkv("cpu", 1, 2, length)
        sinks = torch.zeros(2, requires_grad=True)
        tv.attention(q, k, v.requires_grad_(), sinks=sinks, scale=-1.0).backward(q)
    assert counts.planned.called and counts.traces.call_count < 30


def test_traced_views_have_the_layouts_of_pytorch_s():
    x = torch.empty(3, 4, 1, 6, 8, dtype=torch.bfloat16).transpose(1, 3)[..., 1:]
    views = [
        *(lambda x: x.mT, lambda x: x.transpose(0, -2), lambda x: x[None], lambda x: x[..., :5]),
        *(lambda x: x[:, :, 0], lambda x: x.transpose(2, 3)[:, :, 3], lambda x: x[1:, 2]),
        *(lambda x: x.expand(2, -1, 6, 9, -1, 7), lambda x: x.unflatten(1, (2, 3))),
        *(lambda x: x.unflatten(1, (-1, 2)), lambda x: x.view(torch.int16), lambda x: x.squeeze()),
        *(lambda x: x.narrow(4, 2, 3), lambda x: x.chunk(2, 3)[1], lambda x: x[..., :99]),
    ]
    for view in views:
        with Trace((x,), any_sizes=True) as trace:
            ours = view(trace.inputs[0])
        expected = view(x)
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        assert ours.data_ptr() == expected.data_ptr()
        steps = zip(expected.shape, ours.stride(), expected.stride(), strict=True)
        assert all(size == 1 or a == b for size, a, b in steps)


def test_a_repeated_result_keeps_its_padding(device, counts):
    out, saved = qkv(device)[0], torch.zeros(2, 4, 2, 150, device=device)
    statistics = with_deltas(Output(out, out.char(), 2**-7, out, None), saved)
    assert statistics.untyped_storage().nbytes() == 2 * 4 * 3 * 152 * 4
    assert statistics.shape == (2, 4, 3, 150) and not counts.planned.called


# How a user's plan may make its result, whether that repeats, and whether at other sizes too.
RESULTS = {
    "new_empty": (lambda x: x.new_empty(x.shape), True, True),
    "empty_like": (torch.empty_like, True, False),
    "torch.empty": (lambda x: torch.empty(*x.shape, dtype=x.dtype, device=x.device), True, False),
    "a view": (lambda x: x.new_empty(x.numel()).view(len(x), -1), True, False),
    "a cache": (lambda x: x.new_empty(functools.cache(tuple)(x.shape)), True, False),
    "zeros": (lambda x: torch.zeros(x.shape, dtype=x.dtype, device=x.device), False, False),
}


@pytest.mark.emulates(None)
@pytest.mark.parametrize("name", RESULTS)
def test_a_user_s_plan_repeats_if_it_only_allocates(device, name, counts):
    allocate, repeats, at_any_size = RESULTS[name]
    options = {x: getattr(softmax.softmax.definition, x) for x in ("header", "struct", "tuning")}

    @tv.kernel("tests::repeated", **options, reference=lambda x: x.softmax(1), repeatable=True)
    def repeated(x: torch.Tensor) -> tv.Call[torch.Tensor]:
        out, spec = allocate(x), softmax.Spec(x.dtype, 512, 4)
        return tv.Call(out, spec, (x, out), lambda tuning, gpu: math.ceil(x.shape[0] / tuning.rows))

    for rows in (5, 5, 7):
        x = torch.randn(rows, 300, device=device, dtype=torch.float16)
        torch.testing.assert_close(repeated(x), x.softmax(1))
    assert counts.planned.called != repeats
    assert not repeats or counts.traces.call_count == 2 - at_any_size


@pytest.mark.gpu
def test_a_replay_follows_the_stream_and_the_thread():
    q, k, v = qkv("cuda")
    tv.attention(q, k, v)
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        results.append(tv.attention(q, k, v))
    v.normal_()
    graph.replay()
    thread = threading.Thread(target=lambda: results.append(tv.attention(q, k, v)))
    thread.start()
    thread.join()
    assert len(results) == 2
    for out in results:
        assert_attention(out, q, k, v)


@pytest.mark.parametrize("has_result", [True, False])
@pytest.mark.emulates(4)
def test_a_kernel_that_mutates_does_so_once_a_call(device, counts, has_result):
    given = update.definition

    def plan(x: torch.Tensor, conv_state: torch.Tensor, weight: torch.Tensor):
        call = given.plan(UpdateParams(x, conv_state, weight))
        return call if has_result else dataclasses.replace(call, result=None)

    plan.__annotations__["return"] = tv.Call[torch.Tensor if has_result else None]
    names = "header", "struct", "tuning", "reference", "mutates", "repeatable"
    step = tv.kernel("tests::step", **{name: getattr(given, name) for name in names})(plan)
    x, state, weight = random_like(device, (2, 8, 4), (2, 8, 4), (8, 4))
    for t in range(4):
        version, token = state._version, x[..., t : t + 1]
        step(token, state, weight)
        assert state._version > version
    assert torch.equal(state, x) and counts.planned.call_count == (0 if has_result else 4)
