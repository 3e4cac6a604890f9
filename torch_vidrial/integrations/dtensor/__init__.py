"""Our ops on DTensors. Importing DTensor is slow, so the rules wait until someone else has."""

from types import ModuleType
from typing import Any

import torch

from torch_vidrial import imports
from torch_vidrial.integrations.dtensor.rules import RULES
from torch_vidrial.tuning import registration


def _run(op: torch._ops.OpOverload, *inputs: Any) -> Any:
    from torch_vidrial.integrations.dtensor import execution

    return execution.run(op, inputs)


def _register(module: ModuleType) -> None:
    for op in RULES:
        registration.hand_over(op, module.DTensor, _run)


def install() -> None:
    imports.when_imported("torch.distributed.tensor", _register)
