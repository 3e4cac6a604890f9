"""Decodes an image with a VAE of Stable Diffusion's shape, in stock PyTorch and under both patches.

The decoder is plain torch.nn with random weights. The patches decide as they do for a user, so
a call on which we are not known to win stays with PyTorch. `tv.report()` lists those.
"""

import contextlib
import copy
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from harness.contest import Contest, Row
from harness.tables import Table, main
from ops.attention.peers import OURS
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import torch_vidrial as tv
from torch_vidrial.integrations.patch import Patch
from torch_vidrial.tuning.accuracy import Bound

WIDTHS = 512, 512, 256, 128


def _layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.GroupNorm(32, inputs, 1e-6), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(_layer(inputs, outputs), _layer(outputs, outputs))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.shortcut(x) + self.layers(x)
        return out


class Attention(nn.Module):
    """One head, over all the pixels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width, 1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x).flatten(2).mT[:, None]).chunk(3, -1)
        mixed: Tensor = self.out(F.scaled_dot_product_attention(q, k, v))
        return x + mixed[:, 0].mT.unflatten(2, x.shape[2:])


def decoder(widths: tuple[int, ...] = WIDTHS) -> nn.Module:
    width = widths[0]
    layers: list[nn.Module] = [nn.Conv2d(4, 4, 1), nn.Conv2d(4, width, 3, padding=1)]
    layers += [Residual(width, width), Attention(width), Residual(width, width)]
    for level, outputs in enumerate(widths):
        if level:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)]
        layers += [Residual(inputs, outputs) for inputs in (width, outputs, outputs)]
        width = outputs
    return nn.Sequential(*layers, _layer(width, 3))


class Shape(NamedTuple):
    size: int
    memory_format: torch.memory_format


def _under(patches: list[Callable[[], Patch]], model: nn.Module, latents: Tensor) -> Tensor:
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch())
        image: Tensor = model(latents)
    return image


@torch.no_grad()
def row(shape: Shape, contest: Contest) -> Row:
    os.environ["TORCH_VIDRIAL_STRICT"] = "0"
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, latents = decoder().bfloat16(), torch.randn(1, 4, *[shape.size // 8] * 2).bfloat16()
    # Float32 judges: it has 16 more bits, and float64 would take too long.
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        FlopCounterMode(display=False) as counter,
    ):
        exact = copy.deepcopy(model).float()(latents.float()).double()
    model.to(memory_format=shape.memory_format)  # type: ignore[call-overload]
    latents = latents.contiguous(memory_format=shape.memory_format)
    torch.backends.cudnn.benchmark = True
    patches: dict[str, list[Callable[[], Patch]]] = {
        OURS: [tv.patch_sdpa, tv.patch_conv],
        f"{OURS} patch_sdpa alone": [tv.patch_sdpa],
        "PyTorch": [],
    }
    runs = {name: partial(_under, each, model, latents) for name, each in patches.items()}
    with tv.report():
        runs[OURS]()
    bound = Bound(exact, model(latents), latents.dtype, 0)
    contest.enter(runs)
    return {"flops": counter.get_total_flops(), **contest.run(bound.violation)}


SHAPES = {
    "1024 x 1024, channels last": Shape(1024, torch.channels_last),
    "1024 x 1024, channels first": Shape(1024, torch.contiguous_format),
}

if __name__ == "__main__":
    sys.exit(main("vae", __doc__, {"VAE decoder": Table("vae", SHAPES, row)}, ["PyTorch"]))
