"""tv.patch_sdpa: a checkpoint recomputes with the attention of its forward."""

import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from patching import assert_near, causal, is_routed, patched_if, routed_on_cpu  # noqa: F401
from support import qkv
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from watching import expect_our_op

import torch_vidrial as tv
from torch_vidrial import _torch_compat

pytestmark = pytest.mark.emulates(0)


def dropping(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5).tanh()


@pytest.mark.parametrize("kind", ["plain", "reentrant", "nested", "around a compiled block"])
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("in_forward", [False, True])
def test_a_checkpoint_recomputes_as_its_forward_ran(device, in_forward, in_backward, kind):
    inputs, block = qkv(device, rows=40), dropping
    if kind == "around a compiled block":
        block = torch.compile(dropping, backend="aot_eager", fullgraph=True)

    def checkpointed(*leaves):
        inner = functools.partial(checkpoint, block, use_reentrant=False)
        reentrant = kind in ("reentrant", "nested")
        return checkpoint(inner if kind == "nested" else block, *leaves, use_reentrant=reentrant)

    def gradients(run):
        leaves = [x.clone().requires_grad_() for x in inputs]
        torch.manual_seed(1)
        with patched_if(in_forward):
            out = run(*leaves)
        with patched_if(in_backward):
            with expect_our_op(in_forward) if run is checkpointed else contextlib.nullcontext():
                out.sum().backward()
            assert is_routed() == in_backward
        return [x.grad for x in leaves]

    for actual, expected in zip(gradients(checkpointed), gradients(block), strict=True):
        assert_near(actual, expected)  # with another dropout mask, they are unrelated


class OwnCheckpoint(torch.autograd.Function):
    """As training frameworks write them."""

    @staticmethod
    def forward(ctx, block, v):
        ctx.block, ctx.v, ctx.restored = block, v, random_state_now(v)
        return block(v)

    @staticmethod
    def backward(ctx, d_out):
        v = ctx.v.detach().requires_grad_()
        with ctx.restored(), torch.enable_grad():
            ctx.block(v).backward(d_out)
        return None, v.grad


def random_state_now(x):
    module = torch.cuda if x.is_cuda else torch
    state = module.get_rng_state()

    @contextlib.contextmanager
    def restored():
        with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
            module.set_rng_state(state)
            yield

    return restored


def checkpoint_by_hooks(block, v):
    restored, positions, again = random_state_now(v), itertools.count(), []

    def unpack(position):
        if not again:
            hooks = saved_tensors_hooks(lambda x: again.append(x.detach()), lambda x: x)
            with restored(), torch.enable_grad(), hooks:
                block(v)
        return again[position]

    with saved_tensors_hooks(lambda x: next(positions), unpack):
        return block(v)


def show(v):
    zeros = torch.zeros_like(v)
    return F.scaled_dot_product_attention(zeros, zeros, v, dropout_p=0.5)


def assert_one_mask(run, device, around_forward, around_backward):
    """With zero scores and an identity for the values, the output is the mask."""
    v = torch.eye(64, device=device, dtype=torch.bfloat16).repeat(2, 2, 1, 1).requires_grad_()
    with around_forward():
        out = run(v)
    upstream = torch.randn_like(out)
    with around_backward():
        out.backward(upstream)
    assert_near(v.grad, out.float().mT @ upstream.float())


CHECKPOINTS = {
    "own": OwnCheckpoint.apply,
    "hooks": checkpoint_by_hooks,
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
}
STATES = list(itertools.product([tv.patch_sdpa, contextlib.nullcontext], repeat=2))


@pytest.mark.parametrize("inner", [None, *CHECKPOINTS])
@pytest.mark.parametrize("outer", CHECKPOINTS)
def test_any_checkpoint_keeps_the_mask(device, outer, inner):
    block = functools.partial(CHECKPOINTS[inner], show) if inner else show
    for states in STATES:
        assert_one_mask(functools.partial(CHECKPOINTS[outer], block), device, *states)


