"""The three products on e4m3 operands, with every kind of scale."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from fp8_products import E4M3, Operand, assert_rounds, call, left, right
from products import sizes_of, sliced_product
from torch.utils.flop_counter import FlopCounterMode

import torch_vidrial as tv

# Most use the kernels that test_every_kernel.py builds: by block, in bfloat16 and of this shape.
pytestmark = pytest.mark.emulates(0)
M, N, K = 200, 328, 264
KINDS = "block", "row", "tensor"
ENDS = [70, 70, 75, 190]


def pair(device, m=M, n=N, k=K, by="block", batch=()):
    return left(device, *batch, m, k, by=by), right(device, *batch, k, n, by=by)


def poison(x, index):
    x.view(torch.uint8)[index] = 0x7F if x.dtype == E4M3 else 0xFF


def grouped(a, b, offs, bias=0):
    out = a.new_zeros(len(a), b.shape[-1])
    for group, (begin, end) in enumerate(itertools.pairwise([0, *offs])):
        out[begin:end] = (a[begin:end] @ b + bias)[group]
    return out


@pytest.mark.gpu_cases(4)
@pytest.mark.parametrize(("of_a", "of_b"), list(itertools.product(KINDS, KINDS)))
def test_any_two_kinds_of_scale(device, of_a, of_b):
    a, b = left(device, M, K, by=of_a), right(device, K, N, by=of_b)
    assert_rounds(call(tv.matmul, a, b), a.exact @ b.exact)


@pytest.mark.emulates(1)
def test_any_order_of_operands_and_scales(device):
    (a, b), k = pair(device), torch.tensor(K, device=device)
    orders = lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: x.contiguous()
    expected = call(tv.matmul, a, b, k=k)
    assert_rounds(expected, a.exact @ b.exact)
    for order in (*orders, lambda x: torch.stack([x, x], -1)[..., 1]):
        assert call(tv.matmul, *(Operand(*map(order, x)) for x in (a, b)), k=k).equal(expected)


@pytest.mark.gpu_cases(2)
@pytest.mark.parametrize(
    "shape", [(3, 333, 1031), (129, 77, 131), (333, 10, 1031), (1, 1, 1), (70, 100, 4100)], ids=str
)
@pytest.mark.parametrize("by", ["row", "block"])
def test_odd_sizes(device, shape, by):
    m, n, k = shape
    a, b = left(device, m, k, by=by), right(device, k, n, by=by, column_major=False)
    assert_rounds(call(tv.matmul, a, b), a.exact @ b.exact)


@pytest.mark.parametrize("shape", [(0, N, K), (M, 0, K), (M, N, 0)], ids=str)
@pytest.mark.parametrize("by", KINDS)
def test_empty_sizes(device, shape, by):
    a, b = pair(device, *shape, by=by)
    assert call(tv.matmul, a, b).equal((a.exact @ b.exact).bfloat16())
    ones = call(tv.matmul, a, b, epilogue=lambda x, row, col: x + 1)
    assert ones.shape == shape[:2] and (ones == 1).all()


def with_live_sizes(device, shape, by, **sizes):
    """Everything past them is NaN."""
    a, b = pair(device, *shape, by=by, batch=(len(sizes["m"]),))
    for i, (m, n, k) in enumerate(zip(*sizes.values(), strict=True)):
        for x, lines in (a.values[i], m), (b.values[i].T, n):
            poison(x, slice(lines, None)), poison(x, (..., slice(k, None)))
        a.scale[i, m:] = b.scale[i, :, n if by == "row" else -(-n // 128) :] = math.nan
        if by == "block":
            a.scale[i, :, -(-k // 128) :] = b.scale[i, -(-k // 128) :] = math.nan
    sizes = sizes_of(device, **sizes)
    return a, b, sizes, sliced_product(a.exact, b.exact, **sizes)


@pytest.mark.emulates(2)
def test_nothing_past_a_live_size_reaches_the_result(device):
    sizes = {"m": [M, 65, 1, 131], "n": [N, 1, N, 129], "k": [133, 128, 0, 3]}
    a, b, sizes, exact = with_live_sizes(device, (M, N, K), "block", **sizes)
    assert_rounds(call(tv.matmul, a, b, **sizes), exact)


@pytest.mark.emulates(1)
@pytest.mark.parametrize(
    ("shape", "by"), [((9, 200, 2100), "block"), ((70, 104, 4100), "row")], ids=["skinny", "split"]
)
def test_an_epilogue_gets_the_scaled_sum_of_the_live_terms(device, shape, by):
    m, n, k = shape
    sizes = {"m": [m, 2, m], "n": [n - 1, n, 77], "k": [k - 400, 0, 130]}
    a, b, sizes, exact = with_live_sizes(device, shape, by, **sizes)
    bias = torch.randn(n, device=device)
    out = call(tv.matmul, a, b, **sizes, epilogue=lambda x, row, col: F.relu(x) + bias[col] + row)
    live = sliced_product(*map(torch.ones_like, (a.exact, b.exact)), sizes["m"], sizes["n"]) > 0
    assert_rounds(out, (exact.relu() + bias + torch.arange(m, device=device)[:, None]) * live)


@pytest.mark.emulates(1)
def test_a_long_sum_of_one_sign(device):
    """In Hopper's FP8 accumulator alone, it would lose several percent."""
    a, b = ((torch.rand(rows, 16384, device=device) + 1).to(E4M3) for rows in (40, 64))
    one = torch.ones((), device=device)
    out = tv.matmul(a, b.T, a_scale=one, b_scale=one, out_dtype=torch.float32)
    assert (out / (a.double() @ b.double().T) - 1).abs().max() < 2**-10


