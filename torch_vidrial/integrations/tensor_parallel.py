"""What tv.nn's layers need once PyTorch's tensor parallelism has split their projections."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_vidrial.runtime.dtensor.execution import replicated


def log_gates(logits: Tensor, bias: Tensor, weight: DTensor) -> Tensor:
    """`logsigmoid(logits + bias)`, where `weight` has given a DTensor or only its local part."""
    spread = replicated(bias, weight.device_mesh)
    if isinstance(logits, DTensor):  # which has no rule for the gradient of logsigmoid
        return -torch.logaddexp(torch.zeros_like(logits), -(logits + spread))
    if logits.shape[-1] == bias.shape[0]:
        return F.logsigmoid(logits + spread.full_tensor())
    return F.logsigmoid(logits + spread.redistribute(placements=weight.placements).to_local())
