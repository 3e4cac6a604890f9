"""How each op may be split among ranks. A rule covers the op's gradients too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.attention import checks as attention_checks
from torch_vidrial.ops.attention.forward import forward
from torch_vidrial.ops.attention.options import Options
from torch_vidrial.ops.matmul.dual import dual
from torch_vidrial.ops.matmul.dual_gradients import of_products
from torch_vidrial.ops.matmul.grouped import grouped
from torch_vidrial.ops.matmul.product import product
from torch_vidrial.ops.nvfp4.product import product as nvfp4_product
from torch_vidrial.ops.retention import checks as retention_checks
from torch_vidrial.ops.retention import library
from torch_vidrial.ops.retention.step import step


@dataclass(frozen=True)
class Rule:
    """As in einsum, a letter names a dimension that may be split. A dash stays whole.

    An input that lacks the split letter is replicated, and has a partial gradient. A result that
    lacks it is a partial sum. Letters past a tensor's last dimension are ignored.
    """

    inputs: Mapping[str, str]
    results: Sequence[str]
    shared: Sequence[str] = ()
    """Inputs of which several ranks may use one slice, such as a key head or a broadcast batch."""
    live_sizes: Mapping[str, str] = field(default_factory=dict)
    """Inputs that count along a letter, and so lose what lies before a rank's part."""
    seeds: str | None = None
    """The input that seeds dropout, which is keyed on the letter h."""


def _attention(q: Tensor, k: Tensor, v: Tensor, **rest: Any) -> Rule:
    options = Options(**{name: rest[name] for name in Options._fields})
    sizes = attention_checks.check_tensors(q, k, v, options.page_table)
    attention_checks.check_options(options, q, sizes[:4])
    batch = "b" if options.q_offsets is None else "-"
    queries = batch + "h"
    keys = queries if options.page_table is None else "-h"
    inputs = {"q": queries, "k": keys, "v": keys, "mask": queries, "sinks": "h"}
    inputs |= dict.fromkeys(("seeds", "q_lengths", "kv_lengths", "page_table"), batch)
    return Rule(inputs, [queries] * 4, shared=("k", "v", "mask"), seeds="seeds")


_TOKENS = dict.fromkeys(("q", "k", "v", "log_g"), "b-h")


def _retention(for_backward: bool, **inputs: Any) -> Rule:
    retention_checks.check_call(**inputs)
    return Rule(_TOKENS | {"initial_state": "bh"}, ["b-h", "bh", "b-h", "bh"])


def _step(**inputs: Any) -> Rule:
    retention_checks.check_step(**inputs)
    return Rule(_TOKENS | {"state": "bh"}, ["b-h"])


def _matmul(a: Tensor, **rest: Any) -> Rule:
    batch = "b" * (a.dim() - 2)
    inputs = {"a": batch + "mk", "b": batch + "kn", "m": batch, "n": batch, "k": batch}
    return Rule(inputs, [batch + "mn"], live_sizes={"m": "m", "n": "n", "k": "k"})


def _grouped(a: Tensor, b: Tensor, offs: Tensor) -> Rule:
    """The dimension that `offs` divides stays whole, and so do the groups."""
    forms = {(2, 3): "-k -kn -n", (3, 2): "-mk k- m-", (2, 2): "m- -n -mn"}
    of_a, of_b, result = forms[a.dim(), b.dim()].split()
    return Rule({"a": of_a, "b": of_b}, [result])


# Each function gets all the op's arguments by name, with their global shapes.
RULES: dict[torch._ops.OpOverload, Callable[..., Rule]] = {
    forward.op: _attention,
    library.op: _retention,
    step.op: _step,
    product.op: _matmul,
    grouped.op: _grouped,
    # The activation needs whole sums.
    dual.op: lambda **_: Rule({"a": "m-", "b_gate": "-n", "b_up": "-n"}, ["mn", "-mn"]),
    of_products.op: lambda **_: Rule({"d_out": "mn", "products": "-mn"}, ["-mn"]),
    nvfp4_product.op: lambda **_: Rule({"a": "mk", "codes": "nk", "scales": "nk"}, ["mn"]),
}
