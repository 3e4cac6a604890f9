"""The dual and the grouped product, a bias, NVFP4 activations, and the method for many rows."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from devices import by_device, gpu_of, on_kernels
from nvfp4_formula import decoded, weight_of
from support import kernels_launched, never_synchronising
from torch.utils.flop_counter import FlopCounterMode

import torch_vidrial as tv
from torch_vidrial.ops.nvfp4.kernels import conversion, expanded
from torch_vidrial.ops.nvfp4.kernels.configs import Tuning
from torch_vidrial.ops.nvfp4.kernels.product import product
from torch_vidrial.runtime import replay

K = 272


def for_a_gpu(*values):
    """A case that the reference would take too long for, as would the emulator."""
    return pytest.param(*values, marks=[pytest.mark.not_emulated, pytest.mark.kernels])


def random(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def assert_is(out, formula, *inputs):
    """Of tensors and Quantized."""
    exact = [decoded(*x) if isinstance(x, tuple) else x.double() for x in inputs]
    plain = formula(*(x.to(out.dtype) for x in exact))
    tv.testing.assert_accurate(out, exact=formula(*exact), plain=plain, inputs=exact[:1])


def gated(activation=F.silu):
    return lambda a, gate, up: activation(F.linear(a, gate)) * F.linear(a, up)


def routed(ends):
    def formula(a, weights, biases=None):
        out = a.new_zeros(len(a), weights.shape[1])
        for group, rows in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
            bias = None if biases is None else biases.expand(len(ends), -1)[group]
            out[rows] = F.linear(a[rows], weights[group], bias)
        return out

    return formula


def check_dual(a, n, activation="silu", formula=F.silu):
    device, k = a[0].device, 2 * a.codes.shape[-1] if isinstance(a, tuple) else a.shape[-1]
    gate, up = weight_of(device, n, k), weight_of(device, n, k)
    out = tv.nvfp4.dual_matmul(a, gate, up, activation=activation)
    assert_is(out, gated(formula), a, gate, up)


def check_grouped(a, weights, ends, *bias, **options):
    offs = torch.tensor(ends, device=weights.codes.device)
    out = tv.nvfp4.grouped_matmul(a, *weights, offs=offs, bias=(*bias, None)[0], **options)
    assert_is(out, routed(ends), a, weights, *bias)
    assert not out[ends[-1] :].any()
    return out


@pytest.fixture
def parts_expanded(monkeypatch):
    """Few rows count as many, and the scratch holds 256 lines of two weights. Lists their bytes."""
    sizes, expand = [], conversion.expand

    def counted(p):
        values = expand(p)
        if type(values) is torch.Tensor:
            sizes.append(values.nbytes)
        return values

    monkeypatch.setattr(expanded, "LEAST_ROWS", 20)
    monkeypatch.setattr(expanded, "LEAST_SUMS", 1)
    monkeypatch.setattr(expanded, "MOST_SCRATCH_BYTES", 2 * 256 * K * 2)
    monkeypatch.setattr(conversion, "expand", counted)
    replay.forget_all()
    yield sizes
    replay.forget_all()


@pytest.mark.parametrize(
    "shape",
    [
        (3, 203, 2096),
        (40, 77, K),
        for_a_gpu((16, 4096, 4096)),
        for_a_gpu((2000, 1000, K)),
        for_a_gpu((16, 16384, 4096)),
    ],
    ids=str,
)
def test_dual(device, shape):
    m, n, k = shape
    check_dual(random(device, m, k), n)


@pytest.mark.emulates(0)
def test_a_dual_product_takes_a_function_and_leading_dimensions(device):
    beta = torch.tensor(1.7, device=device)

    def swish(x):
        return x * torch.sigmoid(beta * x)

    check_dual(random(device, 2, 3, K, dtype=torch.float16), 72, swish, swish)


def test_the_named_activations():
    check_dual(random("cpu", 3, K), 72, "gelu", F.gelu)
    check_dual(random("cpu", 3, K), 72, "gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))


@pytest.mark.emulates(2)
@pytest.mark.parametrize(
    ("counts", "n", "k"),
    [
        ([0, 19, 0, 1, 0, 0, 2, 0], 203, 1040),
        ([i % 3 for i in range(70)], 24, 32),
        ([0, 0, 0], 72, K),
        ([100, 0, 7], 203, K),
        for_a_gpu([i % 29 for i in range(64)], 1536, 2048),
        for_a_gpu([3000, 1, 1500], 776, K),
    ],
    ids=["skewed", "many", "empty", "wide", "decode", "prefill"],
)
def test_grouped(device, counts, n, k):
    ends = list(itertools.accumulate(counts))
    a, weights = random(device, ends[-1] + 5, k), weight_of(device, len(counts), n, k)
    check_grouped(a, weights, ends, random(device, len(counts), n))


@pytest.mark.kernels
@pytest.mark.parametrize("case", [{"experts": 3, "bias": True}, {"dual": True}], ids=str)
def test_tall_tiles(device, case):
    """Which large weights get."""
    inputs = product.definition.example_inputs(device, {"m": 13, "n": 300, "k": 2064} | case)
    stages = 4 if gpu_of(device).hopper else 2
    assert tv.testing.check_configs(product, *inputs, tunings=[Tuning(2, 256, stages, mma_m=2)])


def test_experts_can_share_a_global_scale_and_a_bias(device):
    weights = tv.nvfp4.quantize(random(device, 3, 72, K), global_scale=torch.ones(1, device=device))
    check_grouped(random(device, 9, K), weights, [2, 2, 9], random(device, 72))


def test_a_nan_stays_in_its_group(device):
    a, weights = random(device, 12, K), weight_of(device, 3, 72, K)
    a[3], a[10:], weights.global_scale[2] = math.nan, math.nan, math.nan
    out = tv.nvfp4.grouped_matmul(a, *weights, offs=torch.tensor([3, 8, 10], device=device))
    assert out.isnan().any(1).nonzero()[:, 0].tolist() == [3, 8, 9]


def test_offsets_that_fall(device):
    a, weights = random(device, 12, K), weight_of(device, 3, 72, K)
    offs = torch.tensor([5, 3, 10], device=device)
    if on_kernels(device):
        assert tv.nvfp4.grouped_matmul(a, *weights, offs=offs).isnan().all()
    else:
        with pytest.raises(ValueError, match="offs must not fall"):
            tv.nvfp4.grouped_matmul(a, *weights, offs=offs)


@pytest.mark.emulates(0)
@pytest.mark.parametrize("rows", [5, for_a_gpu(50_000)])
def test_a_float32_result_is_not_rounded(device, rows):
    a, weights, bias = random(device, rows, K), weight_of(device, 2, 72, K), torch.randn(2, 72)
    out = check_grouped(a, weights, [2, rows], bias.to(device), out_dtype=torch.float32)
    assert out.dtype == torch.float32


def test_a_bias_is_added_even_to_an_empty_sum(device):
    for k in K, 0:
        a, weight, bias = random(device, 5, k), weight_of(device, 77, k), random(device, 77)
        assert_is(tv.nvfp4.matmul(a, *weight, bias=bias), F.linear, a, weight, bias)


@pytest.mark.parametrize("shape", [(6, K), (3, 2, K), for_a_gpu((50_000, K))], ids=str)
def test_nvfp4_activations(device, shape):
    a, weight = weight_of(device, *shape), weight_of(device, 72, K)
    out = tv.nvfp4.matmul(a, *weight)
    assert out.dtype == torch.bfloat16
    assert_is(out, F.linear, a, weight)
    check_dual(a, 72)
    if len(shape) == 2:
        check_grouped(a, weight_of(device, 2, 72, K), [1, shape[0] - 1])


@pytest.mark.emulates(0)
def test_nvfp4_activations_need_not_fit_float16_if_the_result_does(device):
    a, weight = (tv.nvfp4.quantize(x * torch.randn(6, K, device=device)) for x in (1e7, 1e-7))
    out, exact = tv.nvfp4.matmul(a, *weight, out_dtype=torch.float16), decoded(*weight).T
    exact = decoded(*a) @ exact
    tv.testing.assert_accurate(out, exact=exact, plain=exact.half())
    with torch.autocast(device, torch.float16):
        assert torch.equal(tv.nvfp4.matmul(a, *weight), out)


@pytest.mark.kernels
@pytest.mark.parametrize("n", [600, 603])
def test_grouped_weights_are_expanded_in_parts(device, parts_expanded, n):
    a, weights = weight_of(device, 70, K), weight_of(device, 2, n, K)
    check_grouped(a, weights, [9, 66], random(device, n, 2).T)
    assert len(parts_expanded) == 3 and max(parts_expanded) <= expanded.MOST_SCRATCH_BYTES


@pytest.mark.kernels
def test_dual_weights_are_expanded_in_parts(device, parts_expanded):
    check_dual(weight_of(device, 2, 35, K), 328)
    assert len(parts_expanded) == 4 and 2 * max(parts_expanded) <= expanded.MOST_SCRATCH_BYTES


def layer(a, gate, up, experts, offs):
    hidden = tv.nvfp4.dual_matmul(tv.nvfp4.quantize(a), gate, up)
    return tv.nvfp4.grouped_matmul(hidden, *experts, offs=offs)


def inputs_of_layer(device, rows):
    weights = weight_of(device, 64, K), weight_of(device, 64, K), weight_of(device, 2, 72, 64)
    return random(device, rows, K), *weights, torch.tensor([2, rows - 1], device=device)


@pytest.mark.not_emulated
def test_one_compiled_graph_serves_every_number_of_rows(device):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, rows in ("default", 5), ("fail_on_recompile", by_device(device, 50_000, 9)):
        inputs = inputs_of_layer(device, rows)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*inputs), layer(*inputs))


def test_a_function_compiles_as_the_activation():
    a, gate, up, *_ = inputs_of_layer("cpu", 5)

    def run(a):
        return tv.nvfp4.dual_matmul(a, gate, up, activation=lambda x: x.relu() ** 2)

    assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(a), run(a))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug")
@pytest.mark.parametrize("rows", [8, 50_000])
def test_one_cuda_graph_follows_the_offsets(rows):
    inputs, graph = inputs_of_layer("cuda", rows), torch.cuda.CUDAGraph()
    with never_synchronising():
        layer(*inputs)
    with torch.cuda.graph(graph):
        out = layer(*inputs)
    for ends in [0, rows], [rows - 3, rows - 3], [0, 0]:
        inputs[-1].copy_(torch.tensor(ends))
        graph.replay()
        assert torch.equal(out, layer(*inputs))


@pytest.mark.gpu
def test_few_rows_take_one_kernel_and_many_expand_the_weight_first():
    a, weight = random("cuda", 50_000, 256), weight_of("cuda", 64, 256)
    few, many = (lambda x=x: tv.nvfp4.dual_matmul(x, weight, weight) for x in (a[:5], a))
    assert kernels_launched(few) == ["vidrial_nvfp4_matmul"]
    assert set(kernels_launched(many)) == {"vidrial_nvfp4_expand", "vidrial_nvfp4_expanded_matmul"}


def test_flops_vmap_and_the_backward():
    a, *rest = inputs_of_layer("cpu", 5)
    with FlopCounterMode(display=False) as counter:
        layer(a, *rest)
    assert counter.get_total_flops() == 2 * 5 * 64 * (2 * K + 72)
    found = torch.vmap(lambda x: tv.nvfp4.dual_matmul(x, *rest[:2]))(torch.stack([a, -a]))
    assert torch.equal(found[1], tv.nvfp4.dual_matmul(-a, *rest[:2]))
    with pytest.raises(RuntimeError, match=r"tv\.nvfp4\.dual_matmul is forward only"):
        tv.nvfp4.dual_matmul(a.requires_grad_(), *rest[:2]).sum().backward()


def dual(a, weight, experts, offs, /, **changed):
    return tv.nvfp4.dual_matmul(**{"a": a, "gate": weight, "up": weight} | changed)


def grouped(a, weight, experts, offs, /, **changed):
    return tv.nvfp4.grouped_matmul(**{"a": a, **experts._asdict(), "offs": offs} | changed)


SMALL = tv.nvfp4.Quantized(
    torch.zeros(4, 16).byte(), torch.zeros(4, 2).to(torch.float8_e4m3fn), torch.ones(())
)
WRONG = {
    "up must be a tv.nvfp4.Quantized": (dual, {"up": torch.randn(8, 32)}),
    "gate and up must have one shape": (dual, {"up": SMALL}),
    "gate.scales must be float8": (dual, {"gate": SMALL._replace(scales=torch.ones(4, 2))}),
    "up.global_scale must be a tensor": (dual, {"up": SMALL._replace(global_scale=None)}),
    "one of silu, gelu": (dual, {"activation": "relu"}),
    "cannot be torch.float32": (dual, {"out_dtype": torch.float32}),
    "a.scales must be a tensor": (dual, {"a": SMALL._replace(scales=None)}),
    "a.global_scale must be one num": (dual, {"a": SMALL._replace(global_scale=torch.ones(4))}),
    "Quantized with its scales": (dual, {"a": SMALL.codes}),
    "but has torch.float8_e4m3fn": (grouped, {"a": torch.ones(4, 32).to(torch.float8_e4m3fn)}),
    r"one for each matrix, \(2,\)": (grouped, {"global_scale": torch.ones(3)}),
    "global_scale must be float32": (grouped, {"global_scale": torch.ones(2).half()}),
    r"must be \(G, N, K / 2\)": (grouped, SMALL._asdict()),
    "one end for each group": (grouped, {"offs": torch.tensor([1, 2, 3])}),
    "offs must be int32 or int64": (grouped, {"offs": torch.ones(2)}),
    "a must be a matrix": (grouped, {"a": torch.ones(2, 2, 32).bfloat16()}),
    r"bias must be \(8,\) or \(2, 8\)": (grouped, {"bias": torch.ones(8, 2)}),
    "bias must be the same or torch.float32": (grouped, {"bias": torch.ones(8).half()}),
    "out_dtype must be the same": (grouped, {"out_dtype": torch.float16}),
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments_are_named(message):
    call, changed = WRONG[message]
    weights = weight_of("cpu", 8, 32), weight_of("cpu", 2, 8, 32)
    with pytest.raises((TypeError, ValueError), match=message):
        call(random("cpu", 4, 32), *weights, torch.tensor([1, 4]), **changed)
