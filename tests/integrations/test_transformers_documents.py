"""Documents packed into one row each get their own logits, or the call is refused."""

import pytest
import torch
import transformers
from support import math_sdpa, qkv
from test_transformers import DECODER, LENGTH, WORDS, assert_as_accurate, build
from torch import nn
from watching import expect_our_op

from torch_vidrial.integrations.transformers import attention_function, documents

pytestmark = pytest.mark.emulates(0)
LENGTHS = 20, 1, 27


def flattened(ids, **options):
    collate = transformers.DataCollatorWithFlattening(**options)
    batch = collate([{"input_ids": part.tolist()} for part in ids[0].split(LENGTHS)])
    del batch["labels"]
    return {name: x.to(ids.device) if torch.is_tensor(x) else x for name, x in batch.items()}


def row(device):
    return torch.randint(3, WORDS, (1, LENGTH), device=device)


def one_by_one(model, ids):
    return torch.cat([model(part).logits for part in ids.split(LENGTHS, 1)], 1)


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
@pytest.mark.parametrize("padding", [(0, 0), (0, 5), (5, 0)], ids=["whole", "right", "left"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
@torch.no_grad()
def test_whatever_else_makes_a_mask(device, name, padding, cache, offsets):
    ours, plain, exact = build(name, device)
    ids = row(device)
    batch = flattened(ids, return_flash_attn_kwargs=offsets)
    if any(padding):
        batch["attention_mask"] = torch.ones_like(ids)
        for key in "input_ids", "position_ids", "attention_mask":
            batch[key] = nn.functional.pad(batch[key], padding)
        if offsets:
            batch["cu_seq_lens_q"][1:] += padding[0]
            batch["cu_seq_lens_k"] = batch["cu_seq_lens_q"]
    if cache == "static":
        batch["past_key_values"] = transformers.StaticCache(config=ours.config, max_cache_len=64)
    with expect_our_op():
        logits = ours(**batch, use_cache=cache != "none").logits[:, padding[0] :][:, :LENGTH]
    assert_as_accurate(logits, one_by_one(plain, ids), one_by_one(exact, ids))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_offsets_alone_and_their_gradients(device, name):
    """Rotary positions are relative, so they need not restart."""
    ours, plain, exact = build(name, device)
    ids = row(device)
    batch = flattened(ids, return_flash_attn_kwargs=True, return_position_ids=False)
    upstream = torch.randn(1, LENGTH, WORDS, device=device).bfloat16()

    def results(model, logits):
        weight = model.get_input_embeddings().weight
        return logits, *torch.autograd.grad(logits, weight, upstream.to(logits))

    stock = (results(model, one_by_one(model, ids)) for model in (plain, exact))
    for three in zip(results(ours, ours(**batch).logits), *stock, strict=True):
        assert_as_accurate(*three)


@pytest.mark.parametrize("part", ["model", "layers"])
@torch.no_grad()
def test_compiled(device, part):
    ours, plain, exact = build("llama", device)
    torch.compiler.reset()
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(backend="aot_eager", fullgraph=True)
    ids = row(device)
    named = flattened(ids, return_flash_attn_kwargs=True, return_position_ids=False)
    batch = flattened(ids) | {"attention_mask": torch.ones_like(ids)} if part == "model" else named
    logits = ours(**batch, use_cache=False).logits
    assert_as_accurate(logits, one_by_one(plain, ids), one_by_one(exact, ids))
    assert_as_accurate(ours(ids, use_cache=False).logits, plain(ids).logits, exact(ids).logits)


@torch.no_grad()
def test_exported_for_any_length():
    ours, plain, exact = build("llama", "cpu")
    ids, length = row("cpu"), {1: torch.export.Dim("length", min=2, max=100)}
    batch = flattened(ids) | {"attention_mask": torch.ones_like(ids)}
    shapes = dict.fromkeys(batch, length) | {"use_cache": None}
    short = {name: x[0, :10][None].clone() for name, x in batch.items()} | {"use_cache": False}
    program = torch.export.export(ours, (), short, dynamic_shapes=shapes).module()
    logits = program(**batch, use_cache=False).logits
    assert_as_accurate(logits, one_by_one(plain, ids), one_by_one(exact, ids))


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_document_that_starts_after_cached_tokens(device, static):
    ours, plain, exact = build("llama", device)
    ids = row(device)
    cache = transformers.DynamicCache(config=ours.config)
    if static:
        cache = transformers.StaticCache(config=ours.config, max_cache_len=64)
    chunks = (x.split([9, LENGTH - 9], 1) for x in flattened(ids).values())
    logits = [
        ours(x, position_ids=at, past_key_values=cache).logits
        for x, at in zip(*chunks, strict=True)
    ]
    assert_as_accurate(torch.cat(logits, 1), one_by_one(plain, ids), one_by_one(exact, ids))


@torch.no_grad()
def test_position_zero_on_padding_starts_no_document(device):
    live = torch.ones(2, LENGTH, dtype=torch.long, device=device)
    live[0, 10:15] = live[1, :7] = live[1, -7:] = 0
    inputs = {"attention_mask": live, "position_ids": (live.cumsum(1) - 1) * live}
    ids = row(device).expand(2, -1)
    assert_as_accurate(*(x(ids, **inputs).logits[live.bool()] for x in build("llama", device)))


@torch.no_grad()
def test_the_caller_s_own_mask_decides_at_a_restart(device):
    """Two contexts side by side, and a question that reads both."""
    positions = torch.cat([torch.arange(16), torch.arange(32)]).to(device)[None]
    keep = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).tril()
    keep[..., 16:32, :16] = False
    ids, (ours, *stock) = row(device), build("llama", device)
    masks = (keep, *(torch.where(keep, 0, -1e30).to(model.dtype) for model in stock))
    pairs = zip((ours, *stock), masks, strict=True)
    assert_as_accurate(*(model(ids, mask, positions).logits for model, mask in pairs))


class Causal(nn.Module):
    is_causal = True


def documents_mask(positions):
    numbers = (positions == 0).cumsum(1)
    return (numbers[:, None, :, None] == numbers[:, None, None]).tril()


@pytest.mark.parametrize("form", ["no mask", "bool", "float", "bias", "last queries", "compiled"])
def test_positions_that_reach_only_the_attention_function(form):
    q, k, v = qkv("cpu", rows=9, key_heads=2, dtype=torch.float64)
    positions = torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3, 4], [3, 4, 5, 6, 7, 8, 0, 1, 2]])
    causal = torch.ones(9, 9, dtype=torch.bool).tril()
    mask = {"bool": causal, "float": causal.double().log()}.get(form)
    bias = torch.randn(1, 4, 9, 9, dtype=torch.float64) if form == "bias" else None
    rows = slice(-4 if form == "last queries" else 0, None)
    function = attention_function
    if form == "compiled":
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    out, _ = function(
        Causal(), q[:, :, rows], k, v, mask, position_ids=positions, position_bias=bias
    )
    scores = documents_mask(positions).double().log() + (0 if bias is None else bias)
    expected = math_sdpa(q, k, v, scores, enable_gqa=True)[:, :, rows]
    torch.testing.assert_close(out, expected.transpose(1, 2))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_of_positions_is_read_once_in_each_forward(mode, monkeypatch):
    reads, only_rise = [], documents.only_rise
    monkeypatch.setattr(documents, "only_rise", lambda x: reads.append(x) or only_rise(x))
    q, k, v = qkv("cpu", rows=4, dtype=torch.float64)
    layers, config = [Causal(), Causal()], transformers.LlamaConfig()
    with mode():
        positions = torch.empty(1, 4, dtype=torch.long)
        for values in [0, 1, 2, 3], [0, 1, 0, 1], [0, 0, 1, 2]:
            positions.copy_(torch.tensor(values))
            expected = math_sdpa(q, k, v, documents_mask(positions)).transpose(1, 2)
            for layer in layers:
                layer.config = config
                out, _ = attention_function(layer, q, k, v, None, position_ids=positions)
                torch.testing.assert_close(out, expected)
    assert len(reads) == 3


