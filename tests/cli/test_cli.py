"""python -m torch_vidrial"""

import dataclasses
import re
import sys
from pathlib import Path

import flawed
import numpy as np
import pytest
import torch
from support import HOPPER, ROOT, run_python

from torch_vidrial import jit
from torch_vidrial.cli import main, naming, report
from torch_vidrial.jit import headers, nvrtc, toolchain
from torch_vidrial.ops.attention.kernels.forward import forward
from torch_vidrial.tuning import records, selection
from torch_vidrial.tuning.sweep import Outcome, Sweep

gpu = pytest.mark.gpu
PNG = b"\x89PNG"


@pytest.fixture
def cli(capsys):
    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run


def test_doctor(no_records):
    records.folder().mkdir()
    (records.folder() / "cut.json").write_text("{")
    output = run_python("-m", "torch_vidrial", "doctor")
    assert "attention compiles for sm_90a" in output and "cut.json is damaged" in output
    assert ("cuda:0" if torch.cuda.is_available() else "no GPU is visible") in output


def test_doctor_says_how_to_mend_missing_headers(cli, monkeypatch):
    toolchain.current()
    monkeypatch.setattr(headers, "wheel_dirs", lambda package, below: [])
    monkeypatch.setattr(headers, "_THIRD_PARTY", Path("/nowhere"))
    monkeypatch.setattr(headers, "toolchain_dirs", headers.toolchain_dirs.__wrapped__)
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    assert re.search("broken .* pip install 'nvidia-cutlass", cli("doctor", status=1))


def test_explain(cli):
    command = "explain attention head_size=64 --arch sm_90 --config warpgroups=2 key_tile=128"
    tree = cli(command)
    assert re.search(r"scores\n.*64 x 128 float32\n.*registers a thread: 64", tree)
    assert "(128, (64, 1)):(64, (1, 8192))" in tree
    difference = cli(f"{command} --versus key_tile=64")
    assert re.search(r"scores / registers a thread +64 +32", difference)
    assert "output / tile" not in difference


def test_explain_draws(cli, tmp_path):
    command = "explain strided_copy:copy_ --draw"
    assert re.search(r"1 +T8v0 +T8v1", cli(f"{command} read --plot {tmp_path}/read.png"))
    assert (tmp_path / "read.png").read_bytes().startswith(PNG)
    assert re.search(r"1 +144b4 +128b0", cli(f"{command} shared"))


def test_precompile_leaves_nothing_to_compile(cli, empty_cache, monkeypatch):
    assert "kernels for sm_90a" in cli(
        "precompile attention head_size=256 dtype=float16 --arch sm_90"
    )
    monkeypatch.setattr(nvrtc, "compile_source", None)
    kernel, h200 = forward.definition, dataclasses.replace(HOPPER, model="NVIDIA H200")
    for length in (1, 300, 5000, 100_000):
        call = kernel.plan(*kernel.example("meta", 1, 8, length, 256, dtype=torch.float16))
        tuning = selection.choose(kernel, call, h200).tuning
        assert jit.build(kernel.template.program(h200, call.spec, tuning)).cubin


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain softmax", "FILE.py:NAME"),
        ("explain nowhere.py:kernel", "cannot be imported"),
        (f"explain {ROOT}/tests/kernels/layouts.cuh", "FILE.py:NAME"),
        ("explain softmax:missing", "it has softmax"),
        ("explain attention depth=3", "it has batch, heads"),
        ("explain attention causal", "name=value"),
        ("explain attention head_size=640", "from 1 to 576"),
        ("explain attention --config tile=3", "it has warpgroups"),
        ("explain attention --config stages=many", "takes one int"),
        ("explain attention --config stages=9", "shared memory"),
        ("explain softmax:softmax --draw y", "it has x"),
        ("precompile attention --arch hopper", "choose from sm_80"),
        ("tune softmax:softmax --table", "has no table"),
    ],
)
def test_mistakes_are_explained(cli, line, message):
    assert message in cli(line, status=1)


