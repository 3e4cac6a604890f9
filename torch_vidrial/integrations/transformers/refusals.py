"""What the back end cannot honour raises, and is never dropped."""

from typing import Any

from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from torch_vidrial import _torch_compat
from torch_vidrial.integrations.transformers import models

NAME = "vidrial"
_UNSUPPORTED = {
    # Sparse models may fold these into the mask only for "eager" and "sdpa".
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "head_mask": "a mask on the heads",
}


def refusal(what: str) -> ValueError:
    return ValueError(f'attn_implementation="{NAME}" does not support {what}: use "eager"')


def refuse_if(condition: Tensor, what: str) -> None:
    """In a graph, where the host cannot read `condition`, the device asserts instead."""
    if is_tracing(condition):
        _torch_compat.assert_async(
            ~condition, f'attn_implementation="{NAME}" does not support {what}'
        )
    elif condition:
        raise refusal(what)


def check_options(module: nn.Module, options: dict[str, Any]) -> None:
    """`options` has no None. It may hold anything else that the model was called with."""
    if options.get("output_attentions"):
        raise refusal("output_attentions=True, since it never forms the weights")
    read_by_eager = models.further_eager_arguments(type(module))
    for name in options:
        if name in _UNSUPPORTED:
            raise refusal(f"{_UNSUPPORTED[name]} through `{name}`")
        if name in read_by_eager:
            raise refusal(f"`{name}`, which the eager attention of {type(module).__name__} reads")
