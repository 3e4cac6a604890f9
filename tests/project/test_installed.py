"""The package as users get it, and the programs that the README tells them to run."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT, run_python

from torch_vidrial.jit import headers, toolchain

# pip builds with what is installed, so that these tests need no network.
PIP = ["-m", "pip", "install", "--quiet", "--no-build-isolation", "--no-deps", "--no-index"]
BUILD_INPUTS = ["csrc", "torch_vidrial", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md"]


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    for name in BUILD_INPUTS:
        if (ROOT / name).is_dir():
            built = shutil.ignore_patterns("*.so", "__pycache__", "third_party")
            shutil.copytree(ROOT / name, folder / name, ignore=built)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def build_requirements(folder):
    """Stands in for the wheels of CuTe and CCCL, which only pip's build environment has."""
    cute, cccl, *_ = headers.toolchain_dirs(toolchain.current().include_dir)
    for path, real in ("cutlass_library/source/include", cute), ("nvidia/cu13/include/cccl", cccl):
        (folder / path).parent.mkdir(parents=True)
        (folder / path).symlink_to(real)
    for name, version in ("nvidia_cutlass", "4.2.0"), ("nvidia_cuda_cccl", "13.0.0"):
        (metadata := folder / f"{name}-{version}.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return folder


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.sampled(1)
def test_an_install_finds_its_headers_and_its_tables(
    source, tmp_path, empty_cache, monkeypatch, route
):
    monkeypatch.setenv("CXXFLAGS", "-O0")  # the launcher's speed is not under test
    usual_path = os.environ.get("PYTHONPATH", "")
    wheels = build_requirements(tmp_path / "wheels")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(wheels), usual_path]))
    if route == "wheel":  # built from the source distribution
        run_python("-m", "build", "--no-isolation", "--skip-dependency-check", source)
        (requirement,) = source.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
            subprocess.run(["git", *command], cwd=source, check=True)
        requirement = f"git+{source.as_uri()}"
    site = tmp_path / "site"
    run_python(*PIP, "--target", site, requirement)
    shutil.rmtree(source)

    monkeypatch.chdir(tmp_path)
    path = os.pathsep.join([str(site), usual_path])
    output = run_python("-m", "torch_vidrial", "doctor", PYTHONPATH=path)
    assert f"headers in {site}/torch_vidrial/include" in output and "attention compiles" in output
    assert f"headers in {site}/torch_vidrial/third_party/cccl" in output
    for table in (
        "attention/kernels/forward_table",
        "attention/kernels/backward_table",
        "matmul/kernels/table",
    ):
        assert (site / f"torch_vidrial/ops/{table}.json").is_file()
    for header in ("debug.cuh", "emulator/toolchain.h", "emulator/runtime/launch.h"):
        assert (site / "torch_vidrial/include/vidrial" / header).is_file()


@pytest.fixture
def listed():
    tomllib = pytest.importorskip("tomllib")
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def test_every_import_is_a_dependency_or_an_extra(listed):
    text = "\n".join(path.read_text() for path in (ROOT / "torch_vidrial").rglob("*.py"))
    statement = r"^ *(?:import (\w+)[\w.]*(?: as \w+)?$|from (\w+)[\w.]* import )"
    imported = {"".join(names) for names in re.findall(statement, text, re.MULTILINE)}
    known = {re.match(r"\w+", x)[0] for x in listed} | {"matplotlib", "transformers"}
    known |= {"cutlass", "triton"}  # only for a body whose author has imported them
    assert imported - known - sys.stdlib_module_names == {"torch_vidrial"}


def test_no_dependency_can_change_what_came_with_torch(listed):
    """Its builds pin the wheels of NVIDIA, and pip meets a conflict by replacing torch."""
    of_cuda = {x for x in listed if x.startswith(("torch", "nvidia", "cuda", "triton"))}
    assert of_cuda == {
        "torch>=2.11",
        *(f"nvidia-cuda-{x}>=13" for x in ("crt", "nvrtc", "runtime")),
    }


