"""Models with random weights, and a step of each that is the same code for every back end."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LONG = 32768
_LOSS_CHUNK = 4096
# From a turn's number, which seeds its inputs, to something on which the back ends must agree.
Step = Callable[[int], Tensor | None]


class Work(NamedTuple):
    config: Callable[[], Any]
    model_class: Any
    step: Callable[[Any], Step]
    turns: int
    modes: tuple[str, ...] = ("eager", "compiled")
    warm_ups: int = 2  # where sizes change, Dynamo compiles once more for the second
    compiles_itself: bool = False  # as a whole, where the others have each layer compiled


def llama_1b() -> Any:
    return transformers.LlamaConfig(
        vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16,
        num_attention_heads=32, num_key_value_heads=8, head_dim=64, tie_word_embeddings=True,
        max_position_embeddings=131072,
    )  # fmt: skip


def _tokens(turn: int, *shape: int) -> Tensor:
    return torch.randint(3, 30000, shape, generator=torch.Generator().manual_seed(turn)).cuda()


def _live(turn: int, batch: int, length: int) -> Tensor:
    """Right padding, to lengths from a quarter of the longest."""
    chance = random.Random(turn)
    lengths = [length, *(chance.randint(length // 4, length) for _ in range(batch - 1))]
    return (torch.arange(length) < torch.tensor(lengths)[:, None]).long().cuda()


def _packed(turn: int) -> dict[str, Tensor]:
    chance, documents, left = random.Random(turn), [], LONG
    while left:
        documents.append({"input_ids": [3] * min(left, chance.randint(256, 4096))})
        left -= len(documents[-1]["input_ids"])
    positions = transformers.DataCollatorWithFlattening()(documents)["position_ids"]
    return {"input_ids": _tokens(turn, 1, LONG), "position_ids": positions.cuda()}


def _one_document(turn: int) -> dict[str, Tensor]:
    return {"input_ids": _tokens(turn, 1, LONG)}


def _padded(turn: int) -> dict[str, Tensor]:
    length = random.Random(turn).randint(1024, 2048)
    return {"input_ids": _tokens(turn, 8, length), "attention_mask": _live(turn, 8, length)}


def _training(model: Any, loss_of: Callable[[int], Tensor], compared: bool) -> Step:
    # With no learning, every back end meets the same weights.
    optimizer = torch.optim.AdamW(model.train().parameters(), 0.0, fused=True)
    watched = model.model.layers[0].self_attn.v_proj.weight if compared else None

    def step(turn: int) -> Tensor | None:
        loss_of(turn).backward()
        optimizer.step()
        gradient = None if watched is None else watched.grad
        optimizer.zero_grad()
        return gradient

    return step


def _language_training(batch_of: Callable[[int], Any], checkpointed: bool, model: Any) -> Step:
    if checkpointed:
        model.gradient_checkpointing_enable()

    def chunk_loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), labels)

    def loss_of(turn: int) -> Tensor:
        """In chunks, or the logits alone would take 50 GB."""
        batch = batch_of(turn)
        hidden = model.model(**batch, use_cache=False).last_hidden_state.flatten(0, 1)
        labels = batch["input_ids"].roll(-1, 1).flatten()
        if "attention_mask" in batch:
            labels = labels.masked_fill(batch["attention_mask"].flatten() == 0, -100)
        chunks = zip(hidden.split(_LOSS_CHUNK), labels.split(_LOSS_CHUNK), strict=True)
        losses = [checkpoint(chunk_loss, *x, use_reentrant=False) for x in chunks]
        return torch.stack(losses).nansum()

    return _training(model, loss_of, compared=True)


def _prefill(model: Any) -> Step:
    @torch.no_grad()
    def step(turn: int) -> Tensor:
        logits: Tensor = model(_tokens(turn, 1, LONG), logits_to_keep=1, use_cache=False).logits
        return logits

    return step


def _generation(batch: int, prompt: int, tokens: int, model: Any, **options: Any) -> Step:
    def step(turn: int) -> Tensor:
        """A dynamic cache meets new lengths in each turn."""
        length = prompt if options else prompt + tokens * turn
        out = model.generate(
            _tokens(turn, batch, length), attention_mask=_live(turn, batch, length).flip(1),
            min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0,
            return_dict_in_generate=True, output_logits=True, **options,
        )  # fmt: skip
        first: Tensor = out.logits[0]
        return first

    return step


def _vit(model: Any) -> Step:
    images, labels = torch.randn(8, 3, 224, 224).cuda().bfloat16(), torch.zeros(8).long().cuda()
    return _training(model, lambda turn: model(images, labels=labels).loss, compared=False)


def _bert(model: Any) -> Step:
    ids, live = _tokens(0, 8, 128), _live(0, 8, 128)
    return _training(model, lambda turn: model(ids, live, labels=ids).loss, compared=False)


_llama = partial(Work, llama_1b, transformers.AutoModelForCausalLM)
_static = partial(_generation, 1, 2048, 128, cache_implementation="static", max_cache_len=LONG)
WORKS = {
    "training, 32k of packed documents": _llama(partial(_language_training, _packed, True), 2),
    "training, one document of 32k": _llama(
        partial(_language_training, _one_document, True), 2, warm_ups=1
    ),
    "training, padded batches": _llama(partial(_language_training, _padded, False), 4),
    "prefill of 32k, window of 4k": Work(
        partial(transformers.MistralConfig, sliding_window=4096),
        transformers.AutoModelForCausalLM,
        _prefill,
        2,
        warm_ups=1,
    ),
    "generate, batch 1": _llama(partial(_generation, 1, 512, 32), 5, ("eager",)),
    "generate, left-padded batch 16": _llama(partial(_generation, 16, 512, 32), 5, ("eager",)),
    "generate, static cache of 32k filled to 2k": _llama(_static, 2, ("compiled",), 1, True),
    "ViT-B training, batch 8": Work(
        transformers.ViTConfig, transformers.AutoModelForImageClassification, _vit, 60, ("eager",)
    ),
    "BERT training, padded batch 8": Work(
        transformers.BertConfig, transformers.AutoModelForMaskedLM, _bert, 60, ("eager",)
    ),
}
