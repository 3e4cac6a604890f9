"""The package as users get it, and the programs that the README tells them to run."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT, run_python

# pip builds with what is installed, so that these tests need no network.
PIP = ["-m", "pip", "install", "--quiet", "--no-build-isolation", "--no-deps", "--no-index"]
BUILD_INPUTS = ["csrc", "torch_vidrial", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md"]


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    for name in BUILD_INPUTS:
        if (ROOT / name).is_dir():
            built = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(ROOT / name, folder / name, ignore=built)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_finds_its_headers_and_its_tables(
    source, tmp_path, empty_cache, monkeypatch, route
):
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
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    output = run_python("-m", "torch_vidrial", "doctor", PYTHONPATH=path)
    assert f"headers in {site}/torch_vidrial/include" in output and "attention compiles" in output
    for table in ("forward_table.json", "backward_table.json"):
        assert (site / "torch_vidrial/ops/attention" / table).is_file()
    assert (site / "torch_vidrial/include/vidrial/debug.cuh").is_file()


def test_importing_touches_neither_the_gpu_nor_the_compilers():
    script = """if True:
        import sys, torch, torch_vidrial
        print(torch.cuda.is_initialized())
        print("torch._dynamo" in sys.modules, "matplotlib" in sys.modules)
    """
    assert run_python("-c", script).split()[-3:] == ["False"] * 3


def test_the_transformer_example(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    context = 64 if device == "cpu" else 3000
    output = run_python(
        ROOT / "examples/transformer.py", ROOT / "README.md", "--context", context, **hidden
    )
    assert float(re.search(r"logits differ by ([\d.]+)%", output)[1]) < 3
    assert len(re.findall(r"attention: [\d.]+ ms", output)) == 2
    assert ("ran its PyTorch reference" in output and "0 bytes spilled" in output) == bool(hidden)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "flags"), [("attention", []), ("training", ["--train"])])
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
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean():
    script = """if True:
        import torch, torch_vidrial as tv
        for size, causal, heads in (64, True, 200), (128, False, 3), (256, True, 3), (7, False, 3):
            q, k = (torch.randn(1, heads, n, size, device="cuda").bfloat16() for n in (193, 131))
            options = {"causal": causal, "return_lse": True}
            if size == 64:
                options |= {"window": (70, 0), "softcap": 5.0, "dropout_p": 0.1}
                options["sinks"] = torch.randn(heads, device="cuda")
                options["mask"] = torch.randn(193, 131, device="cuda").bfloat16().requires_grad_()
            elif size == 128:
                options["mask"] = torch.rand(193, 131, device="cuda") > 0.5
            out, lse = tv.attention(q.requires_grad_(), k.requires_grad_(), k, **options)
            out.sum().backward()
            print("finite", all(x.isfinite().all().item() for x in (out, q.grad, k.grad)))
    """
    # Without the caching allocator, each tensor has bounds of its own.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = ["--tool", "memcheck", "--error-exitcode", "1", "--kernel-name", "kns=vidrial_"]
    command = ["compute-sanitizer", *options, sys.executable, "-c", script]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0 and "0 errors" in run.stdout, run.stdout + run.stderr
    assert run.stdout.count("finite True") == 4