MATRIX = torch.empty(4, 4096, dtype=torch.bfloat16, device="meta")
ROW = MATRIX[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MATRIX, ROW, MATRIX), "passes 3 arguments, but its run takes 4:.*3: a number"),
        ((MATRIX, ROW.half(), MATRIX, 0.1), "argument 1 .* of bfloat16 .* a tensor of float16"),
        ((MATRIX, ROW, MATRIX[None], 0.1), r"argument 2 .* 2-d .* shape \(1, 4, 4096\)"),
        ((MATRIX[:, 1:], ROW, MATRIX, 0.1), r"argument 0 .* multiple of 8, .* \(4, 4095\)"),
        ((MATRIX, 0.1, MATRIX, 0.1), "argument 1 .* 1-d tensor .* passes 0.1"),
        ((MATRIX, ROW, MATRIX, ROW), "argument 3 .* a number that fits float32, .* a tensor"),
        ((MATRIX, ROW, MATRIX, None), "argument 3 .* passes None"),
        ((MATRIX, None, MATRIX, np.float32(1)), None),
    ],
)
def test_explain_refuses_arguments_that_run_does_not_take(cli, monkeypatch, arguments, message):
    call = naming.planned_call(naming.load_kernel("rms_norm:rms_norm"), {})
    call.arguments = arguments
    monkeypatch.setattr(naming, "planned_call", lambda kernel, case: call)
    output = cli("explain rms_norm:rms_norm --brief --arch sm_90", status=int(bool(message)))
    assert re.search(message or "bytes spilled", output, re.DOTALL)


def test_a_report_shows_every_config_beside_the_peers(tmp_path):
    outcomes = [Outcome({"tile": 1}, "ok", "", 2.0, 3), Outcome({"tile": 2}, "wrong", "by far")]
    result = Sweep(outcomes, {"rival": 3.0}, {"ghost": "not installed"})
    for expected in (r"1 +2.0 +3 +ok", r"2 +wrong: by far", "rival: 3.0", "ghost did not run"):
        assert re.search(expected, report.table(result))
    report.plot(result, "title", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)


@gpu
@pytest.mark.slow
@pytest.mark.gpu_cases(0)
def test_a_config_that_hangs_or_faults_costs_only_itself(cli, no_records, tmp_path):
    output = cli(f"tune flawed:reckless size=500 --patience 10 --out {tmp_path}")
    statuses = dict(re.findall(r"^ +(\d) [ \d.]+ ([a-z ]+)", output, re.MULTILINE))
    expected = ["ok", "ok", "wrong", "wrong", "wrong", "does not compile", "faults", "hangs"]
    assert [statuses[str(flaw)] for flaw in range(8)] == expected
    assert [record.tuning for record in records.stored()] == [{"flaw": flawed.NONE}]
    assert "reference:" in output
    assert (tmp_path / "tests-reckless-size-500.png").read_bytes().startswith(PNG)


@gpu
@pytest.mark.slow
@pytest.mark.gpu_cases(0)
def test_tune_rewrites_its_rows_of_a_table(cli, no_records, tmp_path):
    table, file = tmp_path / "table.json", tmp_path / "tabled.py"
    file.write_text(
        "import flawed, pathlib\n"
        "cases = [{'size': 100}, {'size': 1000}]\n"
        f"table = pathlib.Path({str(table)!r})\n"
        "kernel = flawed.define_add_one('tabled', 0, 1, cases=cases, table=table, revision=2)\n"
    )
    row = records.Record(
        "tests::tabled", "2", "other", jit.target_of(0).arch, {}, {"size": 128}, {}, 1, True, ""
    )
    ours = dataclasses.replace(row, gpu=jit.target_of(0).model)
    records.write(table, [row, ours, dataclasses.replace(row, revision="1")])
    cli(f"tune {file}:kernel --table")
    rows = [(r.gpu, r.bucket["size"], r.tuning) for r in records.read(table)]
    assert rows == [(ours.gpu, 128, {"flaw": 0}), (ours.gpu, 1024, {"flaw": 0}), ("other", 128, {})]
    assert records.stored() == []


@pytest.fixture
def own_kernel(tmp_path, monkeypatch):
    """A user's kernel that imports its sibling, run from a folder with files of the same names."""
    own, example = tmp_path / "own", ROOT / "examples/kernels/softmax"
    own.mkdir()
    (own / "softmax.cuh").write_bytes(example.with_suffix(".cuh").read_bytes())
    (own / "sibling_of_softmax.py").touch()
    text = example.with_suffix(".py").read_text().replace("examples::", "tests::own_")
    (tmp_path / "softmax.cuh").write_text("#error another file")
    (tmp_path / "sibling_of_softmax.py").write_text("raise RuntimeError('another file')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` does
    yield own / "softmax.py", f"{text}import sibling_of_softmax\nNAME = 'gr\xfcn'\n"
    sys.modules.pop("sibling_of_softmax", None)


def test_namesakes_in_the_working_directory_are_not_used(own_kernel, capsys):
    path, text = own_kernel
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert main(["explain", "own/softmax.py:softmax", "--brief"]) == 0
    assert "tests::own_softmax on" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_python_file_that_is_not_utf_8_is_named(own_kernel, capsys, encoding):
    path, text = own_kernel
    path.write_text(text, encoding)
    assert main(["explain", "own/softmax.py:softmax"]) == 1
    assert "Save it as UTF-8" in capsys.readouterr().err
