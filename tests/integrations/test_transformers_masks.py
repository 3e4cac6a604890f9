"""No mask of (L, S) is built for what a pattern can say, and the pattern says the same."""

import random

import pytest
import torch
import transformers
from support import math_sdpa, qkv
from test_transformers import DECODER, LENGTH, assert_as_accurate, build, text
from test_transformers_documents import flattened, row
from transformers import masking_utils
from watching import params_of_calls

from torch_vidrial.integrations.transformers import attention_function, masks
from torch_vidrial.integrations.transformers.lazy_mask import LazyMask

pytestmark = pytest.mark.emulates(0)
CREATORS = [
    masking_utils.create_causal_mask,
    masking_utils.create_sliding_window_causal_mask,
    masking_utils.create_chunked_causal_mask,
    masking_utils.create_bidirectional_mask,
    masking_utils.create_bidirectional_sliding_window_mask,
]


def random_call(chance):
    """A creator, and its arguments after the config."""
    create, rows = chance.choice(CREATORS), chance.randint(2, 12)
    size = chance.randint(1, 14)
    config = transformers.MistralModel.config_class(**DECODER, sliding_window=size)
    config.attention_chunk_size = size if "chunked" in create.__name__ else None
    causal, past, cache, positions = "bidirectional" not in create.__name__, 0, None, None
    if causal and chance.random() < 0.6:
        if "sliding" not in create.__name__:
            config.sliding_window = None
        cache, past = transformers.DynamicCache(config=config), chance.choice([0, 3, 9])
        if chance.random() < 0.5:
            cache = transformers.StaticCache(config=config, max_cache_len=30)
        if past:
            cache.update(*torch.zeros(2, 2, 1, past, 64), 0)
    live = chance.choice([None, torch.ones(2, past + rows), torch.rand(2, past + rows) < 0.8])
    if causal and cache is None and live is None:
        positions = torch.stack([torch.arange(rows) % chance.randint(2, 13) for _ in range(2)])
    arguments = [torch.zeros(2, rows, 1), live, *([cache, positions] if causal else [])]
    return create, config, arguments


@pytest.mark.parametrize("traced", [False, True])
def test_a_lazy_mask_is_the_mask_of_sdpa(traced, monkeypatch):
    if traced:
        for module in masks, masks.patterns:
            monkeypatch.setattr(module, "is_tracing", lambda x: True)
    original, lazy = masking_utils.sdpa_mask, 0

    def never_skipping(*args, **options):
        skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return original(*args, **options | skips)

    monkeypatch.setitem(
        masking_utils.AttentionMaskInterface._global_mapping, "sdpa", never_skipping
    )
    for seed in range(300):
        torch.manual_seed(seed)
        create, config, arguments = random_call(random.Random(seed))
        config._attn_implementation = "sdpa"
        expected = create(config, *arguments)
        config._attn_implementation = "vidrial"
        try:
            mask = create(config, *arguments)
        except ValueError as error:
            assert "attention_chunk_size" in str(error)
            continue
        if mask is None:
            assert expected.all(), seed
            continue
        lazy += 1
        assert isinstance(mask, LazyMask) and torch.equal(mask.dense(), expected), seed
        rows = slice(-1 - seed % expected.shape[2], None)
        q, k, v = qkv("cpu", 2, 1, expected.shape[2], 4, keys=expected.shape[3], dtype=torch.double)
        out, _ = attention_function(torch.nn.Module(), q[:, :, rows], k, v, mask[:, :, rows, :])
        torch.testing.assert_close(out.transpose(1, 2), math_sdpa(q, k, v, expected)[:, :, rows])
    assert lazy > 200


def batch_of(form, device="cpu"):
    if form in ("none", "right", "left"):
        return text(device, form)
    batch = flattened(row(device), return_flash_attn_kwargs=form == "offsets")
    return batch | (
        {"attention_mask": text(device, "right")["attention_mask"][1:]} if form == "both" else {}
    )


