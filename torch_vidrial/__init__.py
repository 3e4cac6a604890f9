"""CUDA kernels derived from CuTe layouts, compiled just in time and tuned from Python."""

import importlib
from typing import TYPE_CHECKING

from torch_vidrial import flash_attn as flash_attn
from torch_vidrial import nn, nvfp4, testing
from torch_vidrial.integrations import aten_flash as _aten_flash
from torch_vidrial.integrations.patch import patch_conv, patch_sdpa
from torch_vidrial.integrations.report import report
from torch_vidrial.jit import CompileError, EmulatorError, Target, emulate
from torch_vidrial.jit.call import Call
from torch_vidrial.ops.attention.api import attention, varlen_attention
from torch_vidrial.ops.attention.sdpa import scaled_dot_product_attention
from torch_vidrial.ops.causal_conv1d.api import causal_conv1d, causal_conv1d_update
from torch_vidrial.ops.conv.api import conv1d, conv2d, conv3d
from torch_vidrial.ops.flex_attention.api import ScoreMod, flex_attention
from torch_vidrial.ops.matmul.api import dual_matmul, grouped_matmul, matmul
from torch_vidrial.ops.retention.api import (
    power_retention,
    power_retention_state,
    power_retention_step,
)
from torch_vidrial.runtime.fallback import FallbackError, FallbackWarning
from torch_vidrial.runtime.gradient import Gradient, KernelGradient
from torch_vidrial.runtime.kernel import Kernel
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role
from torch_vidrial.runtime.short_form import kernel
from torch_vidrial.tracing import TraceError
from torch_vidrial.tuning.autotune import TuningWarning, autotune
from torch_vidrial.tuning.records import RecordWarning
from torch_vidrial.tuning.space import choices

if TYPE_CHECKING:
    from torch_vidrial import distributed as distributed
else:

    def __getattr__(name: str) -> object:
        """`tv.distributed` loads at first use, since it imports much of PyTorch."""
        if name == "distributed":
            return importlib.import_module("torch_vidrial.distributed")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_aten_flash.register()

__version__ = "0.1.0"

__all__ = [
    "Call",
    "CompileError",
    "EmulatorError",
    "FallbackError",
    "FallbackWarning",
    "Gradient",
    "Kernel",
    "KernelGradient",
    "Op",
    "RecordWarning",
    "Role",
    "ScoreMod",
    "Target",
    "TraceError",
    "TuningWarning",
    "attention",
    "autotune",
    "causal_conv1d",
    "causal_conv1d_update",
    "choices",
    "conv1d",
    "conv2d",
    "conv3d",
    "dual_matmul",
    "emulate",
    "flex_attention",
    "grouped_matmul",
    "kernel",
    "matmul",
    "nn",
    "nvfp4",
    "patch_conv",
    "patch_sdpa",
    "power_retention",
    "power_retention_state",
    "power_retention_step",
    "report",
    "scaled_dot_product_attention",
    "testing",
    "varlen_attention",
]
