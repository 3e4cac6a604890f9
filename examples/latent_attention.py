"""Decodes a DeepSeek-V3 attention layer from a cache of latents, and checks it on the plain form.

The plain form expands each token's latent into a key and a value for every head. The absorbed form
moves those two projections to the query and to the output, so all the heads attend to the latents
themselves: 576 numbers a token, where the plain form has 40,960.
"""

import copy
import math

import torch
import torch.nn.functional as F
from graphs import captured
from torch import Tensor, nn

import torch_vidrial as tv

RANK, ROTARY, CONTENT, VALUE = 512, 64, 128, 128  # the last two are sizes of a plain head
SCALE = (CONTENT + ROTARY) ** -0.5


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """x is (batch, heads, tokens, ROTARY), and positions are (batch, tokens)."""
    frequencies = torch.exp(torch.arange(0, ROTARY, 2, device=x.device) * -math.log(1e4) / ROTARY)
    angles = positions[:, None, :, None] * frequencies
    cos, sin, (a, b) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class LatentAttention(nn.Module):
    def __init__(self, width: int, heads: int, query_rank: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_queries = nn.Sequential(
            nn.Linear(width, query_rank, bias=False),
            nn.RMSNorm(query_rank, eps=1e-6),
            nn.Linear(query_rank, heads * (CONTENT + ROTARY), bias=False),
        )
        self.down = nn.Linear(width, RANK + ROTARY, bias=False)
        self.norm = nn.RMSNorm(RANK, eps=1e-6)
        # Keys this large make the weights far from uniform, so that a wrong score shows.
        self.up_keys = nn.Parameter(torch.randn(heads, RANK, CONTENT) * 4 / RANK**0.5)
        self.up_values = nn.Parameter(torch.randn(heads, RANK, VALUE) / RANK**0.5)
        self.out = nn.Linear(heads * VALUE, width, bias=False)

    def queries(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        q = self.to_queries(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
        return q[..., :CONTENT], rotate(q[..., CONTENT:], positions)

    def latents(self, x: Tensor, positions: Tensor) -> Tensor:
        """What the cache holds: (batch, 1, tokens, RANK + ROTARY)."""
        latent, rotary = self.down(x)[:, None].split([RANK, ROTARY], -1)
        return torch.cat([self.norm(latent), rotate(rotary, positions)], -1)

    def absorbed(self, x: Tensor, cache: Tensor, lengths: Tensor) -> Tensor:
        """Appends x's tokens to the cache, and attends from them. The host never reads a length."""
        positions = lengths[:, None] + torch.arange(x.shape[1], device=x.device)
        new = self.latents(x, positions)
        cache.scatter_(2, positions[:, None, :, None].expand_as(new), new)
        lengths += x.shape[1]

        content, rotary = self.queries(x, positions)
        q = torch.cat([torch.einsum("bhtc,hrc->bhtr", content, self.up_keys), rotary], -1)
        # The values are a view of the keys, so the kernel reads the cache only once.
        mixed = tv.attention(
            q, cache, cache[..., :RANK], causal=True, scale=SCALE, kv_lengths=lengths
        )
        return self.out(torch.einsum("bhtr,hrv->bthv", mixed, self.up_values).flatten(2))

    def plain(self, x: Tensor) -> Tensor:
        """For the last token of one whole sequence, in PyTorch alone."""
        positions = torch.arange(x.shape[1], device=x.device)[None]
        q = torch.cat(self.queries(x[:, -1:], positions[:, -1:]), -1)
        latent, rotary = self.latents(x, positions).split([RANK, ROTARY], -1)
        k = torch.cat([latent @ self.up_keys, rotary.expand(-1, self.heads, -1, -1)], -1)
        weights = F.softmax(q @ k.mT * SCALE, -1)
        return self.out((weights @ (latent @ self.up_values)).transpose(1, 2).flatten(2))


@torch.no_grad()
def decode(layer: LatentAttention, prompts: list[int], steps: int) -> None:
    """The layer's inputs are random. `prompts` has the number that each sequence starts with."""
    device, batch, capacity = layer.up_keys.device, len(prompts), max(prompts) + steps
    inputs = layer.up_keys.new_empty(batch, capacity, layer.down.in_features).normal_()
    cache = layer.latents(inputs, torch.arange(capacity, device=device)[None])
    for sequence, length in enumerate(prompts):
        cache[sequence, :, length:] = torch.nan  # which no step may read before it is written
    lengths, sequences = torch.tensor(prompts, device=device), torch.arange(batch, device=device)
    out, wide = torch.empty_like(inputs[:, :1]), copy.deepcopy(layer).double()

    def step() -> None:
        out.copy_(layer.absorbed(inputs[sequences, lengths, None], cache, lengths))

    replay = captured(step) if cache.is_cuda else step
    while int(lengths.max()) < capacity:
        replay()
        seen = [x[None, :length] for x, length in zip(inputs, lengths.tolist(), strict=True)]
        exact = torch.cat([wide.plain(x.double()) for x in seen])
        plain = torch.cat([layer.plain(x) for x in seen])
        tv.testing.assert_accurate(out, exact=exact, plain=plain)
        errors = [float((x - exact).norm() / exact.norm()) for x in (out, plain)]
        print(f"lengths {lengths.tolist()}: absorbed {errors[0]:.2%} off, plain {errors[1]:.2%}")


def main() -> None:
    torch.manual_seed(0)
    if torch.cuda.is_available():
        print("One graph serves every length. Errors are against the plain form in float64.")
        layer, prompts = LatentAttention(7168, 128, 1536).cuda(), [4000, 0, 700, 62]
    else:
        print("With no GPU, a small layer runs eagerly.")
        layer, prompts = LatentAttention(256, 16, 96), [200, 0, 62]
    decode(layer.bfloat16(), prompts, steps=4)


if __name__ == "__main__":
    main()
