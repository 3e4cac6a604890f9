"""Holds a planned call to the parameters of the kernel's `run`, as a launch would, with no GPU."""

from typing import Any

import numpy as np
import torch

from torch_vidrial import jit
from torch_vidrial.cli.naming import UsageError
from torch_vidrial.jit.launch import Parameter


def _wanted(facts: dict[str, Any]) -> str:
    if facts["kind"] == "number":
        return f"a number that fits {facts['dtype']}"
    dtype = "int32 or int64" if facts["kind"] == "integers" else facts["dtype"]
    text = f"a {facts['rank']}-d tensor of {dtype}"
    vector = facts.get("vector", 1)
    return text + f" whose last size is a multiple of {vector}" * (vector > 1)


def _given(x: Any) -> str:
    if not isinstance(x, torch.Tensor):
        return repr(x)
    return f"a tensor of {str(x.dtype).removeprefix('torch.')} with shape {tuple(x.shape)}"


def _fits(x: Any, parameter: Parameter, facts: dict[str, Any]) -> bool:
    # The launcher converts NumPy's numbers, and subclasses such as an IntEnum.
    x = x.item() if isinstance(x, np.generic) else x
    x = int(x) if isinstance(x, int) and not isinstance(x, bool) else x
    if not parameter.takes(x):
        return False
    if isinstance(x, torch.Tensor):
        return x.numel() == 0 or x.shape[-1] % facts.get("vector", 1) == 0
    if facts["kind"] == "number" and facts["dtype"].startswith("int"):
        limits = torch.iinfo(getattr(torch, facts["dtype"]))
        return bool(limits.min <= x <= limits.max)
    return True


def check_arguments(name: str, binary: jit.Binary, arguments: tuple[Any, ...]) -> None:
    parameters = binary.facts["parameters"]
    if len(arguments) != len(parameters):
        listed = "".join(f"\n  {i}: {_wanted(each)}" for i, each in enumerate(parameters))
        raise UsageError(
            f"the plan of {name} passes {len(arguments)} arguments, "
            f"but its run takes {len(parameters)}:{listed}"
        )
    for position, (x, facts) in enumerate(zip(arguments, parameters, strict=True)):
        label = f"argument {position} of {name}"
        try:
            parameter = Parameter(label, facts)
        except TypeError as error:  # a type of number that no launch can pass
            raise UsageError(str(error)) from None
        if not _fits(x, parameter, facts):
            raise UsageError(f"{label} must be {_wanted(facts)}, but the plan passes {_given(x)}")
