"""Continuous batching with attn_implementation="vidrial", against `generate` with "eager"."""

import contextlib
import copy
import dataclasses

import pytest
import torch
import transformers
from devices import MULTIPROCESSORS, emulating, gpu_of, on_kernels
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig, masking_utils
from transformers.generation.continuous_batching import cache
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
from transformers.generation.continuous_batching.model_runner import ModelRunner

import torch_vidrial as tv
from torch_vidrial.integrations.transformers import continuous_batching
from torch_vidrial.ops.attention.op import op

pytestmark = pytest.mark.emulates(0)
WORDS, NEW, PAGE = 96, 9, 16
# Some are shorter than the window, one outgrows it while it decodes, and some take several chunks.
LENGTHS, WINDOW = (3, 70, 1, 17, 45), 20
# Weights this large give scores of about 1 and more, so that a wrong key changes the tokens.
SIZES = {
    **{"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": WORDS},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64},
    **{"initializer_range": 0.1, "tie_word_embeddings": False, "eos_token_id": None},
}
MODELS = {
    "Llama": {},
    "Mistral": {"sliding_window": WINDOW},
    "Gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "num_hidden_layers": 3},
    # Each token takes both experts, so that no rounding changes the routing.
    "GptOss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
}
_FIELDS = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
PAGES = {"page_size" if "page_size" in _FIELDS else "block_size": PAGE, "num_blocks": 64}
GREEDY = {"max_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}


def build(name, device):
    """Ours, in bfloat16 for the kernels, and the eager model in float32."""
    model_class = getattr(transformers, f"{name}ForCausalLM")
    stock = {"attn_implementation": "eager", "experts_implementation": "eager"}
    eager = model_class(model_class.config_class(**SIZES | MODELS[name], **stock)).eval()
    for key, x in eager.named_parameters():
        if key.endswith("sinks"):
            x.detach().normal_(2)
    ours = copy.deepcopy(eager.to(device, torch.bfloat16))
    ours.set_attn_implementation("vidrial")
    if name == "GptOss":  # eager experts wait for the GPU, which a graph cannot
        ours.set_experts_implementation("vidrial")
    return ours if on_kernels(device) else ours.float(), eager.float()


def prompts_of(lengths=LENGTHS):
    return [torch.randint(3, WORDS, (n,)).tolist() for n in lengths]


def options_of(**changes):
    usual = {"max_batch_tokens": 48, "use_cuda_graph": False}
    return ContinuousBatchingConfig(**PAGES | usual | changes)


@pytest.fixture(autouse=True)
def _enough_memory(monkeypatch):
    """transformers 5.17 finds none on a CPU without psutil, and little on a shared GPU."""
    if handler := getattr(cache, "PagedAttentionMemoryHandler", None):
        monkeypatch.setattr(handler, "get_available_memory", lambda _: 1 << 30)


@pytest.fixture
def calls(monkeypatch):
    """The kind of each call of the op on a cache. The manager's thread emulates if ours does."""
    found, dispatch, loop = [], op.dispatch, ContinuousBatchingManager._run_generation_loop
    arch = gpu_of("cpu").arch.rstrip("a") if emulating() else None

    def watched(p):
        assert p.mask is None
        if p.page_table is not None and p.kv_lengths is not None and p.q.shape[2] == 1:
            found.append("paged")
        elif p.q_offsets is not None:
            found.append("packed")
        return dispatch(p)

    def emulated_loop(*arguments, **named):
        with (
            tv.emulate(arch, multiprocessors=MULTIPROCESSORS) if arch else contextlib.nullcontext()
        ):
            loop(*arguments, **named)

    monkeypatch.setattr(op, "dispatch", watched)
    monkeypatch.setattr(ContinuousBatchingManager, "_run_generation_loop", emulated_loop)
    return found


def generated(model, prompts, warmup=False, **changes):
    config = GenerationConfig(**GREEDY, eos_token_id=-1)
    results = model.generate_batch(prompts, config, options_of(**changes), warmup=warmup).values()
    assert [result.error for result in results] == [None] * len(prompts)
    return [result.generated_tokens for result in results]


@torch.no_grad()
def assert_greedy(ours, eager, prompts, answers):
    """The tokens are eager's. In bfloat16, a near tie may go the other way."""
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer) == NEW
        ids = torch.tensor([prompt + answer], device=eager.device)
        if ours.dtype == torch.float32:
            start = ids[:, :-NEW]
            assert eager.generate(start, attention_mask=start > 0, **GREEDY).equal(ids)
        else:
            logits = eager(ids).logits[0, -NEW - 1 : -1]
            assert (logits.amax(1) - logits.gather(1, ids[0, -NEW:, None])[:, 0]).max() < 0.25


def check(name, device, **changes):
    (ours, eager), prompts = build(name, device), prompts_of()
    assert_greedy(ours, eager, prompts, generated(ours, prompts, **changes))
    assert ours.config._attn_implementation == "vidrial"


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.emulates(1)
@pytest.mark.gpu_cases(2)
def test_chunked_prefill_is_packed_and_decode_is_paged(device, calls, name):
    check(name, device)
    assert calls[0] == "packed" and calls[-1] == "paged"
    assert calls.count("paged") >= 2 * (NEW - 1)


