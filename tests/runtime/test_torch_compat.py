"""Each private name of PyTorch that we use means what we take it to. Only one module has any."""

import ast
import importlib.util
import inspect
import types

import pytest
import torch
import torch.nn.functional as F
from support import ROOT
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.utils import checkpoint

from torch_vidrial import _torch_compat as compat
from torch_vidrial import settings
from torch_vidrial.integrations import aten_flash

AUTOGRAD = torch.DispatchKey.AutogradFunctionality
TESTED = set()


def covers(names):
    TESTED.update(names.split())
    return lambda test: test


class Mode(compat.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@covers("sdpa native_multi_head_attention transformer_encoder_layer assert_async")
def test_ops():
    assert compat.sdpa is F.scaled_dot_product_attention
    for op, count in (
        (compat.native_multi_head_attention, 13),
        (compat.transformer_encoder_layer, 20),
    ):
        assert len(getattr(torch.ops.aten, op.__name__).default._schema.arguments) == count
    with pytest.raises(RuntimeError, match="said"):
        compat.assert_async(torch.tensor(False), "said")


@covers("fp32_precision")
def test_tf32_is_allowed_as_the_last_api_said(matmul_precision):
    matmul = torch.backends.cuda.matmul
    compiled = torch.compile(lambda x: x + settings.allows_tf32(), backend="eager", fullgraph=True)
    for change, expected in [
        (lambda: None, False),
        (lambda: setattr(torch.backends, "fp32_precision", "tf32"), True),
        (lambda: matmul_precision("highest"), False),
        (lambda: matmul_precision("medium"), True),
        (lambda: setattr(matmul, "fp32_precision", "ieee"), False),
        (lambda: setattr(matmul, "allow_tf32", True), True),
        (lambda: setattr(matmul, "allow_tf32", False), False),
        (lambda: setattr(matmul, "fp32_precision", "tf32"), True),
    ]:
        change()
        assert compat.fp32_precision("cuda", "matmul") == matmul.fp32_precision
        assert settings.allows_tf32() == compiled(torch.zeros(())) == expected


@covers("decompositions no_graph_breaks prepare_to_trace_on_a_thread with_side_effects")
def test_tracing():
    compat.prepare_to_trace_on_a_thread()
    assert compat.decompositions()[torch.ops.aten.gelu_backward.default]

    def broken(x):
        with compat.no_graph_breaks():
            compat.with_side_effects(torch._dynamo.graph_break)
        return x

    with pytest.raises(Exception, match="graph_break"):
        torch.compile(broken, backend="eager")(torch.ones(1))


@covers("skip_guards_on_defaults")
def test_guards_on_defaults():
    compiled = torch.compile(lambda f, x: f(x), backend="eager", fullgraph=True)
    before = compat.skip_guards_on_defaults(False)
    found = [compiled(lambda x, n=n: x * n, torch.ones(())).item() for n in (1, 2, 3)]
    assert not compat.skip_guards_on_defaults(before) and found == [1, 2, 3]


@covers("OpOverload schema_of destroy_library")
def test_libraries():
    library = torch.library.Library("compat", "FRAGMENT")
    for _ in range(2):
        library.define("op(Tensor x) -> Tensor")
        op = torch.ops.compat.op.default
        assert isinstance(op, compat.OpOverload) and compat.schema_of(op).arguments[0].name == "x"
        compat.destroy_library(library)
        library = torch.library.Library("compat", "FRAGMENT")


@covers("TorchDispatchMode dispatch_modes count_dispatch_modes included_keys")
def test_dispatch_modes():
    usual = compat.included_keys().raw_repr()
    with Mode() as mode:
        assert compat.dispatch_modes() == [mode] and compat.count_dispatch_modes() == 1
        assert compat.included_keys().raw_repr() != usual


@covers("function_modes count_function_modes function_mode_enabled profiler_enabled")
def test_function_modes_and_the_profiler():
    assert not compat.function_mode_enabled() and not compat.profiler_enabled()
    with BaseTorchFunctionMode() as mode:
        assert compat.function_modes() == [mode] and compat.count_function_modes() == 1
        assert compat.function_mode_enabled()
    with torch.autograd.profiler.profile():
        assert compat.profiler_enabled()


@covers("BelowAutograd key_is_excluded ExcludeKey keys_below_autograd any_requires_grad")
def test_autograd_s_keys():
    x = torch.ones(1, requires_grad=True)
    assert compat.any_requires_grad(1, [x]) and not compat.any_requires_grad(x.detach(), None)
    with compat.BelowAutograd():
        assert compat.key_is_excluded(AUTOGRAD) and not (x * 2).requires_grad
        with compat.ExcludeKey(AUTOGRAD, False):
            assert (x * 2).requires_grad
    below = torch._C._dispatch_keys(x) & compat.keys_below_autograd
    assert not below.has(torch.DispatchKey.AutogradCPU) and below.has(torch.DispatchKey.CPU)


@covers("is_zero_tensor is_transform_wrapper transforms_active")
def test_tensors_with_no_memory():
    x, seen = torch.ones(1), []
    assert compat.is_zero_tensor(torch._efficientzerotensor(1)) and not compat.is_zero_tensor(x)
    torch.vmap(
        lambda y: seen.extend([compat.is_transform_wrapper(y), compat.transforms_active()]) or y
    )(x)
    assert seen == [True, True] and not (
        compat.is_transform_wrapper(x) or compat.transforms_active()
    )


@covers("SingleLevelFunction single_level_functions_allowed graph_task_id")
def test_single_level_functions():
    class Twice(compat.SingleLevelFunction):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, d: 2 * d * (compat.graph_task_id() >= 0))

    x = torch.ones((), requires_grad=True)
    with compat.single_level_functions_allowed():
        assert torch._C._functorch.get_single_level_autograd_function_allowed()
        assert torch.autograd.grad(Twice.apply(x), x) == (2,) and compat.graph_task_id() == -1


