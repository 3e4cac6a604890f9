"""Generates text greedily with a transformers model, each step a replay of one CUDA graph.

The graph is captured once, over a static cache at full capacity. The cache counts its tokens on
the device, transformers builds a bool key mask from that count, and our kernel stops at the last
key that the mask keeps. The tokens are then checked against eager attention's.
"""

import argparse
import copy
import inspect
import sys
import time
from typing import Any

import torch
import transformers
from graphs import captured
from torch import Tensor

import torch_vidrial.integrations.transformers  # noqa: F401  (registers "vidrial")

Model = Any  # a transformers causal language model


class Decoder:
    """Continues one prompt, of shape (1, length), with the attention that the model has now."""

    @torch.no_grad()
    def __init__(self, model: Model, prompt: Tensor, capacity: int) -> None:
        self._model, self._prompt = model, prompt
        self._cache = transformers.StaticCache(config=model.config, max_cache_len=capacity)
        # A sliding-window layer counts its tokens in a Python int, which a graph would freeze.
        if others := {type(layer) for layer in self._cache.layers} - {transformers.StaticLayer}:
            raise NotImplementedError(f"a graph cannot replay this model's {others.pop().__name__}")
        renamed = "cache" in inspect.signature(model.forward).parameters  # in later releases
        self._options = {"cache" if renamed else "past_key_values": self._cache, "use_cache": True}
        self._token = prompt.new_zeros(1, 1)
        self._feed(prompt)  # allocates the cache, which the graph needs the addresses of
        self._next = captured(self._step) if prompt.is_cuda else self._step

    def _feed(self, tokens: Tensor) -> None:
        logits = self._model(tokens, **self._options).logits
        self._token.copy_(logits[:, -1:].argmax(-1))

    def _step(self) -> None:
        """All that changes from step to step is in tensors: the token, the cache and its count."""
        self._feed(self._token)

    @torch.no_grad()
    def generate(self, count: int) -> tuple[list[int], float]:
        """The next `count` tokens, and how many a second came after the prompt's pass."""
        self._cache.reset()  # in place
        self._feed(self._prompt)
        tokens = self._prompt.new_empty(count)
        tokens[0] = self._token.item()  # waits for the GPU
        start = time.perf_counter()
        for index in range(1, count):
            self._next()
            tokens[index] = self._token[0, 0]
        return tokens.tolist(), (count - 1) / (time.perf_counter() - start)


@torch.no_grad()
def compare_with_eager(model: Model, prompt: Tensor, tokens: list[int]) -> tuple[bool, str]:
    """Whether `tokens` are what eager attention generates, up to rounding, and that in words."""
    model.set_attn_implementation("eager")
    # The model's own settings may sample, penalise repeats or stop at an end token.
    model.generation_config = transformers.GenerationConfig(do_sample=False)
    generated = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=len(tokens)
    )
    theirs = generated[0, prompt.shape[1] :].tolist()
    if tokens == theirs:
        return True, f"All {len(tokens)} tokens match eager generation."

    # In 16 bits, a near tie can fall either way, and the texts part from there. So each of our
    # tokens is judged given those before it: it may trail the best one in float32 by as much as
    # rounding can move two of eager attention's own logits.
    ours = prompt.new_tensor([tokens])
    text = torch.cat([prompt, ours[:, :-1]], 1)
    rounded = model(text, use_cache=False).logits[0, -len(tokens) :]
    exact = copy.deepcopy(model).float()(text, use_cache=False).logits[0, -len(tokens) :]
    behind = exact.amax(-1) - exact.gather(-1, ours.T)[:, 0]
    allowed = 2 * (rounded - exact).abs().amax(-1)
    if wrong := (~(behind <= allowed)).nonzero().flatten().tolist():
        at = wrong[0]
        return False, (
            f"Token {at + 1} is wrong: its logit is {behind[at]:.3g} below the best, "
            f"and rounding explains only {allowed[at]:.3g}."
        )
    at = next(index for index, token in enumerate(tokens) if token != theirs[index])
    gap = (exact[at, theirs[at]] - exact[at, tokens[at]]).abs()
    return True, (
        f"The first {at} of {len(tokens)} tokens match eager generation. The next is a near tie: "
        f"the two logits are {gap:.3g} apart, and rounding explains {allowed[at]:.3g}. "
        "Every later token is eager attention's choice after our text, or ties with it likewise."
    )


def load(name: str, dtype: torch.dtype) -> tuple[Model, Any]:
    """The model and its tokenizer."""
    if name != "random":
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)  # bytes, so it needs no files
    sizes: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1 << 17,
        "initializer_range": 0.04,  # scores of 1 and more, so that a wrong key changes the text
    }
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), tokenizer


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help='a name on the hub, a folder, or "random" for a small Llama with seeded weights',
    )
    parser.add_argument("--prompt", default="The history of the printing press begins")
    parser.add_argument("--tokens", type=int, default=64, help="how many, even past an end token")
    parser.add_argument("--capacity", type=int, help="the cache's slots: 8,192, or 256 on the CPU")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=devices, default=devices[0])
    options = parser.parse_args(arguments)
    on_gpu, capacity = options.device == "cuda", options.capacity
    if capacity is None:
        capacity = 8192 if on_gpu else 256
    if options.tokens < 2:
        parser.error("--tokens must be 2 or more, since the prompt's pass gives the first")
    try:
        model, tokenizer = load(options.model, getattr(torch, options.dtype))
    except (OSError, ValueError) as error:
        parser.error(f"cannot load --model {options.model}: {error}")
    model = model.to(options.device).eval()
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(options.device)
    if not prompt.numel():
        parser.error("--prompt must hold a token")
    needed = prompt.numel() + options.tokens
    # Past either, an index would be out of bounds on the device.
    positions = getattr(model.config, "max_position_embeddings", needed)
    for what, limit in ("--capacity", capacity), ("the model's context", positions):
        if needed > limit:
            parser.error(f"the prompt and --tokens come to {needed:,}, but {what} is {limit:,}")

    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"{options.model} in {options.dtype}, a cache of {capacity:,} slots, on {where}")
    texts, rates = {}, {}
    for name in "vidrial", "sdpa":
        model.set_attn_implementation(name)
        try:
            decoder = Decoder(model, prompt, capacity)
        except NotImplementedError as error:
            parser.error(str(error))
        if on_gpu:
            decoder.generate(2)  # the first replay uploads the graph
        texts[name], rates[name] = decoder.generate(options.tokens)
    continuation = tokenizer.decode(texts["vidrial"])
    print(
        f"\n{options.prompt}{continuation if options.model != 'random' else ascii(continuation)}\n"
    )
    for name, rate in rates.items():
        print(f"{name} attention: {rate:,.1f} tokens/s")
    if not on_gpu:
        print("On the CPU no graph was captured, and vidrial ran its PyTorch reference.")
    right, verdict = compare_with_eager(model, prompt, texts["vidrial"])
    print(verdict)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
