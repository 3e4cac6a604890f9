"""Races a Llama-style model on our attention and PyTorch's: a training step, and graph decode."""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness.machine import prepare
from ops.attention.peers import OURS
from tabulate import tabulate
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_vidrial as tv
from torch_vidrial.tuning.timing import Race

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from transformer import SelfAttention, Size, Transformer

SIZE = Size(layers=4, heads=32, key_heads=8, head_size=128)
TRAINING_TOKENS, CAPACITY = 8192, 32768
DECODE_CASES = ((1, 4096), (1, 32768), (8, 4096))  # the batch, and the live keys
_LARGEST_DIFFERENCE = 0.05


def _on_cudnn(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, **options)


SDPA: dict[str, Callable[..., Tensor]] = {
    OURS: tv.scaled_dot_product_attention,
    "PyTorch": F.scaled_dot_product_attention,
    "PyTorch on cuDNN": _on_cudnn,
}


def _use(model: Transformer, attentions: list[Callable[..., Tensor]]) -> None:
    mixers = [module for module in model.modules() if isinstance(module, SelfAttention)]
    for mixer, attention in zip(mixers, attentions, strict=True):
        mixer.attention = attention


def _race(
    check: Callable[[str], Tensor], step: Callable[[str], object], rounds: int
) -> dict[str, float]:
    """Microseconds a step, if all the contenders agree on what `check` gives."""
    results = {name: check(name).float() for name in SDPA}
    for name, result in results.items():
        difference = (result - results["PyTorch"]).norm() / results["PyTorch"].norm()
        if not difference < _LARGEST_DIFFERENCE:
            raise AssertionError(f"{name} differs from PyTorch by {difference:.1%}")
    track: Race[str] = Race(sample_milliseconds=20)
    for name in SDPA:
        track.enter(name, partial(step, name))
    return dict(track.run(list(SDPA), rounds))


def training(model: Transformer, rounds: int) -> dict[str, float]:
    tokens = torch.randint(256, (1, TRAINING_TOKENS + 1), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=True)

    def first_gradient(name: str) -> Tensor:
        _use(model, [SDPA[name]] * SIZE.layers)
        optimizer.zero_grad()
        F.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:]).backward()
        assert model.embedding.weight.grad is not None
        return model.embedding.weight.grad

    def step(name: str) -> None:
        first_gradient(name)
        optimizer.step()
        optimizer.zero_grad()

    return _race(first_gradient, step, rounds)


@torch.no_grad()
def decode(model: Transformer, batch: int, live: int, rounds: int) -> dict[str, float]:
    """One graph serves every length, so PyTorch gets a mask and we get the lengths."""
    shape = (SIZE.layers, 2, batch, SIZE.key_heads, CAPACITY, SIZE.head_size)
    caches = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    tokens = torch.randint(256, (batch, 1), device="cuda")
    position, slots = torch.tensor([live - 1], device="cuda"), torch.arange(CAPACITY, device="cuda")

    def step(name: str) -> Tensor:
        sizes = (position + 1).expand(batch) if name == OURS else slots[None] <= position

        def attend(cache: Tensor, q: Tensor, k: Tensor, v: Tensor, **_: bool) -> Tensor:
            k, v = cache[0].index_copy_(2, position, k), cache[1].index_copy_(2, position, v)
            out = (
                tv.attention(q, k, v, kv_lengths=sizes)
                if name == OURS
                else SDPA[name](q, k, v, attn_mask=sizes, enable_gqa=True)
            )
            assert isinstance(out, Tensor)
            return out

        _use(model, [partial(attend, cache) for cache in caches])
        logits: Tensor = model(tokens, position)
        return logits

    return _race(step, step, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be positive")
    machine = prepare(parser, options.out)
    with torch.device("cuda"):
        model = Transformer(SIZE, partial(SelfAttention, attention=SDPA[OURS])).bfloat16()
    times = {
        f"decode, b{batch} live{live}": decode(model, batch, live, options.rounds)
        for batch, live in DECODE_CASES
    }
    times[f"training, {TRAINING_TOKENS} tokens"] = training(model, options.rounds)

    peers = [name for name in SDPA if name != OURS]
    lines = [
        [case, found[OURS] / 1e3, *(found[peer] / found[OURS] for peer in peers)]
        for case, found in times.items()
    ]
    table = tabulate(lines, ["step", "ms", *(f"x {p}" for p in peers)], "github", floatfmt=".2f")
    text = f"{', '.join(machine.values())}\n\n{table}\n"
    results = {"machine": machine, "microseconds": times}
    (options.out / "models.json").write_text(json.dumps(results, indent=1))
    (options.out / "models.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
