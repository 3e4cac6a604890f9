"""Dropout. With zero scores and an identity for the values, the output shows the mask."""

import functools

import pytest
import torch
from functorch.compile import make_boxed_func
from support import check_training, qkv
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_vidrial as tv
from torch_vidrial.ops.attention import dropout

gpu = pytest.mark.gpu


def show(v, p=0.5):
    zeros = torch.zeros_like(v)
    return tv.scaled_dot_product_attention(zeros, zeros, v, dropout_p=p)


def identity(device):
    return torch.eye(64, device=device, dtype=torch.bfloat16).repeat(2, 4, 1, 1).requires_grad_()


def assert_one_mask_both_ways(out, d_v, upstream):
    assert out.unique().tolist() == [0, 2 / 64]
    torch.testing.assert_close(d_v, (out.double().mT @ upstream.double()).to(d_v.dtype))


def train(function, v):
    out = function(v)
    upstream = torch.randn_like(out)
    return out, torch.autograd.grad(out, v, upstream)[0], upstream


@pytest.mark.parametrize(("size", "causal"), [(64, False), (64, True), (256, False)])
@pytest.mark.gpu_cases(2)
def test_results_and_gradients(device, size, causal):
    inputs = qkv(device, rows=200, keys=333, size=size, key_heads=2)
    check_training(*inputs, causal=causal, dropout_p=0.2, return_lse=True)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.9])
def test_the_rate(device, p):
    dropped = torch.stack([show(identity(device), p) == 0 for _ in range(8)]).float()
    assert dropped.mean().item() == pytest.approx(p, abs=4 * (p * (1 - p) / dropped.numel()) ** 0.5)


def test_everything_dropped(device):
    out, d_v, _ = train(lambda v: show(v, 1.0), identity(device))
    assert not out.any() and not d_v.any()


def test_the_random_numbers_are_uncorrelated():
    numbers = torch.arange(512)
    signs = dropout.stays(torch.tensor([0, 1]), 4, numbers[:, None], numbers, 0.5) * 2.0 - 1
    shifts = [(1, 0, 0, 0), (0, 1, 0, 0)]
    shifts += [(0, 0, i, j) for i in (0, 1, 2, 8, 16, 64) for j in (0, 1, 2, 8, 16, 64) if i or j]
    for shift in shifts:
        correlation = (signs * signs.roll(shift, (0, 1, 2, 3))).mean()
        assert abs(correlation) < 5 / signs.numel() ** 0.5, shift
    assert abs((signs * signs.mT).triu(1).mean()) < 5 / signs.numel() ** 0.5
    for dim in (2, 3):
        assert signs.sum(dim).var().item() == pytest.approx(512, rel=0.1)


def test_the_seed_decides_the_mask(device):
    v, masks = identity(device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        masks.append(show(v))
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2])
    assert len(masks[0].flatten(0, 1).unique(dim=0)) == 8


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **options)


