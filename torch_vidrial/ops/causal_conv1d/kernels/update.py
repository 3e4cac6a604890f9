"""The decode step, csrc/vidrial/causal_conv1d/update.cuh."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.built_in import example_of, kernel
from torch_vidrial.ops.causal_conv1d import reference
from torch_vidrial.ops.causal_conv1d.kernels import cases
from torch_vidrial.ops.causal_conv1d.params import UpdateParams, new_like


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    state_dtype: torch.dtype
    weight_dtype: torch.dtype
    width: int
    silu: bool


@kernel(
    "_causal_conv1d_update",
    "causal_conv1d/update.cuh",
    "causal_conv1d::Update",
    mutates=("conv_state",),
    reference=reference.update,
    example=example_of(cases.update_params),
)
def update(p: UpdateParams) -> Call[Tensor]:
    x, state, weight, bias, activation, cache_seqlens, indices = p
    out, threads = new_like(x), x.shape[0] * x.shape[1]
    if x.numel() == 0:
        return Call(out)
    spec = Spec(x.dtype, state.dtype, weight.dtype, weight.shape[1], activation is not None)
    arguments = x, state, weight, bias, cache_seqlens, indices, out
    return Call(out, spec, arguments, lambda tuning, gpu: -(-threads // 128))