def test_a_graph_takes_any_number_of_documents():
    function = torch.compile(attention_function, backend="aot_eager", fullgraph=True)
    q, k, v = qkv("cpu", 1, 1, 1100, 8)
    out, _ = function(Causal(), q, k, v, None, position_ids=torch.zeros(1, 1100, dtype=int))
    assert torch.equal(out, v.transpose(1, 2))


@pytest.mark.parametrize(
    ("of_queries", "of_keys"),
    [([0, 3, 6], None), ([0, 9, 5, 18], None), ([4, 9, 18], None), ([0, 9, 18], [0, 8, 18])],
)
def test_offsets_that_do_not_describe_the_batch_are_refused(of_queries, of_keys):
    offsets = {"cu_seq_lens_q": of_queries, "cu_seq_lens_k": of_keys or of_queries}
    offsets = {name: torch.tensor(x) for name, x in offsets.items()}
    with pytest.raises(ValueError, match="cu_seq_lens"):
        attention_function(Causal(), *qkv("cpu", rows=9), None, **offsets)


@torch.no_grad()
def test_chunks_counted_from_the_start_of_the_row_are_refused():
    sizes = {"intermediate_size_mlp": 64, "num_local_experts": 2, "attention_chunk_size": 8}
    config = transformers.Llama4TextConfig(**DECODER, **sizes, attn_implementation="vidrial")
    with pytest.raises(ValueError, match="attention_chunk_size"):
        transformers.Llama4ForCausalLM(config)(**flattened(row("cpu")))
