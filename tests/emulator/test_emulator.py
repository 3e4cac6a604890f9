"""What tv.emulate reports, and how it fits into a program. test_primitives.py has its results."""

import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import softmax
import torch
import torch.nn.functional as F
from support import KERNELS, ROOT, assert_attention, kernels_launched, qkv

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.tuning import records

HEADER = KERNELS / "mistakes.cuh"
FRESH_SHARED, WARP_ORDER, PRINT = 100, 101, 102


def number_of(mistake):
    (line,) = (x for x in HEADER.read_text().splitlines() if x.endswith(f"// {mistake}"))
    return int(re.search(r"\d+", line)[0])


def run(number, arch="sm_90", **options):
    x, tiles = torch.zeros(6, 12)[1:5, :8], torch.ones(64, 64, dtype=torch.bfloat16)
    with tv.emulate(arch, **options) as gpu:
        binary = jit.build(jit.Template("mistakes", HEADER, "Mistakes").program(gpu))
        jit.Launcher(binary)(-1, (1, 1, 1), (number, x, torch.tensor([0, 2.5]), tiles))
    return x


X = r"argument 1 \(torch.float32, shape \(4, 8\), strides \(12, 1\)\)"
ON_BOTH = {
    "before init": "uses the mbarrier at byte 8192 of Shared before its init",
    "past the end": f"writes 4 bytes, 24 bytes past the end of {X}",
    "before the start": f"reads 4 bytes, 48 bytes before the start of {X}",
    "in a gap": f"writes 4 bytes, beside the elements, at byte 80, of {X}",
    "to an input": "writes argument 2 .*, which is const",
    "null": "far from every tensor",
    "outside a tile": r"takes row \d+ of a shared tile that has 8",
    "outside an array": r"takes element 4 of 'int \[4\]'",
    "misaligned": "needs a multiple of 16 bytes, and is 4 past one",
    "by zero": "thread 0 of block .0, 0, 0. divides an integer by zero",
    "trap": "traps",
    "diverged": "deadlock(.|\n)*warps 0, 1, 2, 3 wait at __syncwarp for their other lanes",
    "counts differ": "another count of threads|deadlock",
    "no wait": r"reads byte \d+ of Shared while an asynchronous copy is filling it",
}
ON_HOPPER = {
    "early": "before arch::wait_for_earlier_kernels",
    "no gemm_wait": "reads an accumulator before the gemm_wait",
    "operand in use": "while a WGMMA or a TMA store is reading it",
    "overwritten": "has changed or left an accumulator",
    "no fence": "wrote with no arch::fence_shared_for_async",
    "registers": "deadlock(.|\n)*256 registers a thread",
}


@pytest.mark.parametrize(
    ("mistake", "message", "arch"),
    [
        *((*case, "sm_90") for case in (ON_BOTH | ON_HOPPER).items()),
        *((*case, "sm_80") for case in ON_BOTH.items()),
        ("other generation", "WGMMA, which only sm_90 has", "sm_80"),
    ],
)
def test_a_mistake_is_reported_with_its_line(mistake, message, arch):
    if mistake == "by zero" and os.uname().machine != "x86_64":
        pytest.skip("only this CPU traps on it")
    with pytest.raises(tv.EmulatorError, match=message) as caught:
        run(number_of(mistake), arch)
    assert re.search(rf"{re.escape(str(HEADER))}:\d+: .*// {mistake}$", str(caught.value), re.M)
    assert run(WARP_ORDER, arch).sum() == 6  # the next launch is none the worse


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("abandoned", "ends while an asynchronous copy is filling byte 0 of Shared"),
        ("store not awaited", "exits before arch::tma_wait_for_store_reads"),
        ("recursion", "overflows its stack|out of bounds"),
    ],
)
def test_a_mistake_that_has_no_one_line(mistake, message):
    with pytest.raises(tv.EmulatorError, match=message):
        run(number_of(mistake))


def test_a_deadlock_names_each_barrier_and_its_warps():
    with pytest.raises(tv.EmulatorError, match=r"deadlock in block \(0, 0, 0\)") as caught:
        run(number_of("deadlock"))
    report = str(caught.value)
    assert "warp 3 wait at named barrier 5, which has 1 of its 2 warps" in report
    assert "warps 0, 1, 2 wait at the mbarrier at byte 8192 of Shared" in report
    assert "lacks 1 of its 1 arrivals" in report and "pipeline.full[cursor.stage()].wait" in report