def test_importing_touches_neither_the_gpu_nor_the_compilers():
    script = """if True:
        import sys, torch, torch_vidrial
        print(torch.cuda.is_initialized())
        print("torch._dynamo" in sys.modules, "matplotlib" in sys.modules)
        print("torch.distributed.tensor" in sys.modules)
        print("triton" in sys.modules, "cutlass" in sys.modules)
    """
    assert run_python("-c", script).split()[-6:] == ["False"] * 6


@pytest.mark.slow
@pytest.mark.not_emulated
@pytest.mark.gpu_cases(0)
def test_the_transformer_example(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    context = 64 if device == "cpu" else 3000
    output = run_python(
        ROOT / "examples/transformer.py", ROOT / "README.md", "--context", context, **hidden
    )
    assert float(re.search(r"logits differ by ([\d.]+)%", output)[1]) < 3
    assert len(re.findall(r"attention: [\d.]+ ms", output)) == 2
    assert ("ran its PyTorch reference" in output and "0 bytes spilled" in output) == bool(hidden)


@pytest.mark.slow
@pytest.mark.not_emulated
def test_the_first_command(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    output = run_python(ROOT / "examples/finetune.py", "--tokens", 64, "--steps", 3, **hidden)
    first, last = zip(*re.findall(r"goes from ([\d.]+) to ([\d.]+)", output), strict=True)
    assert len(first) == 2 and float(last[1]) < float(first[1])
    assert ("0 of 4 calls" if hidden else "16 of 16 calls") in output


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "flags"), [("attention", []), ("training", ["--train"])])
@pytest.mark.slow
@pytest.mark.gpu_cases(1)
def test_the_benchmark(tmp_path, name, flags):
    # A stand-in for a package of that name, with a wrong result.
    (tmp_path / "flash_attn_interface.py").write_text(
        "def flash_attn_func(q, k, v, causal): return q + k.mean() + v.mean()"
    )
    output = run_python(
        ROOT / "benchmarks/attention.py",
        *("--only", "prompt", "--rounds", 1, "--out", tmp_path, "--peers", "cuDNN", "flash-attn 3"),
        *flags,
        PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
    )
    (row,) = json.loads((tmp_path / f"{name}.json").read_text())["suites"]["models"]
    assert set(row["microseconds"]) - {"vidrial, deterministic"} == {"vidrial", "cuDNN"}
    assert "flash-attn 3 is absent everywhere: its result is wrong" in output
    assert "x cuDNN" in (tmp_path / f"{name}.md").read_text()
    assert (tmp_path / f"{name}.png").stat().st_size > 0


@pytest.mark.gpu
@pytest.mark.gpu_cases(0)
def test_the_benchmark_of_live_sizes(tmp_path):
    options = "--shapes", "64x128", "--rounds", 1, "--peers", "exact", "--out", tmp_path
    run_python(ROOT / "benchmarks/live_sizes.py", *options)
    (row,) = json.loads((tmp_path / "live_sizes.json").read_text())["suites"]["gemm"]
    assert set(row["microseconds"]) == {"vidrial", "cuBLAS exact"}


@pytest.mark.gpu
@pytest.mark.gpu_cases(0)
def test_the_benchmark_of_the_gemm_family(tmp_path):
    options = "--shapes", "m1 n4096 k4096", "--rounds", 1, "--out", tmp_path
    run_python(ROOT / "benchmarks/gemm_family.py", *options)
    (row,) = json.loads((tmp_path / "gemm_family.json").read_text())["suites"]["nvfp4"]
    assert set(row["microseconds"]) == {"vidrial", "vidrial bf16", "cuBLAS"}


@pytest.mark.not_emulated
def test_the_mixture_of_experts_example(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    output = run_python(ROOT / "examples/mixture_of_experts.py", **hidden)
    fewest = [int(count) for count in re.findall(r"right with (\d+) to", output)]
    assert fewest[0] > 0 and fewest[3] == 0 and ("One graph" in output) != bool(hidden)
