"""The layout core. What it derives at compile time is checked with no GPU."""

import dataclasses
import json

import pytest
import torch
from devices import gpu_of
from product import product
from support import HOPPER, KERNELS, run_python

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.cli import drawing

gpu = pytest.mark.gpu
E4M3 = torch.float8_e4m3fn


def compiled(struct, gpu=HOPPER, **config):
    fields = dataclasses.make_dataclass("Config", config)(**config)
    return jit.build(jit.Template("layouts", KERNELS / "layouts.cuh", struct).program(gpu, fields))


@pytest.fixture(scope="module")
def facts():
    return compiled("Layouts").facts


def test_the_accumulator_is_as_the_ptx_manual_draws_it(facts):
    cells = drawing.draw(facts["derived"]["mma"]).cells
    for thread in range(128):
        for value in range(24):
            row = thread // 32 * 16 + thread % 32 // 4 + value // 2 % 2 * 8
            col = value // 4 * 8 + thread % 4 * 2 + value % 2
            assert cells[row][col].text == f"T{thread}v{value}"


def test_neighbouring_threads_hold_neighbouring_runs(facts):
    cells = drawing.draw(facts["derived"]["coalesced"]).cells
    for row in range(32):
        assert [cell.colour for cell in cells[row]] == [
            row % 16 * 8 + c // 4 % 8 for c in range(128)
        ]


def test_what_a_partition_derives(facts):
    derived = facts["derived"]
    assert derived["misplaced"] == 0
    assert [derived[f"mma {name}"] for name in ("slots", "run", "sharing")] == [2, 2, 0b11]
    assert [derived[f"coalesced {name}"] for name in ("slots", "run", "sharing")] == [2, 4, 0b111]


@pytest.mark.parametrize("swizzle", [128, 64, 32])
def test_shared_tiles_are_dense_and_free_of_bank_conflicts(facts, swizzle):
    tile = facts["derived"][str(swizzle)]
    assert tile["swizzle_bytes"] == swizzle
    pieces = torch.tensor([[cell.colour for cell in row] for row in drawing.draw(tile).cells])
    assert pieces.flatten().sort().values.tolist() == list(range(pieces.numel()))
    for eight_rows in pieces.unflatten(0, (-1, 8)).mT.flatten(0, 1):
        assert sorted((eight_rows % 8).tolist()) == list(range(8))


def test_arguments_are_laid_out_as_in_a_struct(facts):
    found = [(p["offset"], p["kind"], p["dtype"]) for p in facts["parameters"]]
    assert found == [
        (0, "global", "float32"),
        (72, "number", "int32"),
        (80, "number", "float64"),
        (128, "tma", "float16"),
    ]


@pytest.mark.parametrize(
    ("problems", "tiles", "blocks", "balanced"),
    [(37, 3, 16, False), (1, 1, 1, True), (3, 5, 15, True), (41, 7, 16, True), (90, 1, 16, True),
     # In these two, the tiles of a few problems just fill the grid.
     (256, 4, 132, True), (16, 64, 132, True)],
)  # fmt: skip
@pytest.mark.sampled(3)
def test_schedules_deal_each_job_once_and_evenly(problems, tiles, blocks, balanced):
    config = {"problems": problems, "tiles": tiles, "blocks": blocks, "balanced": balanced}
    dealt = compiled("Dealing", **config).facts["derived"]
    assert (dealt["once"], dealt["idle"]) == (problems * tiles, 0)
    mean_cost, dearest = ((tiles + 1) / 2, tiles) if balanced else (1, 1)
    assert dealt["longest"] <= max(dearest, 1.05 * problems * tiles * mean_cost / blocks + 1)


@pytest.mark.parametrize(
    ("problems", "tiles", "blocks"), [(1, 1, 1), (3, 7, 21), (90, 3, 12), (20, 16, 12)]
)
@pytest.mark.sampled(2)
def test_lpt_order_gives_each_job_once_and_leaves_small_gaps(problems, tiles, blocks):
    drawn = compiled("Drawing", problems=problems, tiles=tiles, blocks=blocks).facts["derived"]
    assert (drawn["once"], drawn["late"]) == (problems * tiles, 0)
    assert drawn["longest"] <= max(tiles, 1.03 * problems * tiles * (tiles + 1) / 2 / blocks + 1)


@pytest.mark.kernels
@pytest.mark.parametrize("transposed_b", [False, True])
@pytest.mark.parametrize("transposed_a", [False, True])
@pytest.mark.parametrize(("n", "depth"), [(96, 32), (48, 16)])  # tv.matmul has the widest swizzle
def test_products_in_every_operand_order(device, n, depth, transposed_a, transposed_b):
    def operand(rows, k, transposed):
        x = torch.randint(-3, 4, (rows, k), device=device).half()
        return x.T.contiguous().T if transposed else x

    for k in (8, 3 * depth, 5 * depth - 8):  # one, stages + 1 and 2 stages + 1 tiles
        a, b = operand(64, k, transposed_a), operand(n, k, transposed_b)
        assert tv.testing.check_configs(product, a, b, depth) == 2


@pytest.mark.kernels
def test_products_of_e4m3(device):
    for k in (16, 3 * 64, 5 * 64 - 16):
        a, b = (torch.randint(-3, 4, (rows, k), device=device).to(E4M3) for rows in (64, 48))
        assert tv.testing.check_configs(product, a, b, 64) == 2

    # Hopper's accumulator loses a term that is 2^-16 of the sum.
    a, b = (torch.ones(rows, 128, device=device) for rows in (64, 48))
    a[:, 0] = b[:, 0] = 256
    lost = 127 * gpu_of(device).generation.has_wgmma
    assert (product(a.to(E4M3), b.to(E4M3)) == 65536 + 127 - lost).all()


@gpu
def test_a_barrier_that_times_out_traps():
    script = """if True:
        import torch
        from product import product
        a = torch.ones(64, 128, device="cuda").half()
        print("whole:", product(a, a).unique().item())
        product(a, a, withheld=1).cpu()
    """
    output = run_python("-c", script, status=1, TORCH_VIDRIAL_BARRIER_TIMEOUT="1")
    assert "whole: 128.0" in output and "CUDA error" in output


@pytest.mark.kernels
def test_printing(device, capfd):
    x = torch.arange(64.0, device=device).view(8, 8)
    jit.Launcher(compiled("Printing", gpu_of(device)))(x.get_device(), (2, 1, 1), (x,))
    x.cpu()  # which waits for the kernel
    lines = capfd.readouterr().out.splitlines()
    assert len(lines) == 1 + 2 + 8
    assert {"x[1, 2] = 10", "x[1, 3] = 11", "tile[1] = 1 9 17 25 33 41 49 57"} <= set(lines)
    (layout,) = (json.loads(line[8:]) for line in lines if line.startswith("Piece = "))
    assert layout["threads"] == {"shape": [4, 8], "stride": [16, 1]}
