"""The contract of each primitive of the core, on both generations.

The results are exact, so each test also holds the emulator to the chip.
"""

import dataclasses
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from devices import EMULATED, emulating, gpu_of, large
from support import KERNELS, run_python

from torch_vidrial import jit
from torch_vidrial.tuning import tf32

pytestmark = pytest.mark.emulates(None)
HOPPER = jit.Target("sm_90", 90, 132, 227 * 1024)
AMPERE = jit.Target("sm_86", 86, 132, 99 * 1024)


def compiled(struct, gpu, **config):
    fields = dataclasses.make_dataclass("Config", config)(**config)
    template = jit.Template("primitives", KERNELS / "primitives.cuh", struct)
    return jit.build(template.program(gpu, fields))


@pytest.fixture(
    params=[*EMULATED, *(pytest.param(x, marks=pytest.mark.gpu) for x in ("Hopper", "mma.sync"))]
)
def gpu(request, _prepared):
    if emulating():
        return gpu_of("cpu")
    real = jit.target_of(0)
    capability = real.real_capability or real.capability
    if request.param == "mma.sync":
        return dataclasses.replace(AMPERE, real_capability=capability)
    return HOPPER if capability == 90 else pytest.skip("needs Hopper")


def device():
    return "cpu" if emulating() else "cuda"


def launch(struct, gpu, *arguments, blocks=1, **config):
    jit.Launcher(compiled(struct, gpu, **config))(
        -1 if gpu.emulated else 0, (blocks, 1, 1), arguments
    )


def numbers(*shape, dtype=torch.float32):
    """Small integers, which every dtype holds and sums exactly, and none of them zero."""
    return torch.randint(1, 8, shape, device=device()).to(dtype)


def nans(*shape, dtype=torch.float32):
    return torch.full(shape, math.nan, device=device(), dtype=dtype)


def amid_nans(x):
    """A read outside the result finds NaN."""
    cols = x.shape[-1]
    padded = F.pad(x, (64, 64 + -cols % 8, 64, 64, 2, 2), value=math.nan)
    return padded[2:-2, 64:-64, 64 : 64 + cols]


def tile_at(x, corner, rows, cols):
    tile = x.new_zeros(rows, cols)
    if 0 <= corner[0] < len(x):
        places = [torch.arange(n) + start for n, start in zip(tile.shape, corner[1:], strict=True)]
        row, col = ((p >= 0) & (p < n) for p, n in zip(places, x.shape[1:], strict=True))
        tile[row[:, None] & col] = x[corner[0]][places[0][row]][:, places[1][col]].flatten()
    return tile


def tiles_loaded(gpu, x, corners, rows=(0, 0), *, box, **config):
    tiles = nans(len(corners), *box, dtype=x.dtype)
    config["rows"], config["cols"] = box
    arguments = amid_nans(x), torch.tensor(corners, device=device()), *rows, tiles
    launch("TileLoad", gpu, *arguments, blocks=len(corners), dtype=x.dtype, **config)
    return tiles.cpu()


def test_only_hopper_has_a_staged_output():
    with pytest.raises(jit.CompileError, match="only Hopper stores by TMA"):
        compiled("Output", AMPERE, staged=True, ragged=False, dtype=torch.half)


@pytest.mark.parametrize(
    ("dtype", "box", "warps"),
    [(torch.bfloat16, (16, 128), 1), (torch.bfloat16, (16, 128), 4), (torch.float32, (3, 8), 1)],
)
@pytest.mark.parametrize("matrices", [1, 3])
def test_a_tile_has_zeros_wherever_it_is_outside_its_tensor(gpu, matrices, dtype, box, warps):
    x = numbers(matrices, 40, 141, dtype=dtype)
    rows = [-(2**31), -99, -16, -5, -1, 0, 7, 30, 39, 40, 2**30]
    cols = [-(2**30), -128, -72, -8, 0, 8, 136, 144, 2**30]
    corners = list(itertools.product([-1, 0, matrices - 1, matrices, 2**30], rows, cols))
    tiles = tiles_loaded(gpu, x, corners, box=box, warps=warps, ragged=False)
    x = x.cpu()
    for corner, tile in zip(corners, tiles, strict=True):
        assert torch.equal(tile, tile_at(x, corner, *box)), corner


