"""Trains a Llama from transformers on packed documents, with "sdpa" and with "vidrial".

The documents are the pages of Python's manual, and the weights are random: nothing is downloaded.
"""

import argparse
import pydoc_data.topics
import statistics
import sys
import time
from typing import Any, NamedTuple

import torch
import transformers

import torch_vidrial as tv
import torch_vidrial.integrations.transformers  # registers the name

_LONGEST_DOCUMENT = 4096


class Run(NamedTuple):
    losses: list[float]
    milliseconds: float
    gigabytes: float


def batches(tokens: int, count: int, device: str) -> list[dict[str, Any]]:
    pages = [
        list(x.encode()[: min(_LONGEST_DOCUMENT, tokens // 4)])
        for x in pydoc_data.topics.topics.values()
    ]
    collate, found, page = transformers.DataCollatorWithFlattening(), [], 0
    for _ in range(count):
        documents, left = [], tokens
        while left:
            documents.append({"input_ids": pages[page % len(pages)][:left]})
            left, page = left - len(documents[-1]["input_ids"]), page + 1
        found.append({name: x.to(device) for name, x in collate(documents).items()})
    return found


def llama(back_end: str, device: str) -> Any:
    layers, heads = (8, 16) if device == "cuda" else (2, 4)
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64 * heads, intermediate_size=256 * heads,
        num_hidden_layers=layers, num_attention_heads=heads, num_key_value_heads=heads // 4,
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=back_end
        )


def train(back_end: str, data: list[dict[str, Any]], device: str) -> Run:
    model, losses, seconds = llama(back_end, device).train(), [], []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for batch in data:
        start = time.perf_counter()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the GPU
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    return Run(losses, 1e3 * statistics.median(seconds[1:]), peak / 1e9)


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens", type=int, default=16384 if device == "cuda" else 256, help="a step"
    )
    parser.add_argument("--steps", type=int, default=10 if device == "cuda" else 3)
    options = parser.parse_args()
    if options.tokens < 8 or options.steps < 2:
        parser.error("--tokens must be at least 8, and --steps at least 2")
    data = batches(options.tokens, options.steps, device)
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{options.steps} steps of {options.tokens:,} tokens of packed documents, on {where}")

    runs = {name: train(name, data, device) for name in ("sdpa", "vidrial")}
    for name, run in runs.items():
        memory = f", {run.gigabytes:.1f} GB" if run.gigabytes else ""
        losses = f"the loss goes from {run.losses[0]:.3f} to {run.losses[-1]:.3f}"
        print(f"{name:>8}: {run.milliseconds:.1f} ms a step{memory}; {losses}")
    theirs, ours = runs.values()
    if device == "cuda":
        print(f"vidrial is {theirs.milliseconds / ours.milliseconds:.2f}x as fast\n")
    else:
        print("There is no GPU, so vidrial ran its PyTorch reference, which is not fast.\n")
    with tv.report():
        llama("vidrial", device)(**data[0], use_cache=False).loss.backward()
    return 0 if abs(ours.losses[-1] - theirs.losses[-1]) < 0.05 * theirs.losses[-1] else 1


if __name__ == "__main__":
    sys.exit(main())
