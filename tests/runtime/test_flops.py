"""FlopCounterMode counts our ops as it counts PyTorch's."""

import every_op
import pytest
import torch
import torch.nn.functional as F
from support import qkv, run_python
from torch.utils.flop_counter import FlopCounterMode

import torch_vidrial as tv

pytestmark = pytest.mark.emulates(0)
WITHOUT_PRODUCTS = (
    "_dual_gradients",
    "nvfp4_quantize",
    "nvfp4_dequantize",
    "_nvfp4_expand",
    "dropout_seeds",
    "_flex_block_kinds",
)
WITHOUT_PRODUCTS += ("_epilogue_gradients",)


def flops(function, *inputs, trains=False):
    inputs = [x.detach().requires_grad_() for x in inputs] if trains else inputs
    with FlopCounterMode(display=False) as counter:
        out = function(*inputs)
        if trains:
            out.backward(torch.ones_like(out))
    return counter.get_total_flops()


def of_flash_attention(batch, heads, queries, keys, size, trains):
    q, k = (torch.empty(batch, heads, n, size, device="meta") for n in (queries, keys))
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    return flops(lambda *x: flash(*x)[0], q, k, k, trains=trains)


def random(device, *shapes):
    return [torch.randn(shape, device=device).bfloat16() for shape in shapes]


@pytest.mark.parametrize("name", every_op.NAMES)
def test_every_op_with_a_product_is_counted(name):
    count = flops(every_op.op_named(name), *every_op.inputs_of(name, "cpu"))
    assert (count == 0) == (name in WITHOUT_PRODUCTS)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("queries", [1, 40])
def test_attention(device, queries, trains):
    inputs = qkv(device, rows=queries, keys=300, key_heads=2)
    tv.attention(*inputs, causal=True)  # on a GPU, this records a replay
    found = flops(lambda *x: tv.attention(*x, causal=True), *inputs, trains=trains)
    assert found == of_flash_attention(2, 4, queries, 300, 64, trains) > 0


def test_a_paged_cache_counts_the_pages_in_its_table(device):
    q, k = random(device, (2, 4, 1, 64), (10, 2, 16, 64))
    table = torch.arange(6, device=device).view(2, 3)
    found = flops(lambda: tv.attention(q, k, k, page_table=table))
    assert found == of_flash_attention(2, 4, 1, 48, 64, False)


@pytest.mark.parametrize("trains", [False, True])
def test_packed_sequences_count_each_by_its_own_length(device, trains):
    def attend(q, k, v):
        offsets = (torch.tensor(x, device=q.device) for x in ([0, 10, 40], [0, 30, 50]))
        return tv.varlen_attention(q, k, v, *offsets)

    inputs = random(device, (40, 4, 64), (50, 4, 64), (50, 4, 64))
    each = (of_flash_attention(1, 4, m, n, 64, trains) for m, n in ((10, 30), (30, 20)))
    assert flops(attend, *inputs, trains=trains) == sum(each)
    found = flops(attend, *(x.to("meta") for x in inputs), trains=trains)
    assert found == of_flash_attention(2, 4, 20, 25, 64, trains)


def grouped(a, b):
    return tv.grouped_matmul(a, b, offs=torch.tensor([8, 8, 24], device=a.device))


PRODUCTS = {
    "matmul": (tv.matmul, torch.matmul, (2, 40, 64), (2, 64, 48)),
    "skinny": (tv.matmul, torch.matmul, (8, 256), (256, 48)),
    "dual": (tv.dual_matmul, lambda a, b, c: F.silu(a @ b) * (a @ c), (40, 64), (64, 48), (64, 48)),
    "groups of rows": (grouped, lambda a, b: a @ b[0], (24, 64), (3, 64, 48)),
    "groups of the sum": (grouped, torch.matmul, (40, 24), (24, 48)),
    "groups of columns": (grouped, lambda a, b: a[0] @ b, (3, 40, 64), (64, 24)),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(device, name, trains):
    ours, theirs, *shapes = PRODUCTS[name]
    inputs = random(device, *shapes)
    assert flops(ours, *inputs, trains=trains) == flops(theirs, *inputs, trains=trains) > 0


def test_nvfp4(device):
    a, weight = random(device, (2, 5, 256), (72, 256))
    assert flops(tv.nvfp4.matmul, a, *tv.nvfp4.quantize(weight)) == flops(F.linear, a, weight)


@pytest.mark.parametrize("trains", [False, True])
def test_retention_counts_as_attention_when_short_and_by_its_state_when_long(device, trains):
    short = random(device, *[(2, 40, 4, 32)] * 3)
    found = flops(tv.power_retention, *short, trains=trains)
    assert found == of_flash_attention(2, 4, 40, 40, 32, trains)

    token = [x[:, :1] for x in short]
    state = tv.power_retention_state(2, 4, 32, device=device)
    step = flops(lambda: tv.power_retention_step(*token, state=state))
    assert step == 2 * 2 * state.numel()
    long = random("meta", *[(2, 8192, 4, 32)] * 3)
    assert flops(tv.power_retention, *long, trains=trains) == 8192 * step * (3 if trains else 1)


@pytest.mark.parametrize("first", ["torch_vidrial", "torch.utils.flop_counter"])
def test_either_may_be_imported_first(first):
    script = f"""if True:
        import {first}, torch, torch_vidrial
        from torch.utils.flop_counter import flop_registry
        print(torch.ops.vidrial.matmul in flop_registry)
    """
    assert run_python("-c", script).endswith("True\n")