@pytest.mark.gpu_cases(1)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_out_dtype(device, dtype):
    a, b = pair(device)
    assert_rounds(call(tv.matmul, a, b, out_dtype=dtype), a.exact @ b.exact, dtype)


@pytest.mark.gpu_cases(1)
@pytest.mark.parametrize("by", KINDS)
def test_batches(device, by):
    (a, b), (one_a, one_b) = pair(device, 20, by=by, batch=(2, 5)), pair(device, 100, by=by)
    for x, y in (a, b), (a, one_b), (one_a, b), (a, Operand(*(x[:1] for x in b))):
        assert_rounds(call(tv.matmul, x, y), x.exact @ y.exact)
    m = torch.tensor(7, device=device)
    assert_rounds(call(tv.matmul, a, one_b, m=m), sliced_product(a.exact, one_b.exact, m))


def test_scales_may_leave_out_their_dimensions_of_one(device):
    for by, batch in itertools.product(("tensor", "row"), ((), (3,))):
        a, b = pair(device, by=by, batch=batch)
        short = (x._replace(scale=x.scale.squeeze()) for x in (a, b))
        assert call(tv.matmul, *short).equal(call(tv.matmul, a, b))


def dual(a, gate, up, **options):
    scales = {"a_scale": a.scale, "b_scale": (gate.scale, up.scale)}
    return tv.dual_matmul(a.values, gate.values, up.values, **scales | options)


