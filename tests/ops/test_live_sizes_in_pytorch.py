"""The matrix products and the calls whose sizes live on the device, as citizens of PyTorch."""

import pytest
import torch
from ragged import integers, offsets_of, paged
from support import never_synchronising, qkv

import torch_vidrial as tv
from torch_vidrial.ops.attention.kernels import cases

pytestmark = pytest.mark.emulates(0)


def matmul(device, n, dtype):
    a, b = (torch.randn(3, *shape, device=device).to(dtype) for shape in ((200, n), (n, 328)))
    return lambda a, b, k: tv.matmul(a, b, k=k), (a, b, integers([n, 0, 70], device))


def skinny(device, n, dtype):
    a, b = (torch.randn(*shape, device=device).to(dtype) for shape in ((3, 2 * n), (2 * n, 328)))
    return lambda a, b, k: tv.matmul(a, b, k=k), (a, b, integers(n + 9, device))


def dual(device, n, dtype):
    shapes = (2, n, 264), (264, 328), (264, 328)
    return tv.dual_matmul, [torch.randn(shape, device=device).to(dtype) / 4 for shape in shapes]


def grouped(device, n, dtype):
    a, b = (torch.randn(shape, device=device).to(dtype) for shape in ((n, 264), (3, 264, 328)))
    offs = integers([70, 70, n - 9], device)
    return lambda a, b, offs: tv.grouped_matmul(a, b, offs=offs), (a, b, offs)


def nvfp4(device, n, dtype):
    weight = tv.nvfp4.quantize(torch.randn(72, 256, device=device))
    return tv.nvfp4.matmul, (torch.randn(n, 256, device=device).to(dtype), *weight)


def decode(device, n, dtype):
    inputs = qkv(device, 3, 4, 1, 128, keys=n, key_heads=2, dtype=dtype)
    return lambda q, k, v, n: tv.attention(q, k, v, kv_lengths=n), (
        *inputs,
        integers([n, 0, 70], device),
    )


def masked(device, n, dtype):
    mask = torch.arange(n, device=device) < 70
    return tv.scaled_dot_product_attention, (*qkv(device, 3, 4, 1, 128, keys=n, dtype=dtype), mask)


def pages(device, n, dtype):
    q, k, v = qkv(device, 3, 4, 1, 128, keys=n, dtype=dtype)

    def run(q, k, v, table, lengths):
        return tv.attention(q, k, v, page_table=table, kv_lengths=lengths)

    return run, (q, *paged(k, v, 16), integers([n, 0, 70], device))


def padded(device, n, dtype):
    def run(q, k, v, lengths):
        return tv.attention(q, k, v, causal=True, q_lengths=lengths, kv_lengths=lengths)

    return run, (*qkv(device, 3, rows=n, dtype=dtype), integers([n, 0, 70], device))