WAYS = {
    "eager": lambda: show,
    "checkpoint": lambda: lambda v: checkpoint(show, v, use_reentrant=False),
    "compile": lambda: compiled(show, backend="aot_eager"),
    "compiled checkpoint": lambda: compiled(WAYS["checkpoint"](), backend="aot_eager"),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_call_has_a_new_mask_that_the_backward_finds_again(device, way):
    function, v = WAYS[way](), identity(device)
    first, second = train(function, v), train(function, v)
    assert_one_mask_both_ways(*first)
    assert_one_mask_both_ways(*second)
    assert not torch.equal(first[0], second[0])


def show_packed(v):
    v = v.transpose(1, 2).flatten(0, 1)
    zeros, offsets = torch.zeros_like(v), torch.arange(0, 129, 64, device=v.device).int()
    out = tv.varlen_attention(zeros, zeros, v, offsets, offsets, dropout_p=0.5)
    return out.unflatten(0, (2, 64)).transpose(1, 2)


def selectively(function, saved):
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return lambda v: checkpoint(function, v, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("budget", [0.0, 0.01, 0.5])
@pytest.mark.parametrize(
    "function",
    [show, show_packed, WAYS["checkpoint"](), selectively(show, [torch.ops.aten.mm.default])],
    ids=["dense", "packed", "checkpoint", "selective checkpoint"],
)
@pytest.mark.emulates(0)
def test_a_memory_budget_keeps_the_mask(device, function, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        function = compiled(function, backend="aot_eager_decomp_partition")
        assert_one_mask_both_ways(*train(function, identity(device)))


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")
def test_a_memory_budget_keeps_the_mask_of_the_fallback(device, lenient):
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        function = compiled(show, backend="aot_eager_decomp_partition")
        assert_one_mask_both_ways(*train(function, identity(device).double()))


@pytest.mark.parametrize("budget", [0.0, 0.5])
@pytest.mark.parametrize("way", ["eager", "checkpoint"])
@pytest.mark.emulates(0)
def test_a_memory_budget_keeps_the_mask_in_inductor(device, way, budget):
    """It replaces the random op before the partitioner sees it. Its kernels add only time."""
    from torch._inductor.compile_fx import compile_fx

    def without_kernels(graph, examples, **options):
        return make_boxed_func(graph.forward)

    backend = functools.partial(compile_fx, inner_compile=without_kernels)
    settings = {"activation_memory_budget": budget, "enable_autograd_cache": False}
    with torch._functorch.config.patch(settings):
        function = compiled(WAYS[way](), backend=backend if device == "cpu" else "inductor")
        assert_one_mask_both_ways(*train(function, identity(device)))


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="is from 2.13 on"
)
def test_the_memory_budget_of_a_region(device):
    def within(budget):
        def region(v):
            with torch.autograd.graph.region_activation_memory_budget(budget):
                return show(v)

        return train(compiled(region, backend="aot_eager_decomp_partition"), identity(device))

    assert_one_mask_both_ways(*within(1e-12))
    with pytest.raises(Exception, match="must save its seeds"):
        within(0.0)


@pytest.mark.parametrize(
    "saved", [[], [torch.ops.aten.rand.default], [torch.ops.vidrial.attention.default]], ids=str
)
def test_a_selective_checkpoint_keeps_the_mask(device, saved):
    def block(v):
        torch.rand(8, device=device)
        return show(v)

    assert_one_mask_both_ways(*train(selectively(block, saved), identity(device)))


@pytest.mark.emulates(0)
def test_two_equal_calls_in_one_compiled_graph_differ(device):
    mode = "reduce-overhead" if device == "cuda" else None
    twice = compiled(lambda v: torch.stack([show(v), show(v)]), mode=mode)
    if device == "cuda":
        # A capture zeroes PyTorch's offset on a stream of its own, which on a busy GPU can happen
        # as late as the first replay. That replay must not then repeat the first call.
        torch.cuda.default_generators[0].set_offset(1 << 20)
    masks = []
    for _ in range(4):
        out, d_v, upstream = train(twice, identity(device))
        expected = (out.float().mT @ upstream.float()).sum(0)
        torch.testing.assert_close(d_v.float(), expected, rtol=0.01, atol=0.01)
        masks.append(out.detach().clone())
    assert len(torch.cat(masks).unique(dim=0)) == 8


@gpu
def test_each_graph_replay_has_a_new_mask():
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        results = train(show, identity("cuda"))
    for _ in range(3):
        graph.replay()
        assert_one_mask_both_ways(*results)
        masks.append(results[0].detach().clone())
    assert len(torch.stack(masks).unique(dim=0)) == 3


def test_vmap_follows_its_randomness(device):
    v = identity(device).detach().expand(3, -1, -1, -1, -1)
    assert len(torch.vmap(show, randomness="same")(v).unique(dim=0)) == 1
    assert len(torch.vmap(show, randomness="different")(v).unique(dim=0)) == 3
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(show)(v)


def test_a_compiled_vmap_follows_its_randomness(device):
    v = identity(device).detach().expand(3, -1, -1, -1, -1)
    for randomness, masks in ("same", 1), ("different", 3):
        function = compiled(torch.vmap(show, randomness=randomness), backend="aot_eager")
        assert len(function(v).unique(dim=0)) == masks