@pytest.mark.parametrize("rows", [(0, 40), (3, 30), (9, 12), (7, 7)])
@pytest.mark.parametrize("matrices", [1, 3])
def test_a_ragged_tile_is_that_of_a_tensor_with_only_its_rows(gpu, matrices, rows):
    x = numbers(matrices, 40, 141, dtype=torch.bfloat16)
    corners = list(itertools.product([-1, 0, 2, 3], [0, 1, 20, 27, 99], [-72, -8, 0, 136, 144]))
    tiles = tiles_loaded(gpu, x, corners, rows, box=(16, 128), warps=1, ragged=True)
    x = x[:, slice(*rows)].cpu()
    for (matrix, *place), tile in zip(corners, tiles, strict=True):
        corner = matrix if matrices > 1 else 0, *place
        assert torch.equal(tile, tile_at(x, corner, 16, 128)), (matrix, place)


def test_a_negative_row_of_a_ragged_tile_traps(gpu):
    if gpu.emulated:
        x = numbers(1, 40, 128, dtype=torch.bfloat16)
        with pytest.raises(jit.EmulatorError, match="traps"):
            tiles_loaded(gpu, x, [(0, -1, 0)], (8, 40), box=(16, 128), warps=1, ragged=True)
        return
    script = f"""if True:
        import sys
        sys.path.append({str(KERNELS.parent / "helpers")!r})
        sys.path.append({str(KERNELS.parent / "core")!r})
        from test_primitives import *
        from torch_vidrial.jit import Target
        x = numbers(1, 40, 128, dtype=torch.bfloat16)
        tiles_loaded({gpu!r}, x, [(0, -1, 0)], (8, 40), box=(16, 128), warps=1, ragged=True)
    """
    assert "CUDA error" in run_python("-c", script, status=1)


def test_words_load_from_anywhere_with_zeros_past_the_edge(gpu):
    x, tile = amid_nans(numbers(1, 38, 2))[0, 1:].T, nans(3, 40)
    launch("WordLoad", gpu, x, tile)
    assert torch.equal(tile, F.pad(x, (0, 3, 0, 1)))


@pytest.mark.parametrize(("dtype", "mma"), [(torch.bfloat16, True), (torch.float16, False)])
def test_fragments_and_their_views(gpu, dtype, mma):
    x = amid_nans(numbers(3, 51, 56, dtype=dtype))[None]
    tiles, by_row, total = nans(6, 64, 64, dtype=dtype), numbers(3, 60), nans(64, 64)
    total[:60, :62] = 1
    launch("Fragments", gpu, x, tiles, by_row, total[:60, :62], dtype=dtype, mma=mma)

    tile = F.pad(x[0, 0, 1:, 8:], (0, 16, 0, 14), value=-2)
    folded = F.pad(x[0, 1:, :20].transpose(0, 1).flatten(0, 1), (0, 8, 0, 24))
    offset = torch.arange(64, device=device()) - torch.arange(64, device=device())[:, None]
    scaled = tile * F.pad(by_row[2], (0, 4))[:, None].to(dtype)
    banded = scaled.masked_fill(offset < -3, 7).masked_fill(offset >= 5, 9)
    filled = F.pad(tile.new_ones(61, 48), (16, 0, 3, 0), value=math.nan)
    expected = torch.stack([tile, folded, tile, tile.T, banded, filled])
    torch.testing.assert_close(tiles, expected, rtol=0, atol=0, equal_nan=True)
    tile = tile[:60].float()
    assert torch.equal(by_row[:2], torch.stack([tile.sum(1), tile.amax(1)]))
    added = F.pad(1 + 2 * tile[:, :62], (0, 2, 0, 4), value=math.nan)
    torch.testing.assert_close(total, added, rtol=0, atol=0, equal_nan=True)


def test_a_sum_keeps_a_nan_and_a_maximum_passes_over_it(gpu):
    x, by_row = numbers(2, 256), nans(2, 2)
    x[:, 200], x[1, 3] = 50, math.nan
    launch("WideReduction", gpu, x, by_row)
    assert by_row[0, 0] == x[0].sum() and by_row[0, 1].isnan() and (by_row[1] == 50).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_widening_keeps_each_element_in_its_place(gpu, dtype):
    x = torch.randint(-128, 128, (64, 48), device=device()).to(dtype)
    out = x.new_ones(64, 64)
    launch("Widening", gpu, x, out, dtype=dtype)
    assert torch.equal(out, F.pad(x, (0, 16)))