@covers("in_forward_mode forward_grad_enabled set_forward_grad_enabled")
def test_forward_mode():
    assert compat.forward_grad_enabled() and not compat.in_forward_mode()
    with forward_ad.dual_level(), compat.set_forward_grad_enabled(False):
        assert compat.in_forward_mode() and not compat.forward_grad_enabled()


@covers("top_saved_tensors_hooks pop_saved_tensors_hooks push_saved_tensors_hooks")
def test_saved_tensors_hooks():
    with torch.autograd.graph.saved_tensors_hooks(abs, len):
        assert compat.top_saved_tensors_hooks(True) == (abs, len)
        compat.pop_saved_tensors_hooks()
        assert compat.top_saved_tensors_hooks(True) is None
        compat.push_saved_tensors_hooks(abs, len)


@covers("CheckpointFrame ReentrantCheckpointNode SelectiveSavingMode SelectiveRecomputingMode")
def test_checkpoints():
    assert "recompute_fn" in compat.CheckpointFrame.__init__.__code__.co_names
    out = checkpoint.checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert isinstance(out.grad_fn, compat.ReentrantCheckpointNode)
    saving, recomputing = checkpoint.create_selective_checkpoint_contexts([])
    assert isinstance(saving, compat.SelectiveSavingMode) and saving.storage is recomputing.storage
    assert isinstance(recomputing, compat.SelectiveRecomputingMode)


@covers("version_of")
def test_versions():
    x = torch.ones(1)
    assert compat.version_of(x) < compat.version_of(x.add_(1))


@covers("empty_strided_cpu")
def test_the_allocator():
    x = compat.empty_strided_cpu((2, 3), (1, 4), torch.int8)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 4), torch.int8)


@pytest.mark.gpu
@covers("cuda_device cuda_stream empty_strided_cuda")
def test_cuda():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert compat.cuda_stream(compat.cuda_device()) == stream.cuda_stream
    x = compat.empty_strided_cuda((2, 3), (1, 4), torch.int8)
    assert (x.stride(), x.get_device()) == ((1, 4), torch.cuda.current_device())