def test_an_endless_loop_ends():
    with pytest.raises(tv.EmulatorError, match=r"still running after 0.2 s"):
        run(number_of("endless"), seconds=0.2)


def test_ctrl_c_ends_a_launch():
    run(WARP_ORDER)  # which compiles
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            run(number_of("endless"), seconds=600)
    finally:
        signal.signal(signal.SIGINT, outer)


def test_fresh_memory_holds_nan():
    assert run(FRESH_SHARED)[0, 0].isnan()


def test_the_seed_decides_the_order_of_warps():
    def orders():
        return [tuple(run(WARP_ORDER, seed=seed)[0, :4].tolist()) for seed in range(12)]

    first = orders()
    assert first == orders() and len(set(first)) > 4
    assert {tuple(sorted(order)) for order in first} == {(0, 1, 2, 3)}


def test_printf(capfd):
    run(PRINT)
    assert capfd.readouterr().out == "thread 77 has 2.5\n"


@pytest.mark.sampled(0)
@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_stops_in_a_kernel_and_sees_its_variables(tmp_path):
    header = ROOT / "examples/kernels/softmax.cuh"
    line = next(n for n, x in enumerate(header.read_text().splitlines(), 1) if "load(" in x)
    script = "import torch, softmax, torch_vidrial as tv\nwith tv.emulate('sm_80'):\n"
    script += "    softmax.softmax(torch.ones(3, 8))"
    commands = [
        "set breakpoint pending on",
        f"break softmax.cuh:{line} if blockIdx.x == 2",
        "run",
        "print first_row",
    ]
    session = subprocess.run(
        ["gdb", "--batch", "--nx", *(f"--eval-command={x}" for x in commands), "--args",
         sys.executable, "-c", script],
        env=os.environ | {"TORCH_VIDRIAL_EMULATOR_DEBUG": "1", "TMPDIR": str(tmp_path)},
        cwd=header.parent, capture_output=True, text=True, check=False,
    )  # fmt: skip
    if "ptrace" in session.stderr:
        pytest.skip("this machine lets no debugger run")
    assert "$1 = 2" in session.stdout, session.stdout + session.stderr


def test_only_the_block_and_the_thread_that_ask_are_emulated():
    x = torch.ones(2, 4, dtype=torch.float64)  # which the kernel does not take
    with tv.emulate("sm_80"):
        with pytest.raises(tv.FallbackError):
            softmax.softmax(x)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(softmax.softmax, x).result().sum() == 2
        with tv.emulate("sm_120") as inner:
            assert jit.target_of(-1) == inner and inner.shared_bytes == 99 * 1024
        assert jit.target_of(-1).capability == 80
    assert softmax.softmax(x).sum() == 2


def test_threads_emulate_side_by_side():
    def work(arch):
        with tv.emulate(arch):
            x = torch.randn(37, 1000)
            return all(softmax.softmax(x).allclose(x.softmax(-1)) for _ in range(5))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, ["sm_86", "sm_90"] * 2))


def test_a_call_gets_the_config_of_the_gpu(no_records):
    with tv.emulate("sm_90") as gpu:
        assert dataclasses.replace(gpu, emulated=False) == jit.target.named("sm_90")
        with tv.autotune(progress=False):
            softmax.softmax(torch.randn(37, 1000))
    assert records.stored() == []


def test_the_patch_takes_emulated_calls():
    q, k, v = qkv("cpu")
    with tv.emulate("sm_90", multiprocessors=5), tv.patch_sdpa():
        outs = []
        names = kernels_launched(lambda: outs.append(F.scaled_dot_product_attention(q, k, v)))
    assert names == ["vidrial_attention"]
    assert_attention(outs[0], q, k, v)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "sm_75"}, "unknown architecture"),
        ({"arch": "sm_90", "multiprocessors": 0}, "multiprocessors"),
        ({"arch": "sm_90", "seconds": 0}, "seconds"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message), tv.emulate(**options):
        pass


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="GCC 11 or later, and no-such-compiler was not found"):
        run(WARP_ORDER)


def test_a_header_that_does_not_compile_names_its_line(tmp_path):
    header = tmp_path / "a $b 'c'" / "broken.cuh"
    header.parent.mkdir()
    header.write_text("\nint x = undeclared;\n")
    with tv.emulate("sm_90") as gpu, pytest.raises(tv.CompileError) as caught:
        jit.build(jit.Template("broken", header, "Broken").program(gpu))
    assert caught.value.first_error.startswith(f"{header}:2:")