class Squares(torch.utils._python_dispatch.TorchDispatchMode):
    """Lists the ops whose results have a query's and a key's dimension. Ours are opaque to it."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self.found += [op] * (torch.is_tensor(out) and is_square(out))
        return out


def is_square(x):
    return x.dim() >= 2 and x.shape[-2] == LENGTH and x.shape[-1] in (LENGTH, LENGTH + 5)


FORMS = ["none", "right", "left", "positions", "offsets", "both"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
@torch.no_grad()
def test_eager_mode_builds_no_mask(cache, form):
    model, options = build("gemma2", "cpu")[0], {"use_cache": cache != "none"}
    if cache == "static":
        options["past_key_values"] = transformers.StaticCache(model.config, LENGTH + 5)
    with Squares() as squares, params_of_calls() as seen:
        model(**batch_of(form), **options)
    assert not squares.found and [p.left for p in seen] == [7, None]
    assert all((p.q_offsets is not None) == (form in ("positions", "offsets")) for p in seen)


@pytest.mark.parametrize(
    ("name", "form"),
    [("gemma2", "left"), ("gemma2", "offsets"), ("gemma2", "both"), ("bert", "right")],
)
def test_a_graph_builds_no_mask(name, form):
    values = []

    def back_end(graph, inputs):
        for part in graph.modules():
            values.extend(node.meta.get("example_value") for node in part.graph.nodes)
        return graph

    ours = build(name, "cpu")[0]
    if name == "bert":  # which passes its mask by position
        ours.gradient_checkpointing_enable()
    torch.compiler.reset()
    batch = batch_of(form) | {"use_cache": False}
    logits = torch.compile(ours.train(), backend=back_end, fullgraph=True)(**batch).logits
    assert len(values) > 50 and not any(torch.is_tensor(x) and is_square(x) for x in values)
    live = batch.get("attention_mask", torch.ones(1, LENGTH)).bool()
    torch.testing.assert_close(logits[live], ours(**batch).logits[live])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_offloading_carry_the_mask(device, reentrant):
    ours, plain, exact = build("bert", device)
    inputs = text(device, "right")

    def gradient(model):
        model(**inputs).logits.float().square().mean().backward()
        return model.bert.encoder.layer[0].attention.self.value.weight.grad

    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with torch.autograd.graph.save_on_cpu():
        assert_as_accurate(*map(gradient, (ours.train(), plain, exact)))


@torch.no_grad()
def test_a_compiled_prefill_into_a_static_cache(device):
    ours, plain, exact = build("llama", device)
    torch.compiler.reset()
    ids, live = text(device, "left").values()
    cache = transformers.StaticCache(config=ours.config, max_cache_len=64)
    cache.early_initialization(2, 1, 64, torch.bfloat16, device)
    step = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=False)
    padded = torch.nn.functional.pad(live, (0, 64 - LENGTH))
    logits = [step(x, padded, past_key_values=cache).logits for x in ids.chunk(2, 1)]
    all_three = torch.cat(logits, 1), plain(ids, live).logits, exact(ids, live).logits
    assert_as_accurate(*(x[live.bool()] for x in all_three))


def test_layers_that_are_compiled_alone_take_new_lengths():
    ours, graphs = build("mistral", "cpu")[0], []
    torch.compiler.reset()
    ours.model.layers[0].compile(
        backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for length in 40, 30, 45:
        ours(
            **{name: x[:, :length].clone() for name, x in text("cpu", "left").items()},
            use_cache=False,
        )
    assert len(graphs) == 1


@torch.no_grad()
def test_the_mask_outlasts_a_graph_break():
    ours, inputs = build("mistral", "cpu")[0], batch_of("both")
    ours.model.layers[1].register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager")
    torch.testing.assert_close(compiled(**inputs).logits, ours(**inputs).logits)


def padded_mask():
    config = transformers.LlamaModel.config_class(attn_implementation="vidrial")
    live = torch.tensor([[0, 1, 1]])
    return masking_utils.create_causal_mask(config, torch.zeros(1, 3, 1), live, None)


@pytest.mark.parametrize(
    "use",
    [
        lambda m: ~m,
        lambda m: torch.ones(3) * m + (1 - m.to(torch.float32)),
        lambda m: torch.ones(3, 3).masked_fill(mask=m[0, 0], value=2) + m.float().sum(),
        lambda m: torch.cat([m, m], dim=-1),
        lambda m: m[:, :, :2, :] & m[..., 1:, :],
        lambda m: torch.where(m == 0, 5, m[..., :3]) + m[..., 1:2],
    ],
)
def test_a_model_that_computes_with_its_mask_gets_a_tensor(use):
    expected = use(torch.tensor([[[[0, 0, 0], [0, 1, 0], [0, 1, 1]]]]).bool())
    assert torch.equal(use(padded_mask()), expected)


def test_a_mask_follows_its_layer_to_another_device():
    moved = padded_mask().to("meta", non_blocking=True)
    assert moved.pattern.live.is_meta and moved.device.type == "meta"


@pytest.mark.parametrize("edit", [lambda m: m.__setitem__(0, True), lambda m: m.fill_(True)])
def test_an_edit_in_place_is_refused(edit):
    with pytest.raises(ValueError, match="in place"):
        edit(padded_mask())


@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function"])
def test_a_model_s_own_function_gets_a_dense_mask(overlay):
    own = {overlay: masking_utils.packed_sequence_mask_function(torch.tensor([[1, 0, 1]]))}
    ours, theirs = (
        masking_utils.create_causal_mask(
            transformers.LlamaModel.config_class(attn_implementation=name),
            torch.zeros(1, 3, 1),
            None,
            None,
            **own,
        )
        for name in ("vidrial", "sdpa")
    )
    assert torch.is_tensor(ours) and torch.equal(ours, theirs)