def packed(device, n, dtype):
    def run(q, k, v, offsets):
        return tv.varlen_attention(q, k, v, offsets, offsets, causal=True)

    inputs = torch.randn(3, n, 4, 64, device=device).to(dtype)
    return run, (*(x.clone() for x in inputs), offsets_of([70, 0, *[9] * (n // 50)], device))


TRAINED = matmul, skinny, dual, grouped, padded, packed
every_call = pytest.mark.parametrize("make", [*TRAINED, nvfp4, decode, masked, pages])


def results(make, function, inputs):
    if make not in TRAINED:
        return [function(*inputs)]
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], out.detach())]


@pytest.mark.gpu
@every_call
@pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning", "ignore:Synchronization debug")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=["kernel", "fallback"])
def test_no_call_synchronises(make, dtype, request):
    if dtype == torch.float64:
        request.getfixturevalue("lenient")
    function, inputs = make("cuda", 264, dtype)
    with never_synchronising():
        found = results(make, function, inputs)
    assert all(x.isfinite().all() for x in found)


def assert_compiles_once(make, device, dtype):
    torch.compiler.reset()
    function, _ = make(device, 200, dtype)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, n in (("default", 232), ("fail_on_recompile", 264)):
        inputs = make(device, n, dtype)[1]
        with torch.compiler.set_stance(stance):
            found = results(make, compiled, inputs)
        torch.testing.assert_close(found, results(make, function, inputs))


@every_call
def test_one_compiled_graph_serves_every_capacity(device, make):
    assert_compiles_once(make, device, torch.bfloat16)


@pytest.mark.parametrize("make", TRAINED)
@pytest.mark.sampled(3)
def test_the_formulas_compile_too(make):
    assert_compiles_once(make, "cpu", torch.float32)


def test_inductor_compiles_the_products():
    def step(a, b, offs, *weight):
        hidden = tv.dual_matmul(a, b[0], b[1])
        by_columns = tv.grouped_matmul(b, hidden.T, offs=offs)
        return tv.nvfp4.matmul(by_columns[:, :256].detach(), *weight), by_columns

    a, b, offs = grouped("cpu", 300, torch.float32)[1]
    inputs = a, b.requires_grad_(), offs, *nvfp4("cpu", 1, torch.float32)[1][1:]
    found, expected = (f(*inputs) for f in (torch.compile(step, fullgraph=True), step))
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(x[1].sum(), b) for x in (found, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.gpu
def test_reduce_overhead_follows_the_sizes():
    def step(a, b, k, q, keys, values):
        return tv.matmul(a, b, k=k), tv.attention(q, keys, values, kv_lengths=k)

    (a, b, k), (*inputs, _) = (make("cuda", 264, torch.bfloat16)[1] for make in (matmul, decode))
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    for length in (1, 264, 0, 65):
        k.fill_(length)
        assert all(map(torch.equal, compiled(a, b, k, *inputs), step(a, b, k, *inputs)))


@pytest.mark.parametrize(
    "case", [{"padded": True}, {"packed": True}, {"length": 1, "page_size": 16}]
)
def test_opcheck_of_attention(device, case):
    shape = {"batch": 2, "heads": 4, "length": 150, "keys": 160, "causal": True}
    size = 128 if "page_size" in case else 64
    q, k, v, *rest = cases.example(device, head_size=size, **shape | case)
    leaves = [x.detach().requires_grad_("page_size" not in case) for x in (q, k, v)]
    assert set(
        torch.library.opcheck(torch.ops.vidrial.attention.default, (*leaves, *rest)).values()
    ) == {"SUCCESS"}


def test_opcheck_of_the_products(device):
    def trained(make):
        inputs = make(device, 264, torch.bfloat16)[1]
        return [x.requires_grad_(x.is_floating_point()) for x in inputs]

    (a, b, k), (x, *weights) = trained(matmul), trained(dual)
    tokens, codes, scales, global_scale = nvfp4(device, 3, torch.bfloat16)[1]
    packed, experts = (codes, scales.view(torch.uint8), global_scale), trained(grouped)
    for name, *inputs in (
        ("matmul", a, b, None, k[0], k),
        ("dual_matmul", x[0].detach(), *weights, "silu", True),
        ("grouped_matmul", *experts),
        ("grouped_matmul", experts[1].mT, experts[0].T, experts[2]),
        ("nvfp4_matmul", tokens, *packed),
        ("nvfp4_quantize", tokens, global_scale),
        ("nvfp4_dequantize", *packed, torch.float16),
    ):
        report = torch.library.opcheck(getattr(torch.ops.vidrial, name).default, tuple(inputs))
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("make", [dual, grouped, nvfp4, padded, packed, pages])
def test_vmap(device, make):
    function, (q, *rest) = make(device, 150, torch.bfloat16)
    queries = torch.stack([q, -q])
    found = torch.vmap(lambda q: function(q, *rest))(queries)
    torch.testing.assert_close(
        found, torch.stack([function(q, *rest) for q in queries]), atol=0.02, rtol=0
    )