@pytest.mark.parametrize("kind", ["own", "hooks"])
def test_another_library_s_checkpoint_around_a_compiled_block(device, kind):
    block = torch.compile(show, backend="aot_eager", fullgraph=True)
    for mode in torch.no_grad, torch.enable_grad:  # these graphs must not serve the checkpoint
        with mode(), tv.patch_sdpa(), expect_our_op():
            v = torch.ones(2, 2, 64, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
            block(v)
    for states in STATES:
        assert_one_mask(functools.partial(CHECKPOINTS[kind], block), device, *states)


class Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        return show(v)


@pytest.mark.parametrize("within_backward", [False, True])
@pytest.mark.parametrize("first_run", [Forward.apply, torch.no_grad()(show), show])
def test_a_replay_under_the_patch_keeps_the_mask(device, first_run, within_backward):
    v, runs = torch.ones(2, 2, 64, 64, device=device, dtype=torch.bfloat16, requires_grad=True), []
    restored, trigger = random_state_now(v), torch.ones((), requires_grad=True)

    def replay(*_):
        with restored(), torch.enable_grad():
            runs.append(show(v))

    trigger.register_hook(replay)
    with tv.patch_sdpa():
        first = first_run(v)
        trigger.backward() if within_backward else replay()
    assert_near(runs[0], first)


def test_another_library_s_checkpoint_runs_ours_without_dropout(device):
    q, k, v = qkv(device)
    with tv.patch_sdpa(), expect_our_op():
        OwnCheckpoint.apply(functools.partial(causal, q, k), v.requires_grad_())


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_patch_within_the_block(device, kind):
    def block(v):
        with tv.patch_sdpa():
            return show(v)

    for states in STATES:
        with expect_our_op():
            assert_one_mask(functools.partial(CHECKPOINTS[kind], block), device, *states)


@pytest.mark.parametrize("in_forward", [False, True])
@pytest.mark.parametrize("kind", ["plain", "reentrant"])
@pytest.mark.parametrize("interceptor", ["mode", "back ends"])
def test_an_interceptor_around_one_pass(device, interceptor, kind, in_forward):
    def intercepted():
        if interceptor == "mode":
            return FlopCounterMode(display=False)
        default = SDPBackend(torch._fused_sdp_choice(*[x.requires_grad_()] * 3, dropout_p=0.5))
        return sdpa_kernel(default)

    x = torch.ones(2, 2, 64, 64, device=device, dtype=torch.bfloat16)
    passes = [contextlib.nullcontext, intercepted][:: -1 if in_forward else 1]
    with tv.patch_sdpa(), expect_our_op(not in_forward):
        assert_one_mask(functools.partial(CHECKPOINTS[kind], show), device, *passes)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_selective_checkpoint_runs_ours(device, compiled):
    saved = [torch.ops.aten.mm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)

    def run(v):
        return checkpoint(show, v, use_reentrant=False, context_fn=contexts)

    run = torch.compile(run, backend="aot_eager", fullgraph=True, disable=not compiled)
    with expect_our_op():
        assert_one_mask(run, device, tv.patch_sdpa, contextlib.nullcontext)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("made_under_patch", [False, True])
def test_a_recomputation_switches_its_own_thread_alone(made_under_patch, compiled):
    inputs, seen = qkv("cpu", rows=8), {}
    attend = torch.compile(causal, backend="eager", fullgraph=True, disable=not compiled)

    def ours_runs():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            attend(*inputs)
        return any(event.name == "vidrial::attention" for event in profile.events())

    def other_thread():
        seen["forward"] = ours_runs()
        opposite.backward()

    def block(name, x):
        if torch.is_grad_enabled():  # a reentrant checkpoint is recomputing
            if name == "first":
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(other_thread).result()
            seen[name] = ours_runs()
        return x.sin()

    x = torch.ones((), requires_grad=True)
    with patched_if(made_under_patch):
        first = checkpoint(block, "first", x, use_reentrant=True)
    with patched_if(not made_under_patch):
        opposite = checkpoint(block, "opposite", x, use_reentrant=True)
        first.backward()
    other = not made_under_patch
    assert seen == {"first": made_under_patch, "forward": other, "opposite": other}


def test_unknown_checkpoint_internals_are_refused(monkeypatch):
    monkeypatch.setattr(_torch_compat, "CheckpointFrame", None)
    with pytest.raises(RuntimeError, match="cannot follow the activation checkpoints"):
        tv.patch_sdpa()
    monkeypatch.undo()
    tv.patch_sdpa().remove()
    assert not is_routed()
