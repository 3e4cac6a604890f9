"""Training under PyTorch's machinery: opcheck, compile, export, checkpoints and torch.func."""

import functools

import pytest
import torch
from support import (
    assert_trains_alike,
    never_synchronising,
    plain_attention,
    qkv,
    results_and_gradients,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import torch_vidrial as tv
from torch_vidrial.ops.attention import dropout
from torch_vidrial.ops.attention.params import Params

pytestmark = pytest.mark.emulates(0)
gpu = pytest.mark.gpu
quiet = pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")
EVERYTHING = {"causal": True, "window": (40, 0), "softcap": 5.0, "dropout_p": 0.1}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def tensors_of(device, batch=2, rows=70, extras=False):
    tensors = dict(zip("qkv", qkv(device, batch, 4, rows, keys=rows + 9, key_heads=2), strict=True))
    if extras:
        tensors["mask"] = torch.randn(batch, 4, rows, rows + 9, device=device).bfloat16()
        tensors["sinks"] = torch.randn(4, device=device)
    return tensors


def causal(q, k, v):
    return tv.attention(q, k, v, causal=True)


def plain_causal(q, k, v):
    return plain_attention(q, k, v, causal=True)


def assert_same_training(function, expected, tensors):
    runs = (results_and_gradients(f, tensors) for f in (function, expected))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("extras", [False, True])
def test_opcheck_on_every_op(device, extras):
    q, k, v, *more = (x.requires_grad_() for x in tensors_of(device, extras=extras).values())
    mask, sinks = more or (None, None)
    p = Params(q, k, v, causal=True)
    if extras:
        p = p._replace(mask=mask, left=40, right=0, softcap=5.0, sinks=sinks, return_lse=True)
        p = p._replace(dropout_p=0.1, seeds=dropout.seeds_for(q, 0.1))
    calls = {torch.ops.vidrial.attention.default: tuple(p)}

    detached = [x.detach() if torch.is_tensor(x) else x for x in p._replace(for_backward=True)]
    out, lse, *_ = results = torch.ops.vidrial.attention(*detached)
    wanted = "q k v mask sinks" if extras else "q k v"
    backward = torch.ops.vidrial._attention_backward.default
    calls[backward] = (*detached, *results, torch.randn_like(out), lse, wanted)
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}, op


@pytest.mark.parametrize("extras", [False, True])
def test_one_dynamic_graph_trains_at_every_size(device, extras):
    options = EVERYTHING | {"return_lse": True} if extras else {"causal": True}

    def attend(q, k, v, mask=None, sinks=None):
        return tv.attention(q, k, v, mask=mask, sinks=sinks, **options)

    counter = CompileCounterWithBackend("aot_eager" if extras else "inductor")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    results_and_gradients(compiled, tensors_of(device, 3, 70, extras))
    for batch, rows in [(3, 70), (5, 33), (7, 300)]:
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_training(compiled, attend, tensors_of(device, batch, rows, extras))
    assert "vidrial.attention" in counter.graphs[-1].code


