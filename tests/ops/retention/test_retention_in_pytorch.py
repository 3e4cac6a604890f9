"""Power Retention as a citizen of PyTorch."""

import pytest
import torch
from devices import on_kernels
from retention_formula import assert_close, check_training, quadratic, state_of, tokens, trained
from support import captured, never_synchronising
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_vidrial as tv

pytestmark = pytest.mark.emulates(0)


def with_state(device, length=150, size=None, **options):
    q, k, v, log_g = tokens(device, length, size or (64 if on_kernels(device) else 8), **options)
    return q, k, v, log_g, state_of(k[:, :20], v[:, :20]).float()


def retain(q, k, v, log_g, initial_state):
    options = {"initial_state": initial_state, "chunk_size": 128, "return_final_state": True}
    return tv.power_retention(q, k, v, log_g, **options)


def backend_on(device):
    return "inductor" if device == "cuda" else "aot_eager"


@pytest.mark.parametrize("states", [False, True])
def test_opcheck(device, states):
    q, k, v, log_g, state = (x.requires_grad_() for x in with_state(device))
    options = (log_g, state, 2, 128, True) if states else (None, None, 2, None, False)
    torch.library.opcheck(torch.ops.vidrial.power_retention.default, (q, k, v, *options))


def test_opcheck_of_the_step(device):
    *given, state = with_state(device)
    token = [x[:, :1] for x in given]
    torch.library.opcheck(torch.ops.vidrial.power_retention_step.default, (*token, state))


def test_one_compiled_graph_trains_at_every_length(device):
    torch._dynamo.reset()
    compiled = torch.compile(retain, backend=backend_on(device), fullgraph=True, dynamic=True)
    for length in (150, 100, 333):
        given = with_state(device, length)
        with torch.compiler.set_stance("default" if length == 150 else "fail_on_recompile"):
            actual = trained(compiled, *given)
        assert all(torch.equal(actual[name], x) for name, x in trained(retain, *given).items())


def test_a_compiled_step_updates_its_state(device):
    def step(q, k, v, log_g, state):
        return tv.power_retention_step(q, k, v, log_g, state=state)

    *given, state = with_state(device)
    compiled, copy = torch.compile(step, backend=backend_on(device), fullgraph=True), state.clone()
    for t in range(3):
        token = [x[:, t : t + 1].clone() for x in given]
        assert torch.equal(compiled(*token, state), step(*token, copy))
    assert torch.equal(state, copy)


@pytest.mark.gpu
def test_training_under_a_graph():
    given = [x.requires_grad_() for x in with_state("cuda", 300)]

    def train():
        out, state = retain(*given)
        return out, *torch.autograd.grad(out.float().square().sum() + state.mean(), given)

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        replay = captured(train)
        with torch.no_grad():
            for x, new in zip(given, with_state("cuda", 300), strict=True):
                x.copy_(new)
        found = replay()
        with never_synchronising():
            eager = train()
        assert all(torch.equal(a, b) for a, b in zip(found, eager, strict=True))


def test_autocast(device):
    q, k, v, log_g = tokens(device, 100)
    leaf = q.float().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        out, state = tv.power_retention(leaf, k.float(), v, log_g, return_final_state=True)
    assert torch.equal(out, tv.power_retention(q, k, v, log_g)) and state.dtype == torch.float32
    out.sum().backward()
    assert leaf.grad.dtype == torch.float32


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("options", "reason"), [({"dtype": torch.float32}, "float32"), ({"size": 24}, "sizes")]
)
def test_the_fallback_says_why(device, options, reason, request):
    *given, state = with_state(device, **options)
    with pytest.raises(tv.FallbackError, match=reason):
        tv.power_retention(*given)
    request.getfixturevalue("lenient")
    with pytest.warns(tv.FallbackWarning, match=reason):
        check_training(*given, state, return_final_state=True)
    token = [x[:, :1] for x in given]
    exact = quadratic(*token, initial_state=state)
    with pytest.warns(tv.FallbackWarning, match=reason):
        assert_close(tv.power_retention_step(*token, state=state), exact)


@pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")
def test_other_derivatives_are_not_silently_zero(device, lenient):
    q, k, v, log_g, state = with_state(device, 40)
    tangent = torch.randn_like(q)

    def derivatives(function, q, tangent):
        def loss(q):
            return function(q, k, v, log_g, initial_state=state).float().square().sum()

        leaf = q.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
        (second,) = torch.autograd.grad(first, leaf, tangent)
        pushed = torch.func.jvp(lambda q: function(q, k, v, log_g), (q,), (tangent,))[1]
        return torch.func.grad(loss)(q), second, pushed

    exact = derivatives(quadratic, q.double(), tangent.double())
    for actual, wide in zip(derivatives(tv.power_retention, q, tangent), exact, strict=True):
        assert_close(actual, wide, name="derivative")


def test_vmap(device):
    q, k, v, log_g, _ = with_state(device, 40)
    queries = torch.stack([q, q.flip(1)])
    mapped = torch.vmap(lambda q: tv.power_retention(q, k, v, log_g))(queries)
    assert_close(mapped, torch.stack([quadratic(q, k, v, log_g) for q in queries]))


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, inputs=(), named=None):
        return op(*inputs, **(named or {}))


@pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gradients_under_dispatch_modes(device, dtype, lenient):
    def checkpointed(**inputs):
        def contexts():
            return create_selective_checkpoint_contexts([torch.ops.vidrial.power_retention.default])

        return checkpoint(retain, *inputs.values(), use_reentrant=False, context_fn=contexts)

    def second_derivative():
        q = given[0].clone().requires_grad_()
        loss = retain(q, *given[1:])[0].square().sum()
        return torch.autograd.grad(torch.autograd.grad(loss, q, create_graph=True)[0].sum(), q)[0]

    given = with_state(device, 40, dtype=dtype)
    expected, second = trained(retain, *given), second_derivative()
    with PassThrough():
        runs = [trained(retain, *given)]
        torch.testing.assert_close(second_derivative(), second)
    with FlopCounterMode(display=False), PassThrough():
        runs.append(trained(retain, *given))
    for found in *runs, trained(checkpointed, *given):
        torch.testing.assert_close(found, expected)
