"""Trains an attention layer and a retention layer on sequences that are split among the ranks.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

It runs over NCCL if each rank has a GPU, and else over gloo, on shared GPUs or on the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import torch_vidrial as tv
from torch_vidrial.distributed import ContextParallel

HEADS, HEAD_SIZE, VOCABULARY = 4, 64, 32
WIDTH = HEADS * HEAD_SIZE


class Model(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(length, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.retention = tv.nn.PowerRetention(WIDTH, HEADS)

    def forward(self, text: Tensor, context: ContextParallel | None = None) -> Tensor:
        """The mean loss over this rank's tokens."""
        inputs, targets = text[:, :-1], text[:, 1:]  # shifted before they are split
        positions = torch.arange(inputs.shape[1], device=text.device)[None]
        if context is not None:
            inputs, targets, positions = (context.shard(x, 1) for x in (inputs, targets, positions))
        x = self.tokens(inputs) + self.positions(positions)
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if context is None:
            out = tv.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            out = context.attention(q, k, v, causal=True)
        x = x + out.transpose(1, 2).flatten(2)
        x = x + self.retention(self.norm(x), context=context)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def mean_over_ranks(x: Tensor) -> float:
    total = x.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def tune(context: ContextParallel, length: int, device: str, dtype: torch.dtype) -> None:
    """With the shapes of the model's calls, which then use the winners."""
    own = context.shard(torch.randn(3, 1, length, HEADS, HEAD_SIZE, device=device), 2)
    q, k, v = own.to(dtype).requires_grad_()
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    for sweep in (
        context.tune_attention(*heads_first, causal=True, rounds=3),
        context.tune_power_retention(q, k, v, -q[..., 0].float().abs() / 100, rounds=3),
    ):
        say(f"{sweep.record.kernel}: {sweep.strategy} wins, of {sweep.microseconds} us")


def train(context: ContextParallel, length: int, device: str, steps: int) -> None:
    torch.manual_seed(0)  # every rank makes the same text
    model = Model(length).to(device)
    # DDP averages the ranks' gradients, which is right for the mean of their losses.
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(steps):
        text = torch.randint(1, 3, (1, length + 1)).cumsum(1).to(device) % VOCABULARY
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = parallel(text, context)
            if step == 0:
                split, alone = mean_over_ranks(loss), model(text).item()
                say(f"loss {split:.6f} split, {alone:.6f} in one process")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {mean_over_ranks(loss):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"])
    parser.add_argument("--length", type=int, help="by default 8192 on a GPU, and else 64")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu, backend = device == "cuda", "gloo"
    length = options.length or (8192 if on_gpu else 64)
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.init()  # so that the mesh keeps this choice
        if int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count():
            backend = "nccl"  # which lets no two ranks share a GPU
    dist.init_process_group(backend)
    context = ContextParallel(init_device_mesh(device, (dist.get_world_size(),)))
    tune(context, length, device, torch.bfloat16 if on_gpu else torch.float32)
    # Its DDP must be gone before the group is, or gloo may hang at exit.
    train(context, length, device, options.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