@covers("constant_under_compile dynamo_runs_a_node compiler_is_tracing")
def test_dynamo():
    seen = []

    @compat.constant_under_compile
    def constant():
        seen.append((compat.dynamo_runs_a_node(), compat.compiler_is_tracing()))

    @torch.compiler.allow_in_graph
    def node(x):
        return constant() or x + 1

    compiled = torch.compile(lambda x: constant() or node(x), backend="eager", fullgraph=True)
    compiled(torch.ones(1))
    assert seen == [(False, True), (True, True), (False, False)]


@covers("traced_graph activation_memory_budget")
def test_graphs():
    seen = [compat.traced_graph()]
    module = make_fx(lambda x: seen.append(compat.traced_graph()) or x + 1)(torch.ones(1))
    assert seen == [None, module.graph]
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert compat.activation_memory_budget() == 0.5


@covers("register_script_builtin")
def test_script_builtins():
    compat.register_script_builtin(function := lambda x: x, "aten::relu")
    assert torch.jit._builtins._find_builtin(function) == "aten::relu"


@covers("ragged_dim known_lengths")
def test_jagged_tensors():
    lengths = {"min_seqlen": 1, "max_seqlen": 2}
    x = torch.nested.nested_tensor_from_jagged(
        torch.ones(3, 2, 4), torch.tensor([0, 1, 3]), **lengths
    )
    assert compat.known_lengths(x) == lengths and compat.ragged_dim(x.transpose(1, 2)) == 2


@covers("FLASH_OPS")
def test_we_take_every_argument_of_the_flash_ops():
    forward, into, backward, sdpa, sdpa_backward = (
        [x.name for x in getattr(torch.ops.aten, name).default._schema.arguments]
        if hasattr(torch.ops.aten, name)
        else None
        for name in compat.FLASH_OPS
    )

    def ours(function):
        return list(inspect.signature(function).parameters)

    assert forward == ours(aten_flash.forward)[: len(forward)] and into in (None, ["out", *forward])
    assert backward == ours(aten_flash.backward)[: len(backward)]
    assert sdpa == ours(aten_flash.sdpa_forward)
    assert sdpa_backward == [*backward[:12], "philox_seed", "philox_offset", "scale"]


@covers("functional_collectives OP_AGNOSTIC_MODULES")
def test_modules():
    used = "all_reduce", "all_to_all_single", "broadcast", "wait_tensor"
    assert all(callable(getattr(compat.functional_collectives(), name)) for name in used)
    assert all(importlib.util.find_spec(name.rstrip(".")) for name in compat.OP_AGNOSTIC_MODULES)


@covers("ModuleWithFixedBuffers")
def test_fixed_buffers():
    module = compat.ModuleWithFixedBuffers()
    module.scale, module.inner = torch.nn.Buffer(torch.ones(1)), torch.nn.BatchNorm1d(1)
    module.to("meta", torch.float16)
    assert module.scale.is_meta and module.scale.dtype == torch.float32
    assert module.inner.running_mean.dtype == torch.float16


def test_every_name_has_a_test():
    offered = {
        n for n, x in vars(compat).items() if n[0] != "_" and not isinstance(x, types.ModuleType)
    }
    assert offered - {"Any", "Callable", "ModuleType", "TypeVar"} == TESTED


def names_in(tree):
    """Of imports, and of attributes other than those of `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for name in [getattr(node, "module", None) or "", *(x.name for x in node.names)]:
                yield from name.split(".")


def test_no_other_module_uses_one():
    others = {"_asdict", "_field_defaults", "_fields", "_getframe", "_replace"}  # Python's
    # Those of transformers.
    others |= {"_attn_implementation", "_preprocess_mask_arguments", "_apply_gate"}
    others |= {"_apply_post_expert_norm", "_infer_max_block_table_length"}
    for path in (ROOT / "torch_vidrial").rglob("*.py"):
        tree = ast.parse(path.read_text())
        own = {"_launcher", "_torch_compat"} | {
            x.name if isinstance(x, ast.FunctionDef) else x.attr
            for x in ast.walk(tree)
            if isinstance(x, ast.FunctionDef)
            or (isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store))
        }
        private = {x for x in names_in(tree) if x.startswith("_") and not x.endswith("__")}
        assert path.name == "_torch_compat.py" or private <= own | others, path
