"""Plants one-line faults in the shipped kernels, and checks that `pytest` fails on each.

    python tests/planted_faults.py [words of a fault's name]

It needs no GPU, and edits a copy of the checkout. To save time it runs only one file of tests for
each fault. Those are the cases that a whole run has, since the samples are seeded test by test.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Fault(NamedTuple):
    name: str
    header: str
    right: str
    wrong: str
    tests: str


FAULTS = [
    Fault("a missing gemm_wait", "attention/decode/consumer.cuh",
          "else gemm_wait(scores);", "", "attention_decode"),
    Fault("a gemm_wait that leaves its own product in flight",
          "attention/sm90/two_pass_backward.cuh",
          "finish_sums<1>();", "finish_sums<3>();", "attention_gradients"),
    Fault("a block that adds out of turn", "core/semaphore.cuh",
          "arch::load_acquire(word) != tag + holder", "false", "attention_fused"),
    Fault("a stage released early", "matmul/operands.cuh",
          "gemm_wait<1>(sums);", "gemm_wait<2>(sums);", "matmul"),
    Fault("a tile used before it has landed", "attention/sm90/forward.cuh",
          "    values.wait();", "", "attention_values"),
    Fault("a barrier count too low", "attention/forward.cuh",
          "values().init(L::fp8_cache ? L::widening_warps : L::Roles::consumer_warps)",
          "values().init(L::Roles::consumer_warps - 1)",
          "attention_values"),
    Fault("a barrier count too high", "matmul/gemm.cuh",
          "init(Roles::consumer_warps)", "init(Roles::consumer_warps + 1)", "matmul"),
    Fault("a wrong swizzle in WGMMA's descriptor", "arch/sm90/descriptor.cuh",
          "== 128  ? 1u", "== 128  ? 2u", "attention_values"),
    Fault("a wrong swizzle for ldmatrix", "core/shared_tile.cuh",
          "(first ^ within) + (bytes - within)", "first + bytes", "attention_values"),
    Fault("an edge tile not masked", "attention/decode/consumer.cuh",
          "task.band.hide_outside(scores, tile.corner, tile.fold);", "", "attention_decode"),
    Fault("the tail past a live length not zeroed", "matmul/operands.cuh",
          "zero_from_column(slice(a, last), live), zero_from_column(slice(b, last), live);", "",
          "matmul"),
    Fault("rows past a live length not written", "attention/sm90/forward.cuh",
          "fill(rows_of(L::Writer::global(to.out).matrix(batch, head), rows), filler);", "",
          "attention_lengths"),
    Fault("a missing proxy fence", "core/output.cuh",
          "    arch::fence_shared_for_async();", "", "primitives"),
    Fault("a missing __syncthreads", "attention/sm80/forward.cuh",
          "if constexpr (!one_stage) __syncthreads();", "", "attention_values"),
    Fault("a race in shared memory", "retention/state_pass.cuh",
          "F&& f) {\n    __syncthreads();", "F&& f) {", "retention_state"),
    Fault("cp.async reads past the last row", "core/tile_copy.cuh",
          "first_row + p.row < matrix.rows", "first_row + p.row <= matrix.rows", "primitives"),
    Fault("no wait for the kernel ahead", "attention/decode/decode.cuh",
          "    arch::wait_for_earlier_kernels();", "", "attention_decode"),
    Fault("no softmax", "attention/softmax.cuh",
          "    update_running_max(scores);\n    exponentiate(scores);",
          "    update_running_max(scores);",
          "attention_values"),
]  # fmt: skip


def failure(fault, checkout, environment):
    """What the first test to fail says, or None."""
    header = checkout / "csrc/vidrial" / fault.header
    source = header.read_text()
    if source.count(fault.right) != 1:
        raise SystemExit(f"{fault.header} must have {fault.right!r} once: update {fault.name!r}")
    header.write_text(source.replace(fault.right, fault.wrong))
    command = [sys.executable, "-m", "pytest", "-xq", "-m", "emulated", "--tb=short"]
    command += map(str, checkout.glob(f"tests/**/test_{fault.tests}.py"))
    run = subprocess.run(
        command, cwd=checkout, env=environment, capture_output=True, text=True, check=False
    )
    header.write_text(source)
    said = re.search(r"^E +(.+)", run.stdout, re.MULTILINE)
    if run.returncode and (not said or "did not compile" in run.stdout or "ERROR" in run.stdout):
        raise SystemExit(f"{fault.name!r} kept the tests from running:\n{run.stdout}{run.stderr}")
    return said and said[1].removeprefix("torch_vidrial.emulator.reports.")


def main(words):
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        checkout = Path(folder, "checkout")
        shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        environment = {"TORCH_VIDRIAL_CACHE": f"{folder}/cache"} | os.environ
        for fault in (x for x in FAULTS if words in x.name):
            said = failure(fault, checkout, environment)
            print(f"{'caught' if said else 'MISSED'}: {fault.name}\n    {said or ''}", flush=True)
            missed += not said
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(" ".join(sys.argv[1:])))
