"""A mixture-of-experts layer under one CUDA graph, whose routing changes with each replay."""

import torch
import torch.nn.functional as F
from graphs import captured
from torch import Tensor, nn

import torch_vidrial as tv


class Experts(nn.Module):
    def __init__(self, width: int, hidden: int, experts: int, chosen: int) -> None:
        super().__init__()
        self.chosen, self.router = chosen, nn.Linear(width, experts)
        self.up = nn.Parameter(torch.randn(experts, width, 2 * hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weights, and the experts that they are for."""
        scores, experts = self.router(x).topk(self.chosen)
        return scores.softmax(-1), experts

    def forward(self, x: Tensor) -> Tensor:
        """No shape depends on the routing, and nothing is read on the host."""
        weights, experts = self.route(x)
        experts, order = experts.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(len(self.up), device=x.device), right=True)
        hidden = _gated(tv.grouped_matmul(x[order // self.chosen], self.up, offs=ends))
        answers = tv.grouped_matmul(hidden, self.down, offs=ends)[order.argsort()]
        return (weights[..., None] * answers.unflatten(0, weights.shape)).sum(1)

    def one_by_one(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The same in plain PyTorch, which needs each expert's count on the host."""
        (weights, experts), out = self.route(x), torch.zeros_like(x, dtype=dtype)
        for expert, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            tokens, rank = (experts == expert).nonzero(as_tuple=True)
            answers = _gated(x[tokens].to(dtype) @ up.to(dtype)) @ down.to(dtype)
            out[tokens] += weights[tokens, rank, None] * answers
        return out


def _gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    tokens, width, hidden, experts = (4096, 2048, 768, 32) if on_gpu else (64, 64, 32, 8)
    layer = Experts(width, hidden, experts, chosen=2).to(
        "cuda" if on_gpu else "cpu", torch.bfloat16
    )
    x, out = layer.up.new_zeros(2, tokens, width)

    def step() -> None:
        out.copy_(layer(x))

    replay = captured(step) if on_gpu else step
    print("One graph serves every routing." if on_gpu else "With no GPU, the layer runs eagerly.")
    for favouritism in (0, 0.5, 2, 20):
        x.normal_()
        layer.router.bias.normal_().mul_(favouritism)
        replay()
        exact, plain = (layer.one_by_one(x, dtype) for dtype in (torch.float64, x.dtype))
        tv.testing.assert_accurate(out, exact=exact, plain=plain)
        counts = layer.route(x)[1].flatten().bincount(minlength=experts)
        print(f"right with {counts.min()} to {counts.max()} tokens an expert")


if __name__ == "__main__":
    main()
