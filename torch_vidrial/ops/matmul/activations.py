"""The dual product's named activations.

Tracing them would add seconds to a first call, so their graphs are shipped. After changing one, run
`python -c "from torch_vidrial.ops.matmul import activations; activations.regenerate()"`.
"""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial import tracing
from torch_vidrial.tracing import Traced

_GRAPHS = Path(__file__).with_suffix(".json")


def _gelu_tanh(x: Tensor) -> Tensor:
    """(1 + tanh(y)) / 2 is the logistic function of 2 y, which keeps its small values exact."""
    linear = math.sqrt(8 / math.pi)
    square = (0.044715 * linear * x * x).clamp(max=1e4)  # so that no derivative is 0 times inf
    return x * torch.sigmoid((linear + square) * x)


FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * torch.sigmoid(x),
    "gelu": F.gelu,
    "gelu_tanh": _gelu_tanh,
}
NAMES = tuple(FUNCTIONS)  # tuning records hold their places


@functools.cache
def traced(name: str) -> Traced:
    text, reals = json.loads(_GRAPHS.read_text())[name]
    return Traced(json.dumps(text), [], [], reals)


def trace(name: str) -> Traced:
    found: Traced = tracing.trace(FUNCTIONS[name], "activation", "f", torch.float32, torch.empty(0))
    return found


def regenerate() -> None:
    fresh = {name: trace(name) for name in NAMES}
    lines = (f'"{name}": [{x.text}, {list(x.reals)}]' for name, x in fresh.items())
    _GRAPHS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
