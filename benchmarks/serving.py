"""Races transformers' continuous batching and experts on our kernels against its defaults."""

import argparse
import json
import random
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from harness.machine import prepare
from ops.attention.peers import OURS
from tabulate import tabulate
from torch import Tensor
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from whole_models.works import llama_1b

from torch_vidrial.integrations.transformers.refusals import NAME
from torch_vidrial.tuning.timing import Race

# The experts' class and config, and how many experts a token takes.
LAYERS: dict[str, tuple[Any, Any, int]] = {
    "qwen3-30b": (Qwen3MoeExperts, transformers.Qwen3MoeConfig(), 8),
    "gpt-oss-20b": (GptOssExperts, transformers.GptOssConfig(num_local_experts=32), 4),
}
EXPERT_CASES = ((16, False), (4096, False), (4096, True))  # the tokens, and whether it trains
_LONGEST_PROMPT, _NEW_TOKENS, _PAGE = 1024, 64, 256
_LARGEST_DIFFERENCE = 0.05


def batching(model: Any, back_end: str, requests: int) -> float:
    """New tokens a second, with transformers' defaults for that back end.

    A first call, on other prompts of the same lengths, compiles kernels and captures graphs.
    """
    model.set_attn_implementation(back_end)
    lengths = random.Random(0).choices(range(_LONGEST_PROMPT // 8, _LONGEST_PROMPT), k=requests)
    greedy = transformers.GenerationConfig(max_new_tokens=_NEW_TOKENS, eos_token_id=-1)
    pages = 2 * requests * -(-(_LONGEST_PROMPT + _NEW_TOKENS) // _PAGE)
    options = transformers.ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=4096)
    if hasattr(options, "auto_switch_to_flash"):
        options.auto_switch_to_flash = False
    elif back_end == "sdpa":  # which 5.17 would replace with FlashAttention, if it finds that
        model.set_attn_implementation("paged|sdpa")
    for _ in range(2):
        prompts = [torch.randint(model.config.vocab_size, (n,)).tolist() for n in lengths]
        start = time.perf_counter()
        results = model.generate_batch(
            prompts, greedy, options, persistent_manager=True, record_timestamps=True
        ).values()
        tokens = sum(len(result.generated_tokens) for result in results)
        if tokens != requests * _NEW_TOKENS:
            raise AssertionError(f"{back_end} gave {tokens} tokens: {[x.error for x in results]}")
    # The call returns only when the manager's thread has stopped, which is no part of serving.
    seconds = max(result.timestamps[-1] for result in results) - start
    model.destroy_cached_continuous_batching_manager()
    return float(tokens / seconds)


def experts(layer: Any, chosen: int, tokens: int, train: bool, rounds: int) -> dict[str, float]:
    """Microseconds of the GPU, if both agree on the output, or in training on the last gradient."""
    weights, index = torch.rand(tokens, layer.num_experts, device="cuda").bfloat16().topk(chosen)
    x, d_out = torch.randn(2, tokens, layer.config.hidden_size, device="cuda").bfloat16()

    def step(name: str) -> Tensor:
        layer.config._experts_implementation = NAME if name == OURS else name
        with torch.set_grad_enabled(train):
            leaves = [y.detach().requires_grad_(train) for y in (weights, x)]
            out: Tensor = layer(leaves[1], index, leaves[0])
            return (
                torch.autograd.grad(out, [*layer.parameters(), *leaves], d_out)[-1]
                if train
                else out
            )

    names = [OURS, "grouped_mm"]
    ours, theirs = (step(name).float() for name in names)
    if not (difference := (ours - theirs).norm() / theirs.norm()) < _LARGEST_DIFFERENCE:
        raise AssertionError(f"{OURS} differs from grouped_mm by {difference:.1%}")
    track: Race[str] = Race(sample_milliseconds=10)
    for name in names:
        track.enter(name, partial(step, name))
    return dict(track.run(names, rounds))


def batching_table(options: argparse.Namespace, results: dict[str, Any]) -> str:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(llama_1b(), dtype=torch.bfloat16)
    rates = {name: batching(model, name, options.requests) for name in (NAME, "sdpa")}
    results["tokens a second"] = rates
    line = [f"{options.requests} requests", *rates.values(), rates[NAME] / rates["sdpa"]]
    headers = ["generate_batch", "tokens/s", "with sdpa", "x sdpa"]
    return tabulate([line], headers, "github", floatfmt=["", ".0f", ".0f", ".2f"])


def experts_table(options: argparse.Namespace, results: dict[str, Any]) -> str:
    times = results["microseconds"] = {}
    for name, (kind, config, chosen) in LAYERS.items():
        with torch.device("cuda"):
            layer = kind(config).bfloat16()
        for parameter in layer.parameters():
            parameter.detach().normal_(std=0.02)
        for tokens, train in EXPERT_CASES:
            case = f"{name}, {'training' if train else 'forward'}, {tokens} tokens"
            times[case] = experts(layer, chosen, tokens, train, options.rounds)
            torch.cuda.empty_cache()
    lines = [[case, x[OURS], x["grouped_mm"] / x[OURS]] for case, x in times.items()]
    return tabulate(lines, ["experts", "us", "x grouped_mm"], "github", floatfmt=["", ".0f", ".2f"])


TABLES = {"experts": experts_table, "batching": batching_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    if min(options.rounds, options.requests) < 1:
        parser.error("--rounds and --requests must be positive")
    machine = prepare(parser, options.out)
    machine["transformers"] = f"transformers {transformers.__version__}"
    results, parts = {"machine": machine}, [", ".join(machine.values())]
    print(parts[0])
    for name in options.suites:
        parts.append(TABLES[name](options, results))
        print(f"\n{parts[-1]}", flush=True)
    (options.out / "serving.json").write_text(json.dumps(results, indent=1))
    (options.out / "serving.md").write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
