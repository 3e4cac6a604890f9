"""experts_implementation="vidrial", against each model's eager experts."""

import copy

import pytest
import torch
import transformers
from support import captured, never_synchronising
from torch.utils.flop_counter import FlopCounterMode

import torch_vidrial.integrations.transformers  # noqa: F401

pytestmark = pytest.mark.emulates(0)
TOKENS, HIDDEN, INNER, EXPERTS, CHOSEN = 75, 128, 64, 6, 2
SIZES = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 2}
LOCAL, INNER_SIZE = {"num_local_experts": EXPERTS}, {"moe_intermediate_size": INNER}
# The class of the experts, and its config's class and options.
LAYOUTS = {
    "gated": ("mixtral.MixtralExperts", "MixtralConfig", LOCAL),
    "transposed, with biases": ("gpt_oss.GptOssExperts", "GptOssConfig", LOCAL),
    "not gated": (
        "nemotron_h.NemotronHExperts",
        "NemotronHConfig",
        {"n_routed_experts": EXPERTS, **INNER_SIZE},
    ),
    "with a norm": ("ergo.ErgoExperts", "ErgoConfig", {"num_experts": EXPERTS, **INNER_SIZE}),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def build(layout, device):
    """In bfloat16 ours and the eager one, and that in float32."""
    path, config_name, options = LAYOUTS[layout]
    family, name = path.split(".")
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = getattr(transformers, config_name)(**SIZES, **options, experts_implementation="eager")
    plain = getattr(module, name)(config)
    for x in plain.parameters():
        x.detach().normal_(std=0.1)
    ours = copy.deepcopy(plain.to(device, torch.bfloat16))
    ours.config._experts_implementation = "vidrial"
    return ours, plain, copy.deepcopy(plain).float()


def routed(device):
    """The second expert gets no token."""
    scores = torch.rand(TOKENS, EXPERTS, device=device)
    scores[:, 1] = 0
    weights, index = scores.bfloat16().topk(CHOSEN)
    return torch.randn(TOKENS, HIDDEN, device=device).bfloat16(), index, weights


def trained(experts, x, index, weights, forward=None):
    x, weights = (
        y.to(experts.down_proj.dtype).requires_grad_() for y in (x.clone(), weights.clone())
    )
    out = (experts if forward is None else forward)(x, index, weights)
    d_out = torch.arange(out.numel(), device=out.device).sin().bfloat16().view(out.shape)
    return [out, *torch.autograd.grad(out, [x, weights, *experts.parameters()], d_out.to(out))]


def assert_as_accurate(found, plain, exact):
    for position, (x, narrow, wide) in enumerate(zip(found, plain, exact, strict=True)):
        assert x.shape == wide.shape and x.dtype == narrow.dtype
        assert (x - wide).norm() <= 2 * (narrow - wide).norm() + 2**-8 * wide.norm(), position


@every_layout
def test_results_and_gradients(device, layout):
    inputs = routed(device)
    assert_as_accurate(*(trained(experts, *inputs) for experts in build(layout, device)))


@every_layout
def test_in_float32_it_is_the_same_function(layout):
    (ours, _, exact), inputs = build(layout, "cpu"), routed("cpu")
    found, wanted = trained(ours.float(), *inputs), trained(exact, *inputs)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@every_layout
def test_the_experts_of_other_ranks_add_nothing(device, layout):
    (ours, *stock), (x, index, weights) = build(layout, device), routed(device)
    elsewhere = index >= EXPERTS - 2
    weights = weights.masked_fill(elsewhere, 0)
    found = trained(ours, x, index.masked_fill(elsewhere, EXPERTS), weights)
    plain, exact = (trained(experts, x, index, weights) for experts in stock)
    plain[2][elsewhere] = exact[2][elsewhere] = 0
    assert_as_accurate(found, plain, exact)
    assert not found[2][elsewhere].any()


@pytest.mark.gpu_cases(0)
def test_compiled_training(device):
    torch.compiler.reset()
    (ours, *stock), inputs = build("transposed, with biases", device), routed(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    found = trained(ours, *inputs, torch.compile(ours, fullgraph=True, backend=backend))
    assert_as_accurate(found, *(trained(experts, *inputs) for experts in stock))


def test_autocast(device):
    exact, (x, index, weights) = build("gated", device)[2], routed(device)
    ours = copy.deepcopy(exact)
    ours.config._experts_implementation = "vidrial"
    with torch.autocast(device, torch.bfloat16):
        found, narrow = (trained(experts, x, index, weights) for experts in (ours, exact))
    assert_as_accurate(found, narrow, trained(exact, x, index, weights))


def test_no_tokens():
    x, index, weights = (y[:0] for y in routed("cpu"))
    out, *gradients = trained(build("transposed, with biases", "cpu")[0], x, index, weights)
    assert out.shape == (0, HIDDEN) and not any(y.any() for y in gradients)


@pytest.mark.gpu
def test_it_never_waits_for_the_gpu_and_one_graph_serves_every_routing():
    (ours, *stock), inputs = build("transposed, with biases", "cuda"), routed("cuda")
    trained(ours, *inputs)
    with never_synchronising():
        trained(ours, *inputs)
    with torch.no_grad():
        replay = captured(lambda: ours(*inputs))
        for old, new in zip(inputs, routed("cuda"), strict=True):
            old.copy_(new)
        x, index, weights = inputs
        plain, exact = ([y(x.to(y.down_proj), index, weights)] for y in stock)
        assert_as_accurate([replay()], plain, exact)


def test_a_model_chooses_it_by_name():
    small = {"num_hidden_layers": 1, "num_key_value_heads": 1, "vocab_size": 96}
    config = transformers.MixtralConfig(**SIZES, **LOCAL, **small)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="vidrial")
    ids = torch.randint(96, (2, 9))
    with FlopCounterMode(display=False) as counter:
        logits = model(ids).logits
    flops = counter.get_flop_counts()["Global"][torch.ops.vidrial.grouped_matmul]
    assert flops == 6 * ids.numel() * config.num_experts_per_tok * HIDDEN * INNER
    model.set_experts_implementation("eager")
    torch.testing.assert_close(logits, model(ids).logits)