@pytest.mark.parametrize("name", ["Llama", "GptOss"])
def test_padded_steps(device, calls, monkeypatch, name):
    """A GPU replays graphs, and overlaps its steps. Elsewhere the steps are only padded alike."""
    init = ModelRunner.__init__

    def padding(runner, *arguments, **named):
        init(runner, *arguments, **named)
        runner.pad_inputs = True

    if device == "cpu":
        monkeypatch.setattr(ModelRunner, "__init__", padding)
    sizes = {"q_padding_interval_size": 32, "kv_padding_interval_size": 128}
    check(name, device, warmup=not emulating(), use_cuda_graph=None, **sizes)
    assert {"packed", "paged"} == set(calls)


@pytest.mark.gpu
def test_graphs_and_overlap_are_the_default():
    ours = build("Llama", "cuda")[0]
    options = ContinuousBatchingConfig(**PAGES, max_batch_tokens=256)
    resolved = ours.init_continuous_batching(None, options).continuous_batching_config
    assert resolved.use_cuda_graph == (True, True) and resolved.use_async_batching


@pytest.mark.gpu
def test_a_step_waits_for_inputs_that_come_late(monkeypatch):
    original = ContinuousBatchingIOs.get_model_kwargs

    def late(self, *arguments, **named):
        kept = self.position_ids.clone()
        self.position_ids.zero_()
        torch.cuda._sleep(20_000_000)
        self.position_ids.copy_(kept)
        return original(self, *arguments, **named)

    monkeypatch.setattr(ContinuousBatchingIOs, "get_model_kwargs", late)
    check("Llama", "cuda")


@pytest.mark.parametrize("width", [0, 2])
def test_requests_that_outgrow_the_table_are_packed(calls, width):
    check("Gemma2", "cpu", max_blocks_per_request=width)
    assert calls[-1] == "packed"


def test_a_manager_shares_prefixes(device, calls):
    ours, eager = build("Llama", device)
    start, *ends = prompts_of([2 * PAGE + 3, 5, 9])
    prompts, answers, lengths = [start + end for end in ends], [], []
    ours.model.embed_tokens.register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[1]))
    manager = ours.init_continuous_batching(
        GenerationConfig(**GREEDY, eos_token_id=-1), options_of()
    )
    manager.start()
    try:
        for prompt in prompts:
            lengths.clear()
            manager.add_request(prompt)
            answers.append(manager.get_result(timeout=300).generated_tokens)
    finally:
        manager.stop()
    assert lengths[0] == len(prompts[1]) - 2 * PAGE and calls[-1] == "paged"
    assert_greedy(ours, eager, prompts, answers)


def test_no_mask_is_built(monkeypatch):
    functions = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
    ours, shapes, function = build("Gemma2", "cpu")[0], [], functions["vidrial"]

    def watched(batch_size, q_length, *arguments, **named):
        shapes.append(q_length)
        return function(batch_size, q_length, *arguments, **named)

    monkeypatch.setitem(functions, "vidrial", watched)
    generated(ours, prompts_of())
    assert set(shapes) <= {16}  # 5.27 first finds the shapes of the keys, on so many tokens


@pytest.mark.sampled(0)
def test_compiled_decode():
    torch.compiler.reset()
    # With no GPU, PyTorch 2.11 crashes in a backward once the first thread to compile has ended.
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    config = CompileConfig(backend="aot_eager", mode=None, fullgraph=False)
    (ours, eager), prompts = build("Mistral", "cpu"), prompts_of([17, 5])
    assert_greedy(ours, eager, prompts, generated(ours, prompts, decode_compile_config=config))


def test_other_back_ends_are_left_alone(calls):
    (ours, eager), prompts = build("Mistral", "cpu"), prompts_of([17, 5])
    ours.set_attn_implementation("eager")
    assert_greedy(ours, eager, prompts, generated(ours, prompts))
    assert not calls


def test_a_name_that_transformers_lacks_is_reported(monkeypatch):
    monkeypatch.setattr(continuous_batching, "_missing", [])
    continuous_batching._wrap("model_runner.Gone", print, "step")
    continuous_batching._wrap("initialization", print, "gone")
    with pytest.raises(RuntimeError, match=r"needs model_runner.Gone.step, initialization.gone"):
        build("Llama", "cpu")[0].init_continuous_batching()


def test_a_model_s_own_mask_is_refused():
    ours = build("Llama", "cpu")[0]
    own = {"attention_mask": torch.zeros(1, 1, 3, 3)}
    ours.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, x, named: (x, named | own) if "write_index" in named else None, with_kwargs=True
    )
    config = GenerationConfig(**GREEDY, eos_token_id=-1)
    with ours.continuous_batching_context_manager(
        config, continuous_batching_config=options_of()
    ) as manager:
        manager.add_request([3, 4, 5])
        assert "with the mask or bias of LlamaAttention" in manager.get_result(timeout=60).error
