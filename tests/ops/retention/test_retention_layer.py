"""tv.nn.PowerRetention. On a GPU every test uses the same few kernels, to save compiling."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from devices import on_kernels

import torch_vidrial as tv

pytestmark = pytest.mark.emulates(0)
WIDTH, LENGTH = 48, 70


def layer_and_input(device, **options):
    """In bfloat16 on a GPU, and in float32 on the CPU, where a mistake cannot hide in rounding."""
    size, dtype = (64, torch.bfloat16) if on_kernels(device) else (8, torch.float32)
    options = {"key_heads": 2, "head_size": size, "device": device, "dtype": dtype} | options
    x = torch.randn(2, LENGTH, WIDTH, device=device, dtype=options["dtype"])
    return tv.nn.PowerRetention(WIDTH, 4, **options), x


def rotate(heads, start=0):
    length, size = heads.shape[1], heads.shape[3]
    speeds = 100 ** -torch.linspace(0, 1, size // 2, device=heads.device)
    angles = (start + torch.arange(length, device=heads.device))[:, None, None] * speeds
    first, second = heads.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def starts_at(position, x):
    starts = torch.zeros(x.shape[:2], dtype=torch.bool, device=x.device)
    starts[0, position] = True
    return starts


def formula(layer, x, rotary):
    q, k, v = (
        projection(x).unflatten(2, (-1, layer.head_size))
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    group = layer.heads // layer.key_heads
    q, k, v = rotary(q), rotary(k).repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    weights = torch.einsum("bihd,bjhd->bhij", q, k) ** layer.deg
    if layer.gate_proj is not None:
        sums = F.logsigmoid(layer.gate_proj(x) + layer.gate_bias).cumsum(1).mT
        weights = weights * (sums[..., None] - sums[..., None, :]).exp().repeat_interleave(group, 1)
    weights = weights.tril()
    mixed = torch.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdim=True), v)
    return layer.o_proj(mixed.flatten(2))


def with_gradients(out, layer):
    upstream = torch.arange(out.numel(), device=out.device).sin().view_as(out)
    upstream[:, :8] = 0  # with so few keys, a tiny sum of weights may magnify all rounding
    parameters = dict(layer.named_parameters())
    found = torch.autograd.grad(out, list(parameters.values()), upstream.to(out.dtype))
    gradients = {name: x.flatten() for name, x in zip(parameters, found, strict=True)}
    if "gate_bias" in gradients:  # alone, these few sums may cancel to little but rounding
        gate = [gradients.pop(name) for name in ("gate_proj.weight", "gate_bias")]
        gradients["gate"] = torch.cat(gate)
    return out, *gradients.values()


def assert_near(actual, expected):
    tolerance = 0.04 if actual.dtype == torch.bfloat16 else 1e-3
    assert actual.shape == expected.shape
    assert (actual.double() - expected.double()).norm() <= tolerance * expected.double().norm()


def check_against_formula(layer, x):
    exact = copy.deepcopy(layer).double()
    actual = with_gradients(layer(x, rotary=rotate), layer)
    expected = with_gradients(formula(exact, x.double(), rotate), exact)
    assert actual[0].dtype == x.dtype
    for found, wanted in zip(actual, expected, strict=True):
        assert_near(found, wanted)


def test_the_output_and_gradients_are_the_formulas(device):
    check_against_formula(*layer_and_input(device))


@pytest.mark.parametrize(
    "options",
    [{"gate": False}, {"deg": 4}, {"bias": True}, {"key_heads": None, "head_size": None}],
    ids=str,
)
def test_options(options):
    check_against_formula(*layer_and_input("cpu", **options))


def test_the_parameters_keep_their_names_and_shapes():
    layer = tv.nn.PowerRetention(48, 4, key_heads=2, head_size=8)
    assert {name: tuple(x.shape) for name, x in layer.state_dict().items()} == {
        "q_proj.weight": (32, 48),
        "k_proj.weight": (16, 48),
        "v_proj.weight": (16, 48),
        "o_proj.weight": (48, 32),
        "gate_proj.weight": (2, 48),
        "gate_bias": (2,),
    }
    assert not any("gate" in name for name in tv.nn.PowerRetention(48, 4, gate=False).state_dict())


def test_heads_start_with_long_and_varied_memories():
    layer = tv.nn.PowerRetention(64, 8)
    memories = -1 / F.logsigmoid(layer.gate_bias)
    assert 32 < memories.min() < 64 and 4096 < memories.max() < 8192
    assert (memories[1:] > 1.5 * memories[:-1]).all()

    deferred = tv.nn.PowerRetention(64, 8, device="meta").to_empty(device="cpu")
    deferred.reset_parameters()
    assert torch.equal(deferred.gate_bias, layer.gate_bias)


def check_documents(layer, x):
    packed = layer(x, document_starts=starts_at(30, x))
    assert_near(packed[0, :30], layer(x[:, :30])[0])
    assert_near(packed[0, 30:], layer(x[:, 30:])[0])
    assert_near(packed[1], layer(x)[1])
    assert all(found.isfinite().all() for found in with_gradients(packed, layer))


def test_a_document_sees_nothing_before_it(device):
    check_documents(*layer_and_input(device))


def test_documents_need_no_gate():
    check_documents(*layer_and_input("cpu", gate=False))


@torch.no_grad()
def test_two_parts_and_then_steps_equal_the_whole(device):
    layer, x = layer_and_input(device)
    starts = starts_at(LENGTH - 5, x)
    whole = layer(x, rotary=rotate, document_starts=starts)
    state = layer.empty_state(len(x))
    for start, end in (0, 25), (25, LENGTH - 10):
        rotary = functools.partial(rotate, start=start)
        out, state = layer(
            x[:, start:end], rotary=rotary, initial_state=state, return_final_state=True
        )
        assert_near(out, whole[:, start:end])
    steps = [
        layer.step(
            x[:, at, None],
            state=state,
            rotary=functools.partial(rotate, start=at),
            document_starts=starts[:, at, None],
        )
        for at in range(LENGTH - 10, LENGTH)
    ]
    assert_near(torch.cat(steps, 1), whole[:, -10:])


@torch.no_grad()
def test_a_float64_layer_can_step():
    layer, x = layer_and_input("cpu", dtype=torch.float64)
    assert_near(layer.step(x[:, :1], state=layer.empty_state(len(x))), layer(x)[:, :1])


def test_autocast(device):
    layer, x = layer_and_input(device, dtype=torch.float32)
    state = layer.empty_state(len(x))
    with torch.autocast(device, torch.bfloat16):
        out = layer(x, rotary=rotate)
        with torch.no_grad():
            first = layer.step(x[:, :1], state=state, rotary=rotate)
    assert out.dtype == first.dtype == torch.bfloat16
    assert_near(out, formula(layer, x, rotate))
    assert_near(first, out[:, :1])
    for gradient in with_gradients(out, layer)[1:]:
        assert gradient.dtype == torch.float32 and 0 < gradient.norm() < math.inf


def test_it_compiles_whole(device):
    layer, x = layer_and_input(device)
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    options = {"rotary": rotate, "document_starts": starts_at(30, x), "return_final_state": True}
    (out, state), (eager_out, eager_state) = (f(x, **options) for f in (compiled(layer), layer))
    for found, wanted in zip(*(with_gradients(y, layer) for y in (out, eager_out)), strict=True):
        assert_near(found, wanted)
    with torch.no_grad():
        state, eager_state = state.clone(), eager_state.clone()
        stepped = compiled(layer.step)(x[:, :1], state=state)
        assert_near(stepped, layer.step(x[:, :1], state=eager_state))
    assert_near(state, eager_state)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"width": 0}, ValueError, "width must be positive"),
        ({"heads": 4.0}, TypeError, "heads must be an int"),
        ({"heads": 5}, ValueError, r"heads \(5\) must divide width"),
        ({"key_heads": 3}, ValueError, r"key_heads \(3\) must divide heads"),
        ({"head_size": 0}, ValueError, "head_size must be positive"),
        ({"deg": 3}, ValueError, "deg must be even"),
    ],
)
def test_bad_sizes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tv.nn.PowerRetention(**{"width": WIDTH, "heads": 4} | options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": None}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(LENGTH, WIDTH)}, ValueError, "x must be .batch, length, 48"),
        ({"x": torch.ones(2, LENGTH, 5)}, ValueError, "x must be .batch, length, 48"),
        ({"rotary": (torch.ones(1), torch.ones(1))}, TypeError, "rotary must be a function"),
        ({"rotary": lambda x: x.transpose(1, 2)}, ValueError, "rotary must return"),
        ({"document_starts": torch.ones(2, LENGTH)}, TypeError, "document_starts must be a bool"),
        ({"document_starts": torch.ones(LENGTH).bool()}, ValueError, "document_starts must be"),
        (
            {"document_starts": torch.ones(2, LENGTH, device="meta").bool()},
            ValueError,
            "document_starts is on meta",
        ),
        ({"initial_state": torch.ones(2, 2, 3, 9)}, ValueError, "initial_state"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    layer, x = layer_and_input("cpu")
    with pytest.raises(error, match=message):
        layer(**{"x": x} | arguments)


def test_what_a_step_refuses():
    layer, x = layer_and_input("cpu")
    state = layer.empty_state(len(x))
    with pytest.raises(ValueError, match="x must hold one token"):
        layer.step(x, state=state)
    quartic, _ = layer_and_input("cpu", deg=4)
    for call in lambda: quartic.empty_state(2), lambda: quartic.step(x[:, :1], state=state):
        with pytest.raises(ValueError, match="needs deg=2"):
            call()
    assert not state.any()
