"""Runs a Llama-style transformer over a text file, with PyTorch's attention and with ours.

The model reads bytes and has seeded random weights, so nothing is downloaded.
"""

import argparse
import pydoc_data.topics
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_vidrial as tv
from torch_vidrial.cli import main as command_line

Attention = Callable[..., Tensor]


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    key_heads: int
    head_size: int

    @property
    def width(self) -> int:
        return self.heads * self.head_size


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class SelfAttention(nn.Module):
    def __init__(self, size: Size, attention: Attention) -> None:
        super().__init__()
        self.head_counts, self.attention = [size.heads, size.key_heads, size.key_heads], attention
        self.qkv = linear(size.width, sum(self.head_counts) * size.head_size)
        self.merge = linear(size.width, size.width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (sum(self.head_counts), -1)).transpose(1, 2)
        q, k, v = heads.split(self.head_counts, 1)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        mixed = self.attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.merge(mixed.transpose(1, 2).flatten(2))


MakeMixer = Callable[[Size], nn.Module]  # makes the layer through which tokens see each other
ATTENTIONS: dict[str, MakeMixer] = {
    "PyTorch attention": partial(SelfAttention, attention=F.scaled_dot_product_attention),
    "vidrial attention": partial(SelfAttention, attention=tv.scaled_dot_product_attention),
}


class Block(nn.Module):
    def __init__(self, size: Size, make_mixer: MakeMixer) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(size.width, eps=1e-6, elementwise_affine=False)
        self.mixer = make_mixer(size)
        self.up, self.down = linear(size.width, 6 * size.width), linear(3 * size.width, size.width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.mixer(self.norm(x), cos, sin)
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Transformer(nn.Module):
    def __init__(self, size: Size, make_mixer: MakeMixer) -> None:
        super().__init__()
        self.size = size
        self.embedding = nn.Embedding(256, size.width)
        nn.init.normal_(self.embedding.weight, std=0.02)  # small, so that attention matters
        self.blocks = nn.ModuleList(Block(size, make_mixer) for _ in range(size.layers))
        self.head = nn.Sequential(nn.RMSNorm(size.width, eps=1e-6), linear(size.width, 256))

    def forward(self, tokens: Tensor, start: Tensor | int = 0) -> Tensor:
        """`start` is the position of the first token."""
        x = self.embedding(tokens)
        speeds = 10_000 ** -torch.linspace(0, 1, self.size.head_size // 2, device=x.device)
        angles = (start + torch.arange(tokens.shape[1], device=x.device))[:, None] * speeds
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(x).float()


def seeded(size: Size, make_mixer: MakeMixer) -> Transformer:
    """Mixers with the same parameters give models with the same weights."""
    torch.manual_seed(0)
    return Transformer(size, make_mixer)


def milliseconds(run: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    run()[0, 0, 0].item()  # waits for the GPU
    return 1e3 * (time.perf_counter() - start)


def add_file_argument(parser: argparse.ArgumentParser) -> None:
    manual = Path(pydoc_data.topics.__file__)
    parser.add_argument(
        "file", type=Path, nargs="?", default=manual, help="default: Python's manual"
    )


def read(file: Path, parser: argparse.ArgumentParser) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        parser.error(f"{file} cannot be read: {error.strerror}")


@torch.no_grad()
def main() -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    add_file_argument(parser)
    parser.add_argument("--context", type=int, default=32768 if on_gpu else 256, help="in bytes")
    options = parser.parse_args()
    text = read(options.file, parser)[: max(options.context, 0)]
    if not text:
        parser.error("the file is empty, or --context is not positive")

    device = "cuda" if on_gpu else "cpu"
    tokens = torch.tensor([list(text)], device=device)
    size = Size(layers=4, heads=8, key_heads=2, head_size=128)
    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    source = f"{len(text):,} bytes of {options.file.name}"
    print(f"{size.layers} layers in bfloat16 over {source}, on {where}")

    runs = {
        name: partial(seeded(size, make_mixer).to(device, torch.bfloat16), tokens)
        for name, make_mixer in ATTENTIONS.items()
    }
    theirs, ours = (run() for run in runs.values())
    difference = ((ours - theirs).norm() / theirs.norm()).item()
    same = (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    print(f"agreement: logits differ by {difference:.2%}; {same:.1%} of the predictions are equal")

    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(20 if on_gpu else 2):
        for name in sorted(runs, reverse=bool(turn % 2)):
            times[name].append(milliseconds(runs[name]))
    for name, samples in times.items():
        print(f"{name}: {statistics.median(samples):.1f} ms for the whole model")

    if not on_gpu:
        print(
            "\nThere is no GPU, so vidrial ran its PyTorch reference. On Hopper it would run this:"
        )
        call = f"batch=1 heads={size.heads} length={len(text)} head_size={size.head_size}"
        if command_line(["explain", "attention", *call.split(), "causal=true", "--brief"]):
            return 1
    return 0 if difference < 0.05 else 1


if __name__ == "__main__":
    sys.exit(main())
