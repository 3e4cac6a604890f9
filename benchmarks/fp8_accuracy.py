"""The error of FP8 attention, beside that of FP8 with one scale a tensor, and of bfloat16.

The inputs are made up, or are those of a pretrained language model, whose perplexity follows.
"""

import argparse
import math
import os
import statistics
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from tabulate import tabulate
from torch import Tensor

import torch_vidrial as tv
from torch_vidrial.ops.attention import reference
from torch_vidrial.ops.attention.kernels import fp8
from torch_vidrial.ops.attention.params import Params

Attend = Callable[[Tensor, Tensor, Tensor, bool], Any]
CONTENDERS: dict[str, Attend] = {
    "bfloat16": lambda q, k, v, causal: tv.attention(q, k, v, causal=causal),
    'precision="fp8"': lambda q, k, v, causal: tv.attention(
        q, k, v, causal=causal, precision="fp8"
    ),
    "one scale a tensor": lambda q, k, v, causal: fp8.per_tensor(Params(q, k, v, causal))[0],
}


def errors(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> list[float]:
    """Of the output's norm."""
    exact = reference.results(Params(q.double(), k.double(), v.double(), causal))[0]
    return [
        ((f(q, k, v, causal) - exact).norm() / exact.norm()).item() for f in CONTENDERS.values()
    ]


def made_up() -> Iterator[list[Any]]:
    def row(name: str, keys: int, of_q: list[int], of_k: list[int], offset: float) -> list[Any]:
        q, k, v = (torch.randn(1, 4, n, 128, device="cuda") for n in (1024, keys, keys))
        q[..., of_q] *= 12
        k[..., of_k] *= 12
        k += offset * torch.randn(128, device="cuda")
        return [f"{name}, {keys} keys", *errors(q.bfloat16(), k.bfloat16(), v.bfloat16())]

    for keys in 1024, 16384, 131072:
        yield row("Gaussian", keys, [], [], 0)
    yield row("outliers in k", 16384, [], [3, 70], 0)
    yield row("outliers in q and k, in the same channels", 16384, [3, 70], [3, 70], 0)
    yield row("outliers in q and k, in other channels", 16384, [9, 100], [3, 70], 0)
    yield row("offset keys", 16384, [], [], 6)
    for keys in 1024, 16384, 131072:
        yield row("outliers in k, and an offset", keys, [], [3, 70], 6)


def perplexity(model: Any, windows: Tensor, attend: Attend) -> float:
    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> Any:
        return attend(q, k, v, True).transpose(1, 2), None

    transformers.AttentionInterface.register("contender", attention)
    model.set_attn_implementation("contender")
    return math.exp(statistics.mean(model(x[None], labels=x[None]).loss.item() for x in windows))


def of_model(name: str, length: int, count: int) -> None:
    """The text is the reference manual that comes with Python."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode("\n".join(topics.values()))
    windows = torch.tensor(tokens, device="cuda").unfold(0, length, length)[:count]
    layers: list[list[float]] = []

    def measure(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        layers.append(errors(q, k, v, causal))
        return CONTENDERS["bfloat16"](q, k, v, causal)

    perplexity(model.cuda(), windows[:1], measure)
    rows = [
        [f"{f.__name__} layer", *map(f, zip(*layers, strict=True))]
        for f in (statistics.median, max)
    ]
    print(tabulate(rows, [name, *CONTENDERS], "github", floatfmt=".2%"), end="\n\n")
    row = ["perplexity", *(perplexity(model, windows, f) for f in CONTENDERS.values())]
    print(
        tabulate(
            [row], [f"{len(windows)} x {length} tokens", *CONTENDERS], "github", floatfmt=".4f"
        )
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--windows", type=int, default=8)
    options = parser.parse_args()
    if not torch.cuda.is_available() or fp8.forward.device_gap(0):
        parser.error("FP8 attention needs a Hopper GPU")
    os.environ["TORCH_VIDRIAL_ALWAYS_FP8"] = "1"
    torch.manual_seed(0)
    print(tabulate(made_up(), ["inputs", *CONTENDERS], "github", floatfmt=".2%"), end="\n\n")
    of_model(options.model, options.length, options.windows)


if __name__ == "__main__":
    main()
