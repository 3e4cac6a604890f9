"""Times a new process that fine-tunes a small Llama on padded batches and then generates.

It runs on "sdpa", on "vidrial" with an empty cache, and on "vidrial" again with that cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

# Multiples of 16 and others, from short to long. The fourth batch has no padding.
LENGTHS = (301, 512, 97, 1024, 777, 1500, 2048, 160)
BATCH, PROMPT, NEW_TOKENS, VOCABULARY = 4, 300, 32, 4096


def _work(attention: str, device: str) -> dict[str, float]:
    """The seconds of each stage."""
    marks = {"start": time.perf_counter()}
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    if attention == "vidrial":
        import torch_vidrial.integrations.transformers  # noqa: F401

    def mark(stage: str) -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        marks[stage] = time.perf_counter()

    def batch(rows: int, length: int, padded: bool) -> dict[str, torch.Tensor]:
        """Padded on the right."""
        ends = length - torch.arange(rows, device=device)[:, None] * (length // 8) * padded
        mask = (torch.arange(length, device=device) < ends).long()
        return {"input_ids": torch.randint_like(mask, VOCABULARY), "attention_mask": mask}

    torch.manual_seed(0)
    config = LlamaConfig.from_dict(
        {"vocab_size": VOCABULARY, "hidden_size": 512, "intermediate_size": 1024}
        | {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
    )
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, dtype=torch.bfloat16
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    mark("imports and model")

    for step, length in enumerate(LENGTHS):
        inputs = batch(BATCH, length, padded=step != 3)
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite():
            raise AssertionError(f"the loss of step {step} is {loss}")
        mark("later steps" if step else "first step")

    model.eval()
    for rows in (BATCH, 1):
        prompts = {name: x.flip(1) for name, x in batch(rows, PROMPT, padded=True).items()}
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        model.generate(**prompts, **lengths, do_sample=False, pad_token_id=0)
    mark("generate")

    stages, times = list(marks)[1:], list(marks.values())
    return {stage: end - start for stage, start, end in zip(stages, times, times[1:], strict=False)}


def _in_new_process(attention: str, device: str, cache: str) -> dict[str, float]:
    environment = os.environ | {"TORCH_VIDRIAL_CACHE": cache, "TORCH_VIDRIAL_STRICT": "1"}
    command = [sys.executable, __file__, "--device", device, "--only", attention]
    start = time.perf_counter()
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    whole, stages = time.perf_counter() - start, json.loads(run.stdout.splitlines()[-1])
    kernels = len(list(Path(cache).glob("kernels/*.zip")))
    return {**stages, "whole process": whole, "kernels in the cache": kernels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="with cpu, nothing is compiled")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--only", help="run this back end in this process, and print JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(_work(options.only, options.device)))
        return

    with tempfile.TemporaryDirectory() as cache:
        _in_new_process("sdpa", options.device, cache)  # so that no contender reads a cold disk
        contenders = {"sdpa": "sdpa", "vidrial, cold": "vidrial", "vidrial, warm": "vidrial"}
        found = {name: _in_new_process(x, options.device, cache) for name, x in contenders.items()}
    rows = [{"seconds": name, **stages} for name, stages in found.items()]
    print(table := tabulate(rows, "keys", "github", floatfmt=".2f"))
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "cold_start.json").write_text(json.dumps(found, indent=1))
    (options.out / "cold_start.md").write_text(table + "\n")


if __name__ == "__main__":
    main()