@gpu
def test_reduce_overhead():
    def attend(q, k, v, mask):
        return tv.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    compiled = torch.compile(attend, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        tensors = tensors_of("cuda") | {"mask": torch.rand(70, 79, device="cuda") > 0.5}
        assert_same_training(compiled, attend, tensors)


def test_an_exported_program_trains_at_other_lengths(device):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return tv.attention(q, k, v, mask=mask)

    def inputs(rows):
        return tensors_of(device, rows=rows) | {
            "mask": torch.rand(rows, rows + 9, device=device) > 0.5
        }

    free = torch.export.Dim.DYNAMIC
    shapes = {name: {2: free} for name in "qkv"} | {"mask": {0: free, 1: free}}
    program = torch.export.export(Model(), (), inputs(70), dynamic_shapes=shapes)
    assert "vidrial.attention" in program.graph_module.code
    assert_same_training(program.module(), Model(), inputs(200))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    def attend(q, k, v, mask, sinks):
        return tv.attention(q, k, v, mask=mask, sinks=sinks, **EVERYTHING)

    def train(function):
        torch.manual_seed(0)
        leaves = [x.requires_grad_() for x in tensors_of(device, extras=True).values()]
        function(*leaves).square().sum().backward()
        return [x.grad for x in leaves]

    saved = train(functools.partial(checkpoint, attend, use_reentrant=reentrant))
    torch.testing.assert_close(saved, train(attend), rtol=0, atol=0)


def test_changing_the_output_in_place_is_refused(device):
    out = causal(*(x.requires_grad_() for x in qkv(device)))
    with pytest.raises(RuntimeError, match="inplace operation"):
        out.mul_(2).sum().backward()


@pytest.mark.parametrize("mapped", ["q k v mask sinks", "q k v", "k", "mask"])
@pytest.mark.parametrize("differentiated", ["q k v", "q k v mask sinks"])
def test_vmap_of_grad(device, mapped, differentiated):
    samples = [tensors_of(device, extras=True) for _ in range(3)]
    samples[0]["mask"], samples[1]["mask"], samples[2]["mask"] = (x["mask"][:1] for x in samples)
    shared = {name: x for name, x in samples[0].items() if name not in mapped.split()}
    samples = [{name: x[name] for name in mapped.split()} for x in samples]

    def gradients_of(sample):
        tensors = shared | sample

        def loss(leaves):
            return tv.attention(**(tensors | leaves), **EVERYTHING).float().square().sum()

        return torch.func.grad(loss)({name: tensors[name] for name in differentiated.split()})

    torch.manual_seed(3)
    stacked = {name: torch.stack([x[name] for x in samples]) for name in mapped.split()}
    together = torch.vmap(gradients_of, randomness="same")(stacked)
    for i, sample in enumerate(samples):
        torch.manual_seed(3)
        for name, alone in gradients_of(sample).items():
            assert (together[name][i] - alone).norm() <= 0.01 * alone.norm(), name


def test_backward_through_vmap(device):
    def mapped(q, k, v):
        return torch.vmap(causal)(*(x.unflatten(0, (3, 2)) for x in (q, k, v))).flatten(0, 1)

    assert_trains_alike(mapped, plain_causal, **tensors_of(device, batch=6))


def hessian_times_vector(way, function, q, k, v, vector):
    def loss(q):
        return function(q, k, v).square().sum()

    if way == "autograd":
        q = q.clone().requires_grad_()
        return torch.autograd.grad(torch.autograd.grad(loss(q), q, create_graph=True), q, vector)[0]
    if way == "grad of grad":
        return torch.func.grad(lambda q: (torch.func.grad(loss)(q) * vector).sum())(q)
    if way == "jvp of grad":
        return torch.func.jvp(torch.func.grad(loss), (q,), (vector,))[1]
    if way == "jvp of vjp":
        return torch.func.jvp(torch.func.vjp(lambda q: function(q, k, v), q)[1], (q,), (vector,))[
            1
        ][0]
    return torch.func.jvp(lambda q: function(q, k, v), (q,), (vector,))[1]


WAYS = ["autograd", "grad of grad", "jvp of grad", "jvp of vjp", "jvp"]


@quiet
@pytest.mark.parametrize("way", WAYS)
def test_forward_mode_and_second_derivatives_are_right(device, lenient, way):
    inputs = (*tensors_of(device).values(), tensors_of(device)["q"])
    ours = hessian_times_vector(way, causal, *inputs)
    exact = hessian_times_vector(way, plain_causal, *(x.double() for x in inputs))
    assert (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.kernels
@pytest.mark.parametrize("way", WAYS)
def test_they_are_fallbacks(device, way):
    with pytest.raises(tv.FallbackError, match="derivative"):
        hessian_times_vector(way, causal, *tensors_of(device).values(), tensors_of(device)["q"])


@gpu
@pytest.mark.gpu_cases(0)
def test_autotune_tunes_the_backward(no_records):
    inputs = [x.requires_grad_() for x in qkv("cuda", 1, 3, 200, 256)]
    out = causal(*inputs)
    expected = torch.autograd.grad(out, inputs, out, retain_graph=True)
    with tv.autotune(progress=False) as session:
        found = torch.autograd.grad(out, inputs, out)
    tuned = [record.kernel.removeprefix("vidrial::_attention_") for record in session.records]
    assert tuned == ["gradients", "gradients", "gradients"]
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


@gpu
def test_training_never_synchronises():
    tensors = tensors_of("cuda", extras=True)
    attend = functools.partial(tv.attention, **EVERYTHING)
    expected = results_and_gradients(attend, tensors)
    with never_synchronising():
        found = results_and_gradients(attend, tensors)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