def test_e4m3_converts_as_in_pytorch_but_saturates(gpu):
    every = torch.arange(256, device=device()).byte().view(1, -1).view(torch.float8_e4m3fn)
    values = every.float()
    ties = (values + values.roll(1)) / 2
    huge = values * 1e37
    floats = torch.cat(
        [values, ties, ties.nextafter(huge), ties.nextafter(-huge), huge, values / 999]
    )
    rounded, widened = torch.empty_like(floats, dtype=every.dtype), torch.empty_like(values)
    launch("Fp8Conversions", gpu, floats, rounded, every, widened)
    right = floats.clamp(-448, 448).to(every.dtype).float()
    for found, expected in (widened, values), (rounded.float(), right):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("staged", "ragged", "dtype"),
    [*itertools.product([False, True], [False, True], [torch.half]), (False, False, torch.float)],
)
def test_an_output_is_padded_with_zeros_and_stops_at_the_edge(gpu, staged, ragged, dtype):
    if staged and not gpu.hopper:
        pytest.skip("only Hopper has it")
    sums, memory = numbers(64, 40), -torch.ones(80, 96, device=device(), dtype=dtype)
    launch("Output", gpu, sums, memory[:60, :72], staged=staged, ragged=ragged, dtype=dtype)
    rows = 22 if ragged else 52
    written = F.pad(sums[:rows].to(dtype), (0, 16))
    assert torch.equal(memory, F.pad(written, (16, 24, 8, 72 - rows), value=-1))


def test_products_of_views(gpu):
    (a, b), c = numbers(2, 64, 64, dtype=torch.bfloat16), nans(4, 64, 24)
    launch("Products", gpu, a, b, c)
    product = a[:, 32:].float() @ b[24:48, 32:].float().T
    assert torch.equal(c, torch.stack([product, 2 * product, 3 * product, product]))


def float_products(gpu, a, b, depth=32):
    """By precision, then by every form that the operands can have."""
    c = nans(2, 6, 64, 24)
    launch("FloatProducts", gpu, a, b, c, depth=depth)
    return c.cpu()


@pytest.mark.parametrize("depth", [32, large(48)])  # each has another swizzle
def test_float32_products_in_every_form(gpu, depth):
    a, b = numbers(64, depth), numbers(24, depth)
    assert (float_products(gpu, a, b, depth) == a.cpu() @ b.cpu().T).all()


def test_float32_keeps_its_bits_or_is_rounded_to_tf32(gpu):
    a, b = torch.rand(64, 32) + 1, torch.rand(24, 32) + 1
    found = float_products(gpu, a.to(device()), b.to(device()))
    for c, (x, y) in zip(found, [(a, b), (tf32.rounded(a), tf32.rounded(b))], strict=True):
        assert (c / (x.double() @ y.double().T) - 1).abs().max() < 2**-21


def test_float32_products_of_extreme_values(gpu):
    a, b = torch.randn(64, 32), torch.rand(24, 32) - 0.5
    largest = torch.finfo(torch.float32).max
    a[:5, 3] = torch.tensor([math.inf, -math.inf, math.nan, largest, -largest])
    a.view(torch.int32)[5, 9] = 0x7FFFFFFF  # the GPU's own NaN, which rounding must not carry over
    b[0, 3], b[1, 3], b[2, 7] = 0, 1, -math.inf
    exact = (a[:, None].double() * b).sum(2).float().expand(6, -1, -1)
    highest, high = float_products(gpu, a.to(device()), b.to(device()))
    torch.testing.assert_close(highest, exact, rtol=1e-6, atol=1e-5, equal_nan=True)
    torch.testing.assert_close(high, exact, rtol=2e-3, atol=1e-2, equal_nan=True)