@pytest.mark.emulates(1)
def test_dual_with_a_batch(device):
    a, gate, up = left(device, 2, M // 2, K, by="block"), pair(device)[1], pair(device)[1]
    assert_rounds(dual(a, gate, up), F.silu(a.exact @ gate.exact) * (a.exact @ up.exact))


@pytest.mark.gpu_cases(0)
def test_dual_with_the_halves_of_one_weight(device):
    a, both = left(device, M, K, by="block"), right(device, K, 512, by="block")
    gate, up = (Operand(*half) for half in zip(*(x.chunk(2, 1) for x in both), strict=True))
    assert_rounds(dual(a, gate, up), F.silu(a.exact @ gate.exact) * (a.exact @ up.exact))


@pytest.mark.gpu_cases(1)
@pytest.mark.parametrize("by", ["row", "tensor"])
def test_dual_with_a_function(device, by):
    (a, gate), up = pair(device, 5, 77, 131, by), right(device, 131, 77, by=by, column_major=False)
    out = dual(a, gate, up, activation=F.relu, out_dtype=torch.float32)
    assert_rounds(out, (a.exact @ gate.exact).relu() * (a.exact @ up.exact), torch.float32)
    shared = dual(a, gate, up, activation=F.relu, out_dtype=torch.float32, b_scale=gate.scale)
    up = up._replace(scale=gate.scale)
    assert shared.equal(dual(a, gate, up, activation=F.relu, out_dtype=torch.float32))


@pytest.mark.emulates(2)
def test_groups_of_rows(device):
    a, b = left(device, M, K, by="block"), right(device, 4, K, N, by="block")
    poison(a.values, slice(190, None)), poison(b.values, 1)
    a.scale[190:] = b.scale[1] = math.nan
    out = call(tv.grouped_matmul, a, b, offs=torch.tensor(ENDS, device=device))
    assert_rounds(out, grouped(a.exact, b.exact, ENDS))


@pytest.mark.gpu_cases(1)
@pytest.mark.parametrize("by", ["row", "tensor"])
def test_groups_with_a_bias_and_pytorch_s_scales(device, by):
    a, b = left(device, M, K, by=by), right(device, 4, K, N, by=by, column_major=False)
    a, b = (x._replace(scale=x.scale.squeeze()) for x in (a, b))
    bias, offs = torch.randn(4, N, device=device), torch.tensor(ENDS, device=device)
    for own in bias, bias.half():
        out = call(tv.grouped_matmul, a, b, offs=offs, bias=own)
        assert_rounds(out, grouped(a.exact, b.exact, ENDS, own[:, None]))
    batch = left(device, 4, M // 4, K, by=by)
    out = call(tv.grouped_matmul, batch, b, bias=bias[:, None])
    assert_rounds(out, batch.exact @ b.exact + bias[:, None])


def test_groups_of_columns(device):
    a, b = left(device, 4, N, K, by="block"), right(device, K, M, by="block")
    out = call(tv.grouped_matmul, a, b, offs=torch.tensor(ENDS, device=device))
    assert_rounds(out, grouped(b.exact.T, a.exact.mT, ENDS).T)


def of_each_group(a, b, ends):
    own = (slice(*each) for each in itertools.pairwise([0, *ends]))
    return torch.stack([a[:, k] @ b[k] for k in own])


@pytest.mark.emulates(1)
def test_groups_of_the_sum_begin_and_end_anywhere(device):
    (a, b), ends = pair(device, 72, 136, 600), [5, 5, 131, 256, 450]
    poison(a.values, (..., slice(450, None))), poison(b.values, slice(131, 256))
    a.scale[:, 4] = math.nan
    out = call(tv.grouped_matmul, a, b, offs=torch.tensor(ends, device=device))
    assert out[3].isnan().all()
    assert_rounds(out[[0, 1, 2, 4]], of_each_group(a.exact, b.exact, ends)[[0, 1, 2, 4]])


@pytest.mark.gpu_cases(0)
def test_groups_of_the_sum_with_scales_of_their_own(device):
    (a, b), offs = pair(device, 72, 136), torch.tensor(ENDS, device=device)
    of_a, of_b = (torch.rand(4, n, device=device) / 64 for n in (72, 136))
    scales = {"a_scale": of_a.flatten(), "b_scale": of_b.flatten()}
    exact = of_each_group(a.values.double(), b.values.double(), ENDS)
    out = tv.grouped_matmul(a.values, b.values, offs=offs, **scales)
    assert_rounds(out, exact * of_a[:, :, None] * of_b[:, None])


def every_product(a, b, a_scale, b_scale, offs):
    scales = {"a_scale": a_scale, "b_scale": b_scale[0]}
    return [
        tv.matmul(a, b[0], **scales, k=offs[-1]),
        tv.dual_matmul(a, b[0], b[1], **scales),
        tv.grouped_matmul(a, b, offs=offs, a_scale=a_scale, b_scale=b_scale),
    ]


def inputs_of_every_product(device, rows=M):
    a, b = left(device, rows, K, by="block"), right(device, 4, K, N, by="block")
    return [a.values, b.values, a.scale, b.scale, torch.tensor(ENDS, device=device)]


def assert_equal(found, expected):
    assert all(x.dtype == y.dtype and x.equal(y) for x, y in zip(found, expected, strict=True))


def test_torch_compile(device):
    def layers(a, b, a_scale, b_scale, offs):
        scales = {"a_scale": a_scale[None], "b_scale": b_scale[0]}
        fused = tv.matmul(a[None], b[0], **scales, epilogue=lambda x, row, col: x + bias[col])
        return [fused, *every_product(a, b, a_scale, b_scale, offs)]

    bias = torch.randn(N, device=device)
    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True)
    for rows in M, M - 1:
        inputs = inputs_of_every_product(device, rows)
        assert_equal(compiled(*inputs), layers(*inputs))


def test_autocast_flops_and_vmap(device):
    inputs = a, b, a_scale, *rest = inputs_of_every_product(device)
    expected = every_product(*inputs)
    with torch.autocast(device, torch.float16), FlopCounterMode(display=False) as counter:
        assert_equal(every_product(*inputs), expected)
    assert counter.get_total_flops() == 4 * 2 * M * N * K
    mapped = torch.vmap(lambda scale: every_product(a, b, scale, *rest))
    assert_equal([x[1] for x in mapped(torch.stack([2 * a_scale, a_scale]))], expected)


@pytest.mark.gpu
def test_a_graph_follows_its_scales_and_sizes():
    inputs, graph = inputs_of_every_product("cuda"), torch.cuda.CUDAGraph()
    every_product(*inputs)
    with torch.cuda.graph(graph):
        found = every_product(*inputs)
    inputs[2].mul_(3), inputs[3].uniform_(0, 0.01), inputs[4].sub_(61)
    graph.replay()
    assert_equal(found, every_product(*inputs))


@pytest.mark.parametrize("position", range(4))
def test_a_backward_raises(position):
    inputs = inputs_of_every_product("cpu")
    inputs[position].requires_grad_()
    for out in every_product(*inputs):
        with pytest.raises(NotImplementedError, match="FP8 operands is forward only"):
            out.sum().backward()


def test_a_backward_to_a_captured_tensor_raises():
    bias = torch.zeros(N, requires_grad=True)
    out = call(tv.matmul, *pair("cpu"), epilogue=lambda x, row, col: x + bias[col])
    with pytest.raises(NotImplementedError, match="forward only"):
        out.sum().backward()


@pytest.mark.parametrize("name", ["matmul", "dual_matmul", "grouped_matmul"])
@pytest.mark.parametrize(
    ("changed", "error", "words"),
    [
        ({"a_scale": None}, ValueError, "a is torch.float8_e4m3fn, and so needs a_scale"),
        ({"b_scale": None}, ValueError, "needs b_scale"),
        ({"a_scale": None, "b_scale": None}, ValueError, "needs a_scale"),
        ({"a_scale": 1.0}, TypeError, "a_scale must be a tensor, not float"),
        ({"b_scale": torch.ones((), dtype=torch.half)}, TypeError, "b_scale must be float32"),
        ({"b_scale": torch.ones((), device="meta")}, ValueError, "b_scale is on meta"),
        ({"a_scale": torch.ones(M, 2)}, ValueError, r"a_scale must .* \(200, 3\) .* \(200, 2\)"),
        ({"a_scale": torch.ones(1, M)}, ValueError, r"a_scale must .* \(200, 1\) for each row"),
        ({"a_scale": torch.ones(0)}, ValueError, "a_scale must have one element"),
        ({"b_scale": torch.ones(N, 1)}, ValueError, "b_scale must .* for each column"),
        ({"b_scale": torch.ones(1, 3)}, ValueError, "b_scale must .* 128 x 128"),
        ({"a": torch.bfloat16}, TypeError, "a must be torch.float8_e4m3fn, not torch.bfloat16"),
        ({"b": torch.float8_e5m2}, TypeError, "must be torch.float8_e4m3fn, not torch.float8_e5m2"),
        ({"a": torch.bfloat16, "a_scale": None, "b_scale": None}, TypeError, "a must be"),
        ({"out_dtype": E4M3}, TypeError, "out_dtype must be bfloat16, float16 or float32"),
    ],
)
def test_bad_arguments(name, changed, error, words):
    options = {"a_scale": torch.ones(()), "b_scale": torch.ones(())} | changed
    a = torch.zeros(M, K, dtype=options.pop("a", E4M3))
    b = torch.zeros(K, N, dtype=options.pop("b", E4M3))
    weights = {"matmul": [b], "dual_matmul": [b, b], "grouped_matmul": [b[None]]}[name]
    options |= {"offs": torch.tensor([M])} if name == "grouped_matmul" else {}
    with pytest.raises(error, match=words), torch.autocast("cpu"):
        getattr(tv, name)(a, *weights, **options)


def test_bad_pairs_of_scales():
    (a, gate), up = pair("cpu"), right("cpu", K, N, by="row")
    with pytest.raises(ValueError, match="b_scale must be by block for both"):
        dual(a, gate, up)
    with pytest.raises(ValueError, match="one each for b_gate and b_up, not 3"):
        dual(a, gate, gate, b_scale=[gate.scale] * 3)


def test_other_operands_have_no_choice_of_out_dtype():
    x = torch.ones(8, 8, dtype=torch.bfloat16)
    for product, operands in (tv.matmul, [x, x]), (tv.dual_matmul, [x, x, x]):
        assert product(*operands, out_dtype=x.dtype).equal(product(*operands))
        with pytest.raises(TypeError, match="out_dtype must be the same"):
            product(*operands, out_dtype=torch.float32)
