"""Trains a small GPT on a text file twice, with PyTorch's attention and with ours.

Both runs start from the same weights and see the same batches, under torch.compile and bfloat16
autocast. Their loss curves are plotted. Without a GPU, the model and the run are tiny.

With `--layer retention` the second model has Power Retention in place of attention, and so weights
of its own. Once trained, it continues a prompt through the step op.
"""

import argparse
import importlib.util
import math
import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from retention_gpt import Retention, generate
from torch import Tensor
from transformer import ATTENTIONS, MakeMixer, Size, Transformer, add_file_argument, read, seeded

from torch_vidrial.cli.plotting import new_axes

UNTIMED_STEPS = 5  # the first of them compiles
BASELINE, RETENTION = "PyTorch attention", "vidrial retention"
COMPARISONS: dict[str, dict[str, MakeMixer]] = {
    "attention": ATTENTIONS,
    "retention": {BASELINE: ATTENTIONS[BASELINE], RETENTION: Retention},
}


@dataclass(frozen=True)
class Recipe:
    size: Size
    batch: int
    context: int
    steps: int
    learning_rate: float
    backend: str


ON_GPU = Recipe(Size(layers=4, heads=8, key_heads=8, head_size=64), 8, 4096, 300, 1e-3, "inductor")
# Inductor would spend longer in the C++ compiler than this takes to train.
ON_CPU = Recipe(Size(layers=2, heads=2, key_heads=2, head_size=32), 8, 64, 100, 5e-3, "aot_eager")


@dataclass(frozen=True)
class Run:
    losses: list[float]
    tokens_per_second: float

    @property
    def final_loss(self) -> float:
        """Averaged over the last tenth of the steps, since one batch is noisy."""
        return statistics.fmean(self.losses[-math.ceil(len(self.losses) / 10) :])


def train(model: Transformer, batches: Tensor, recipe: Recipe) -> Run:
    """`batches` is (steps, batch, context + 1) bytes."""
    for block in model.blocks:  # they are alike, so all share the first one's compiled code
        block.compile(backend=recipe.backend, fullgraph=True, dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    steps = len(batches)
    losses: list[Tensor] = []
    for step, batch in enumerate(batches):
        if step == UNTIMED_STEPS:
            losses[-1].item()  # waits for the GPU
            start = time.perf_counter()
        warming, cooling = 10 * (step + 1) / steps, 1 - step / steps
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * min(warming, cooling)
        tokens = batch.long()
        with torch.autocast(tokens.device.type, torch.bfloat16):
            logits = model(tokens[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    curve = torch.stack(losses).tolist()
    seconds = time.perf_counter() - start
    return Run(curve, batches[UNTIMED_STEPS:, :, 1:].numel() / seconds)


def plot(runs: dict[str, Run], title: str, file: Path) -> None:
    axes = new_axes(8, 4.5)
    # The curves may coincide, so the wide one goes underneath.
    for (name, run), width in zip(runs.items(), (3.0, 1.0), strict=True):
        label = f"{name}: {run.tokens_per_second:,.0f} tokens/s"
        axes.plot(run.losses, linewidth=width, label=label)
    axes.set(title=title, xlabel="step", ylabel="training loss (nats per byte)")
    axes.grid(alpha=0.3)
    axes.legend()
    axes.figure.savefig(file, dpi=150)


def printable(text: bytes) -> str:
    """A model may draw any byte, and a terminal would obey the control characters."""
    return "".join(
        c if c.isprintable() or c == "\n" else "?" for c in text.decode(errors="replace")
    )


def main() -> None:
    on_gpu = torch.cuda.is_available()
    recipe = ON_GPU if on_gpu else ON_CPU
    parser = argparse.ArgumentParser(description=__doc__)
    add_file_argument(parser)
    parser.add_argument("--layer", choices=COMPARISONS, default="attention", help="ours")
    parser.add_argument("--context", type=int, default=recipe.context, help="in bytes")
    parser.add_argument("--steps", type=int, default=recipe.steps)
    parser.add_argument("--out", type=Path, default=Path("results/train_gpt.png"), help="the plot")
    parser.add_argument("--prompt", default="The ", help="what the retention model continues")
    parser.add_argument("--tokens", type=int, default=400 if on_gpu else 100, help="by how many")
    options = parser.parse_args()
    text = read(options.file, parser)
    if not 0 < options.context < len(text):
        parser.error(f"--context must be positive and less than the file's {len(text):,} bytes")
    if options.steps <= UNTIMED_STEPS:
        parser.error(f"--steps must be more than the {UNTIMED_STEPS} that are not timed")
    if not options.prompt or options.tokens < 1:
        parser.error("--prompt must not be empty, and --tokens must be positive")
    if importlib.util.find_spec("matplotlib") is None:
        parser.error("the plot needs matplotlib: pip install matplotlib")
    options.out.parent.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other
    torch.manual_seed(0)
    device = "cuda" if on_gpu else "cpu"
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    windows = data.unfold(0, options.context + 1, 1)
    batches = windows[torch.randint(len(windows), (options.steps, recipe.batch))].to(device)
    mixers = COMPARISONS[options.layer]
    models = {name: seeded(recipe.size, mixer).to(device) for name, mixer in mixers.items()}
    millions = sum(p.numel() for p in models[BASELINE].parameters()) / 1e6
    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    title = f"{millions:.1f}M parameters, context {options.context:,}, on {where}"
    print(f"{title}: {options.steps} steps over {len(text):,} bytes of {options.file.name}")

    runs = {}
    for name, model in models.items():
        run = runs[name] = train(model, batches, recipe)
        print(
            f"{name}: loss {run.losses[0]:.3f} -> {run.final_loss:.3f}, "
            f"{run.tokens_per_second:,.0f} tokens/s"
        )
    plot(runs, title, options.out)
    print(f"The curves are in {options.out}")
    if RETENTION in models:
        prompt = os.fsencode(options.prompt)
        continuation, rate = generate(models[RETENTION].bfloat16(), prompt, options.tokens)
        print(f"\n{printable(prompt + continuation)}\n")
        how = "one CUDA graph" if on_gpu else "the step op"
        print(f"Generated {len(continuation)} bytes from {how}, at {rate:,.0f} tokens/s.")
    if not on_gpu:
        print("There is no GPU, so vidrial ran its PyTorch reference.")


if __name__ == "__main__":
    main()
