"""Every private name of PyTorch that the package uses. tests/runtime/test_torch_compat.py has a
test for each, so a new release of PyTorch that moves one fails there.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch._functorch import config as functorch_config
from torch._functorch import utils as functorch_utils
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, checkpoint

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])

# Ops. SDPA's public name may hold our patch, or another library's.
sdpa = _C._nn.scaled_dot_product_attention
native_multi_head_attention = torch._native_multi_head_attention
transformer_encoder_layer = torch._transformer_encoder_layer_fwd
assert_async = torch._assert_async
FLASH_OPS = (  # of aten. PyTorch 2.11 lacks the second.
    "_flash_attention_forward",
    "_flash_attention_forward_no_dropout_inplace",
    "_flash_attention_backward",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
)

# Behind torch.backends.cuda.matmul.fp32_precision, which takes five times as long. The older
# getters raise once a program has mixed the APIs.
fp32_precision = _C._get_fp32_precision_getter

# The dispatcher.
OpOverload = torch._ops.OpOverload
TorchDispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
function_modes = torch.overrides._get_current_function_mode_stack
count_dispatch_modes = _C._len_torch_dispatch_stack
count_function_modes = _C._len_torch_function_stack
function_mode_enabled = _C._is_torch_function_mode_enabled
profiler_enabled = torch.autograd._profiler_enabled
included_keys = _C._dispatch_tls_local_include_set
key_is_excluded = _C._dispatch_tls_is_dispatch_key_excluded
ExcludeKey = _C._SetExcludeDispatchKeyGuard
BelowAutograd = _C._AutoDispatchBelowAutograd
keys_below_autograd = _C._after_autograd_keyset
is_zero_tensor = torch.Tensor._is_zerotensor
destroy_library = torch.library.Library._destroy

# The modes, tensor subclasses and hooks of these modules treat our ops like any other.
OP_AGNOSTIC_MODULES = tuple(
    f"torch.{name}."
    for name in (
        *("_dynamo", "_export", "_functorch", "_higher_order_ops", "_subclasses", "autograd.graph"),
        *(
            "distributed._functional_collectives",
            "export",
            "fx.experimental.proxy_tensor",
            "nested",
        ),
        *("nn.attention.bias", "utils._device", "utils.checkpoint"),
    )
)

# Autograd and torch.func.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
single_level_functions_allowed = functorch_utils.enable_single_level_autograd_function
transforms_active = _C._are_functorch_transforms_active
is_transform_wrapper = _C._functorch.is_functorch_wrapped_tensor
any_requires_grad = _C._any_requires_grad
graph_task_id = _C._current_graph_task_id
forward_grad_enabled = _C._is_fwd_grad_enabled
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled
top_saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks
pop_saved_tensors_hooks = _C._autograd._pop_saved_tensors_default_hooks
push_saved_tensors_hooks = _C._autograd._push_saved_tensors_default_hooks

# Activation checkpoints.
CheckpointFrame: Any = getattr(checkpoint, "_CheckpointFrame", None)
ReentrantCheckpointNode: Any = vars(checkpoint.CheckpointFunction)["_backward_cls"]
SelectiveSavingMode: Any = checkpoint._CachingTorchDispatchMode
SelectiveRecomputingMode: Any = checkpoint._CachedTorchDispatchMode

# A build with no CUDA lacks the first two. Inductor's allocator takes half the usual time.
cuda_device: Any = getattr(_C, "_cuda_getDevice", None)
cuda_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
empty_strided_cuda = _C._dynamo.guards._empty_strided_cuda
empty_strided_cpu = _C._dynamo.guards._empty_strided_cpu


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def version_of(x: torch.Tensor) -> int:
    """It rises with each update in place."""
    return x._version


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def constant_under_compile(function: _F) -> _F:
    """As torch.compiler.assume_constant_result, less the second that it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_under_compile
def skip_guards_on_defaults(skip: bool) -> bool:
    """Returns the setting before. With it on, PyTorch 2.11 misses a function's new defaults."""
    config: Any = torch._dynamo.config
    before = getattr(config, "skip_guards_on_constant_func_defaults", False)
    if before != skip:
        config.skip_guards_on_constant_func_defaults = skip
    return bool(before)


def dynamo_runs_a_node() -> bool:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and utils.get_current_node() is not None


def compiler_is_tracing() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def traced_graph() -> torch.fx.Graph | None:
    """The one that make_fx is recording."""
    proxy = _C._TorchDispatchModeKey.PROXY
    modes: list[Any] = [m for m in dispatch_modes() if getattr(m, "_mode_key", None) == proxy]
    return modes[0].tracer.graph if modes else None


def decompositions() -> dict[Any, Callable[..., Any]]:
    """From aten's ops to those of torch._prims."""
    importlib.import_module("torch._refs.nn.functional")
    return importlib.import_module("torch._decomp").decomposition_table


def prepare_to_trace_on_a_thread() -> None:
    """With no GPU, tracing installs a device guard that lives only as long as its first thread."""
    if not torch.cuda.is_available():
        _C._ensureCUDADeviceGuardSet()


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Dynamo then lets it enter a mode, even within a checkpoint."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
        function, *args
    )


def no_graph_breaks() -> Any:
    """A context, within code that Dynamo is tracing."""
    return torch._dynamo.error_on_graph_break(True)


def activation_memory_budget() -> float:
    return functorch_config.activation_memory_budget


def register_script_builtin(function: Callable[..., Any], op: str) -> None:
    torch.jit._builtins._register_builtin(function, op)


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def known_lengths(jagged: Any) -> dict[str, Any]:
    """As `nested_tensor_from_jagged` takes them."""
    return {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}


def functional_collectives() -> ModuleType:
    return importlib.import_module("torch.distributed._functional_collectives")


class ModuleWithFixedBuffers(torch.nn.Module):
    """Its buffers follow it to another device, but keep their dtypes."""

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        own = {id(x) for x in self.buffers(recurse=False)}

        def without_casts(x: torch.Tensor) -> Any:
            changed = fn(x)
            return x.to(changed.device) if id(x) in own and changed.dtype != x.dtype else changed

        return super()._apply(without_casts, recurse)