def test_instructions_on_words(gpu):
    a, b = torch.randint(-(2**31), 2**31, (2, 64))
    x, y = torch.randn(2, 64) * 2.0 ** torch.randint(-8, 8, (2, 64))
    # Ties, subnormals and overflows of both 16-bit types.
    x[:8] = torch.tensor([257, 259, 2049, 2051, 65519, 65520, 2**-25, 3 * 2**-25])
    words = torch.stack([a.int(), b.int(), x.view(torch.int32), y.view(torch.int32)])
    found, totals = (torch.zeros(n, dtype=torch.int32, device=device()) for n in ((24, 64), (3,)))
    launch("Instructions", gpu, words.to(device()), found, totals)

    own, low, high = torch.arange(64), a & 0xFFFFFFFF, b & 0xFFFFFFFF
    byte = torch.stack([word >> 8 * i & 0xFF for word in (a, b) for i in range(4)])
    pair, field = torch.stack([x, y], 1), (a & 0xFF0).tolist()
    nearest = (x.double() + y.double()).float()
    down = nearest.where(nearest.double() <= x.double() + y, nearest.nextafter(-nearest.abs() * 2))

    def of_groups(values, size, reduce):
        return reduce(values.view(-1, size), 1).repeat_interleave(size)

    def bits(floats):
        return floats.flatten().view(torch.int32)

    expected = [
        a[own // 32 * 32 + (b & 31)],
        a[own // 8 * 8 + 3],
        a[own - 3 * (own % 16 >= 3)],
        a[own + 5 * (own % 8 < 3)],
        a[own.where(own ^ 9 > own | 7, own ^ 9)],
        of_groups((a < 0) << own % 32, 32, torch.sum),
        of_groups(a >> 8, 16, torch.sum),
        of_groups(a, 32, torch.amin),
        of_groups(low, 32, torch.amax),
        of_groups(a < 0, 64, torch.sum),
        own * 0 + 1,
        own % 32 == 0,
        byte[2] | byte[5] << 8 | byte[1] << 16 | byte[7] << 24,
        7 + 30001 * byte[3].char().long() + 5 * byte[0].char().long(),
        (high << 32 | low) >> 5,
        torch.tensor([100 * (32 - n.bit_length()) + (n & -n).bit_length() for n in field]),
        a & 0xFF00F0F | b & ~0xFF00F0F,
        (low >> 16) * 0x10001,
        bits(pair.bfloat16()),
        bits(pair.half()),
        bits(pair.bfloat16() * torch.tensor([1.3, -0.7]).bfloat16()),
        bits((low >> 16 & 0xBFFF).short().view(torch.float16).float()),
        bits(down),
        bits((2.0 ** (4 * own - 140).double()).float() * (4 * own - 140 >= -126)),
    ]
    for row, (actual, right) in enumerate(zip(found.cpu(), expected, strict=True)):
        assert torch.equal(actual, right.int()), row
    assert totals.tolist() == [(a >> 8).sum(), a.min(), a.max()]


def test_a_block_may_wait_for_an_earlier_one(gpu):
    sums = torch.zeros(13, dtype=torch.int32, device=device())
    sums[0] = 1
    launch("Chain", gpu, sums, blocks=12)
    assert sums.tolist() == [1 + n * (n - 1) // 2 for n in range(13)]


@pytest.mark.parametrize("blocks", [1, 200, large(10_000)])
def test_a_counter_works_in_any_memory_and_again(gpu, blocks):
    counters = torch.randint(-(2**31), 2**31, (2, 2), device=device(), dtype=torch.int32)
    for _ in range(10):
        counts, total = counters.new_zeros(blocks, 3), counters.new_zeros(1)
        launch("Counting", gpu, counters, counts, total, blocks=blocks)
        assert counts.flatten().sort().values.tolist() == list(range(3 * blocks))
        assert total == counts.sum() and not counters.any()


def test_warp_roles_a_pipeline_of_metadata_and_ping_pong(gpu):
    log, spares = (torch.full(n, -1, device=device(), dtype=torch.int32) for n in ((10, 2), (3,)))
    launch("Rotation", gpu, log, spares)
    assert log.tolist() == [[i % 2, 100 + i] for i in range(10)] and spares.tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("blocks", [1, 7, 300])
def test_live_schedules_visit_each_step_once(gpu, blocks, dtype):
    sizes = torch.randint(-5, 40, (70,), device=device(), dtype=dtype)
    sizes[:40], sizes[-1] = sizes[:40].sort().values, torch.iinfo(dtype).max
    visits, falls = (
        torch.zeros(n, device=device(), dtype=torch.int32) for n in ((3, 70, 30), (70,))
    )
    launch("LiveSchedules", gpu, sizes, visits, falls, blocks=blocks)
    live, step = sizes.clamp(0, 30), torch.arange(30, device=device())
    expected = torch.stack([step < x[:, None] for x in (live, *[live.clamp(min=1)] * 2)])
    assert torch.equal(visits, expected.int())
    assert torch.equal(falls.bool(), (live.diff(prepend=live[:1]) < 0).cumsum(0) > 0)
