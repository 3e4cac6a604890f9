"""`tv.grouped_matmul`."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from products import ODD_LAYOUTS, assert_same_training, operands
from ragged import integers
from support import captured, kernels_launched

import torch_vidrial as tv

TOTAL = 640
# With empty groups at both ends and within, and tokens after the last.
ENDS = [0, 1, 64, 64, 129, 400, 603, 603]
every_form = pytest.mark.parametrize("form", ["rows", "depth", "cols"])


def tensors(device, form, ends=ENDS, m=136, n=328, total=TOTAL, orders=None, **options):
    shape = {"rows": (total, n, m), "depth": (m, n, total), "cols": (m, total, n)}[form]
    orders = orders or {"rows": "rc", "depth": "cr", "cols": "rc"}[form]
    (a, b), many = (
        operands(device, *shape, each, orders, **options) for each in ((), (len(ends),))
    )
    a, b = {"rows": (a, many[1]), "depth": (a, b), "cols": (many[0], b)}[form]
    return {"a": a, "b": b, "offs": integers(ends, device)}


def by_slices(a, b, offs):
    if a.dim() == 3:
        return by_slices(b.mT, a.mT, offs).mT
    ends = offs.clamp(0, len(b if b.dim() == 2 else a)).tolist()
    groups = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    if b.dim() == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    live = torch.cat([a[group] @ weight for group, weight in zip(groups, b, strict=True)])
    return F.pad(live, (0, 0, 0, len(a) - len(live)))


def assert_right(out, a, b, offs):
    exact = by_slices(a.double(), b.double(), offs)
    tv.testing.assert_accurate(out, exact=exact, plain=by_slices(a, b, offs))
    in_no_group = by_slices(torch.ones_like(a), torch.ones_like(b), offs) == 0
    assert out.dtype == a.dtype and not out[in_no_group].any()


def check(given):
    assert_right(tv.grouped_matmul(**given), **given)


@every_form
def test_values_and_gradients(device, form):
    assert_same_training(tv.grouped_matmul, by_slices, tensors(device, form))


@every_form
def test_the_forms_are_pytorchs(device, form):
    given = tensors(device, form, [64, 128, 400, TOTAL])
    theirs = F.grouped_mm(*(given[name].cpu() for name in "ab"), offs=given["offs"].cpu().int())
    torch.testing.assert_close(tv.grouped_matmul(**given).cpu(), theirs, atol=0.01, rtol=0.01)


@pytest.mark.emulates(0)
def test_two_batches_need_no_offsets(device):
    a, b = operands(device, 200, 328, 264, (3,))
    assert torch.equal(tv.grouped_matmul(a, b), tv.matmul(a, b))


@every_form
@pytest.mark.parametrize("orders", ["rr", "cc"])
@pytest.mark.emulates(0)
def test_float16_odd_sizes_and_the_other_orders(device, form, orders):
    check(tensors(device, form, m=77, n=203, total=611, orders=orders, dtype=torch.float16))


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_layouts(device, layout):
    given = tensors(device, "rows")
    offs = given["offs"].long().repeat_interleave(2)[::2]
    check(given | {"a": layout(given["a"]), "offs": offs})


@every_form
def test_one_graph_serves_every_routing(device, form):
    given = tensors(device, form)
    replay = captured(lambda: tv.grouped_matmul(**given))
    even, one = range(80, TOTAL + 1, 80), [0, 0, 0, *[TOTAL] * 5]
    for ends in even, [0] * 8, one, range(1, 9), [-5, 63, 64, 65, 66, 639, 999, 1 << 30], ENDS:
        given["offs"].copy_(integers(list(ends), device))
        assert_right(replay(), **given)


@every_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_counts_for_offsets_raise_where_the_host_can_read_them(form, dtype):
    with pytest.raises(ValueError, match="offs must not fall, but has 7 at index 0 and then 2"):
        tv.grouped_matmul(**tensors("cpu", form, [7, 2, 3], 16, 24, 12, dtype=dtype))


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")
@every_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_offsets_that_fall_on_the_device_give_nan(device, lenient, form, dtype):
    for ends in [7, 2, 3], [0, TOTAL, 1], [*range(70), 68]:
        a, b, offs = tensors(device, form, ends, dtype=dtype).values()
        leaves = a.requires_grad_(), b.requires_grad_()
        out = tv.grouped_matmul(*leaves, offs=offs)
        assert out.isnan().all()
        assert all(x.isnan().any() for x in torch.autograd.grad(out.sum(), leaves))


@every_form
def test_a_nan_stays_in_its_group_and_none_comes_from_past_the_last(device, form):
    given = tensors(device, form)
    clean = tv.grouped_matmul(**given)
    a, b = given["a"], given["b"]
    for tokens in {"rows": [a], "depth": [a.mT, b], "cols": [b.mT]}[form]:
        tokens[64:129] = tokens[603:] = math.nan
    out, spoiled = tv.grouped_matmul(**given), torch.zeros_like(clean, dtype=torch.bool)
    {"rows": spoiled[64:129], "depth": spoiled[4], "cols": spoiled[:, 64:129]}[form].fill_(True)
    assert torch.equal(out.isnan(), spoiled) and torch.equal(out[~spoiled], clean[~spoiled])


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_many_skewed_groups_take_one_kernel(form):
    sizes = (torch.rand(300) ** 8 * 300).int()
    given = tensors("cuda", form, sizes.cumsum(0).tolist(), 264, 520, int(sizes.sum()) + 5)
    check(given)
    assert kernels_launched(lambda: tv.grouped_matmul(**given)) == ["vidrial_grouped_matmul"]


@every_form
@pytest.mark.parametrize("empty", ["m", "n", "total"])
def test_empty_shapes(device, form, empty):
    check(tensors(device, form, **{empty: 0}))


def test_no_groups(device):
    assert tv.grouped_matmul(**tensors(device, "depth", [])).shape == (0, 136, 328)
    out = tv.grouped_matmul(**tensors(device, "rows", []))
    assert out.shape == (TOTAL, 328) and not out.any()


@pytest.mark.parametrize("orders", ["rr", "rc"])
def test_the_experts_gradient_lies_as_they_do(device, orders):
    given = tensors(device, "rows", orders=orders)
    found = assert_same_training(tv.grouped_matmul, by_slices, given)
    assert found["d_b"].stride() == given["b"].stride()


@every_form
def test_second_and_forward_derivatives(form):
    a, b, offs = tensors("cpu", form, [2, 2, 5], 2, 3, 6, dtype=torch.float64).values()
    leaves = a.requires_grad_(), b.requires_grad_()

    def function(a, b):
        return tv.grouped_matmul(a, b, offs=offs)

    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves)


WRONG = {
    "one floating-point dtype": lambda x: {"b": x["b"].half()},
    r"\(..., M, K\) and \(..., K, N\)": lambda x: {"b": x["b"][:, 1:]},
    "without offs, a and b must be": lambda x: {"offs": None},
    "with offs, one of a and b must have 2": lambda x: {"a": x["a"].expand(8, -1, -1)},
    "offs must be a tensor, not list": lambda x: {"offs": ENDS},
    "offs must be int32 or int64": lambda x: {"offs": x["offs"].float()},
    "offs is on meta": lambda x: {"offs": x["offs"].to("meta")},
    r"one end for each group, \(8,\)": lambda x: {"offs": F.pad(x["offs"], (1, 0))},
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments_are_named(message):
    given = tensors("cpu", "rows")
    with pytest.raises((TypeError, ValueError), match=message):
        tv.grouped_matmul(**given | WRONG[message](given))
