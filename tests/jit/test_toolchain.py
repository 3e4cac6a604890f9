"""Which NVRTC is taken, and what happens where none can serve the GPU."""

import dataclasses
import sys
from pathlib import Path
from types import SimpleNamespace

import every_op
import pytest
import torch

import torch_vidrial as tv
from torch_vidrial import cli, jit
from torch_vidrial.jit import nvrtc, target, toolchain
from torch_vidrial.jit.call import leaves, tensors_in

CUDA_12 = "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "nvidia/cuda_runtime/include"
CUDA_13 = "nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cu13/include"
TOOLKIT = "lib64/libnvrtc.so.12", "include"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """On a machine with nothing else, lays out a library whose content names its version."""
    monkeypatch.setattr(toolchain, "_find", toolchain._find.__wrapped__)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), str(tmp_path / "user")])
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.delenv("TORCH_VIDRIAL_NVRTC", raising=False)
    monkeypatch.setattr(nvrtc, "version", lambda library: tuple(Path(library).read_bytes()[:2]))
    monkeypatch.setattr(nvrtc, "capabilities", lambda library: [75, 80, 90])

    def lay_out(root, layout, *version, headers_in=None):
        library, folder = tmp_path / root / layout[0], tmp_path / (headers_in or root) / layout[1]
        for each in library.parent, folder:
            each.mkdir(parents=True, exist_ok=True)
        library.write_bytes(bytes(version) * 100_000)
        (folder / "cuda_bf16.h").touch()
        return str(library), folder

    return lay_out


def taken():
    return toolchain.current().library, toolchain.current().include_dir


def test_nvrtc_is_of_the_major_version_of_torch(install, monkeypatch):
    toolkit, new = install("toolkit", TOOLKIT, 12, 9), install("site", CUDA_13, 13, 2)
    for cuda, wanted in ("12.8", toolkit), ("13.0", new), (None, new):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        assert taken() == wanted
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert install("user", CUDA_12, 12, 8, headers_in="site") == taken()
    assert toolchain.unsupported_reason(90) is None


def test_patch_releases_are_told_apart(install):
    digests = set()
    for patch in 48, 88:
        install("site", CUDA_13, 13, 0, patch)
        digests.add(toolchain._find(None, "13.0").digest)
    assert len(digests) == 2


def test_an_old_build_of_torch_needs_a_chosen_nvrtc(install, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    assert "pip install 'nvidia-cuda-nvrtc-cu12'" in toolchain.unsupported_reason(90)
    install("site", CUDA_12, 12, 6)
    assert "need NVRTC 12.8 or newer, not NVRTC 12.6" in toolchain.unsupported_reason(90)
    monkeypatch.setenv("TORCH_VIDRIAL_NVRTC", str(tmp_path / "chosen"))
    with pytest.raises(ValueError, match=r"TORCH_VIDRIAL_NVRTC is .*chosen, which does not hold"):
        toolchain.unsupported_reason(90)
    assert install("chosen", CUDA_12, 12, 8) == taken()
    assert toolchain.unsupported_reason(90) is None


@pytest.fixture
def new_gpu(monkeypatch, request):
    """Device 0 is of an architecture that no NVRTC knows."""
    name = request.node.name  # for kernels remember their verdict on a GPU
    properties = SimpleNamespace(name=name, major=99, minor=0, multi_processor_count=200)
    properties.shared_memory_per_block_optin = 1 << 17
    monkeypatch.setattr(torch.version, "cuda", torch.version.cuda or "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(target, "installed", target.installed.__wrapped__)


@pytest.mark.parametrize("run_as", ["", "sm_86", "sm_90", "sm_990"])
def test_an_unknown_gpu_runs_as_no_other(new_gpu, monkeypatch, run_as):
    monkeypatch.setenv("TORCH_VIDRIAL_RUN_AS", run_as)
    assert "does not know sm_990" in cli.naming.BUILT_IN["matmul"].device_gap(0)


@pytest.mark.parametrize("name", sorted(set(every_op.NAMES) - {"dropout_seeds"}))
def test_every_op_falls_back_on_an_unknown_gpu(new_gpu, lenient, monkeypatch, name):
    inputs, op = every_op.inputs_of(name, "cpu"), every_op.op_named(name)
    expected = op(*(x.clone() if torch.is_tensor(x) else x for x in inputs))
    monkeypatch.setattr(jit, "target_of", lambda device: target.installed(0))
    with tv.emulate("sm_80"), pytest.warns(tv.FallbackWarning, match="does not know sm_990"):
        actual = op(*inputs)  # whose tensors now count as a GPU's
    first = [tensors_in(leaves(x))[0].float() for x in (actual, expected)]
    torch.testing.assert_close(*first, atol=0.05, rtol=0.05)


@pytest.mark.parametrize(
    ("version", "reason"), [(None, "does not know sm_990"), ((12, 6), "need NVRTC 12.8")]
)
def test_doctor_names_the_reason(new_gpu, monkeypatch, capsys, version, reason):
    found = dataclasses.replace(toolchain.current(), version=version or toolchain.current().version)
    monkeypatch.setattr(toolchain, "current", lambda: found)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert cli.main(["doctor"]) == 0
    (line,) = [x for x in capsys.readouterr().out.splitlines() if "cuda:0" in x]
    assert "runs PyTorch's attention" in line and reason in line
