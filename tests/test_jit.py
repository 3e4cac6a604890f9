"""Compiling, the cache and the launcher."""

import shutil
import signal
from dataclasses import dataclass

import pytest
import torch
from support import HOPPER, output_of, run_python, start_python

from torch_vidrial import jit
from torch_vidrial.jit import headers, keep, nvrtc

HEADER = """
#include <vidrial/core/global.cuh>
#include "number.h"
template <class Config>
struct Fill {
  static constexpr int threads = NUMBER * Config::factor;
  static __device__ void run(vidrial::Global<float, 1, 4> to, int value) {
    if (threadIdx.x < to.size(0)) to.row()[{0, int(threadIdx.x)}] = value;
  }
};
"""
BUILD = """if True:
    import dataclasses, pathlib, sys
    from torch_vidrial import jit
    config = dataclasses.make_dataclass("Config", ["factor"])(1)
    template = jit.Template("fill", pathlib.Path(sys.argv[1]), "Fill")
    binary = jit.build(template.program(jit.target_named("sm_90"), config))
    print("threads", binary.facts["threads"])
"""


@dataclass(frozen=True)
class Config:
    factor: object = 1


@pytest.fixture
def header(tmp_path, empty_cache):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/number.h").write_text("#define NUMBER 32\n")
    (tmp_path / "source/fill.cuh").write_text(HEADER)
    return tmp_path / "source/fill.cuh"


def program(header, factor=1, target=HOPPER):
    return jit.Template("fill", header, "Fill").program(target, Config(factor))


def test_a_second_build_comes_from_the_cache(header, monkeypatch):
    first = jit.build(program(header))
    monkeypatch.setattr(nvrtc, "compile_source", None)
    assert jit.build(program(header)) == first
    assert first.name == "vidrial_fill" and first.registers > 0


def test_editing_an_included_header_recompiles(header):
    assert jit.build(program(header)).facts["threads"] == 32
    revision = headers.local_digest(header)
    header.with_name("number.h").write_text("#define NUMBER 64\n")
    assert jit.build(program(header)).facts["threads"] == 64
    assert headers.local_digest(header) != revision


def test_the_key_follows_content_and_not_location(header, tmp_path, monkeypatch):
    keys = [program(header).key()]
    moved = shutil.copytree(header.parent, tmp_path / "elsewhere")
    assert program(moved / header.name).key() == keys[0]

    keys += [program(header, 2).key(), program(header, target=jit.target_named("sm_80")).key()]
    monkeypatch.setenv("TORCH_VIDRIAL_LINEINFO", "1")
    keys.append(program(header).key())
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    keys.append(program(header).key())
    ours = shutil.copytree(headers.own_dir(), tmp_path / "ours")
    (ours / "vidrial/arch/thread.cuh").write_text("")
    monkeypatch.setattr(headers, "own_dir", lambda: ours)
    keys.append(program(header).key())
    assert len(set(keys)) == len(keys)


def test_wheels_that_lie_in_different_places(header, tmp_path, monkeypatch):
    cute, cccl, *_, runtime = headers.toolchain_dirs()
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir(), second.mkdir()
    (second / "cccl").symlink_to(cccl)
    for entry in runtime.iterdir():
        if entry.name != "cccl":
            (first / entry.name).symlink_to(entry)
    wheels = {"nvidia": [first, second], "cutlass_library": [cute]}
    monkeypatch.setattr(headers, "wheel_dirs", lambda package, below: wheels[package])
    monkeypatch.setattr(headers, "toolchain_dirs", headers.toolchain_dirs.__wrapped__)
    assert jit.build(program(header)).facts["threads"] == 32


def test_a_compile_error_shows_the_message_and_the_config(header):
    header.with_name("number.h").write_text("#define NUMBER mystery\n")
    with pytest.raises(jit.CompileError, match=r'(?s)Config\(factor=3\).*fill.cuh\(6\).*"mystery"'):
        jit.build(program(header, 3))


def test_a_field_with_no_cpp_form_is_named(header):
    with pytest.raises(TypeError, match="factor = 'two'"):
        program(header, "two")


def test_many_builds_keep_their_order_and_their_errors(header):
    header.with_name("number.h").write_text("#define NUMBER 32 / Config::factor / Config::factor\n")
    first, failed, last = jit.build_many([program(header, factor) for factor in (1, 0, 2)])
    assert (first.facts["threads"], last.facts["threads"]) == (32, 16)
    assert isinstance(failed, jit.CompileError)


@pytest.mark.parametrize("damage", ["cut short", "emptied", "one byte changed"])
def test_a_damaged_entry_is_compiled_again(header, empty_cache, damage):
    jit.build(program(header))
    (entry,) = empty_cache.rglob("*.zip")
    whole = entry.read_bytes()
    changed = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    damaged = {"cut short": whole[:-40], "emptied": b"", "one byte changed": changed}[damage]
    entry.write_bytes(damaged)
    assert jit.build(program(header)).facts["threads"] == 32
    assert entry.read_bytes() != damaged


def test_a_cache_that_cannot_be_written(header, monkeypatch):
    # Beneath a file, because permissions do not hold back root.
    monkeypatch.setenv("TORCH_VIDRIAL_CACHE", str(header / "cache"))
    with pytest.warns(UserWarning, match="TORCH_VIDRIAL_CACHE"):
        assert jit.build(program(header)).facts["threads"] == 32


def test_eight_processes_share_a_cache_after_one_died_while_writing(header, empty_cache):
    die = "import os; os.fsync = lambda file: os.kill(os.getpid(), 9)\n"
    run_python("-c", die + BUILD, header, status=-signal.SIGKILL)
    assert not list(empty_cache.rglob("*.zip"))
    for process in [start_python("-c", BUILD, header) for _ in range(8)]:
        assert "threads 32" in output_of(process)
    assert len(list(empty_cache.rglob("*.zip"))) == 1


@pytest.mark.filterwarnings("ignore:nvdisasm was not found")
def test_keeping_the_source_and_line_info(header, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_VIDRIAL_LINEINFO", "1")
    jit.build(program(header))  # a cached kernel is kept too
    monkeypatch.setenv("TORCH_VIDRIAL_KEEP", str(tmp_path / "kept"))
    jit.build(program(header))
    (folder,) = (tmp_path / "kept").iterdir()
    assert "factor = 1" in (folder / "kernel.cu").read_text()
    assert "fill.cuh" in (folder / "kernel.ptx").read_text()
    if keep.find_disassembler():
        assert "STG" in (folder / "kernel.sass").read_text()


def test_a_switch_with_a_strange_value_is_named(header, monkeypatch):
    monkeypatch.setenv("TORCH_VIDRIAL_LINEINFO", "maybe")
    with pytest.raises(ValueError, match="TORCH_VIDRIAL_LINEINFO"):
        program(header)


@pytest.mark.gpu
def test_the_launcher_checks_its_arguments(header):
    launch, x = jit.Launcher(jit.build(program(header))), torch.zeros(8, device="cuda")
    wrong = {
        "takes 2 arguments": (x,),
        "argument 0 .* torch.float32": (x.half(), 1),
        "argument 0 .* cuda:0": (x.cpu(), 1),
        "argument 0 .* 1 dimensions": (x[None], 1),
        "argument 0 .* multiple of 4": (x[:6], 1),
        "argument 1 .* not 1.5": (x, 1.5),
        "argument 1 .* not 4294967296": (x, 2**32),
    }
    for message, arguments in wrong.items():
        with pytest.raises((TypeError, ValueError), match=message):
            launch(0, (1, 1, 1), arguments)
    with pytest.raises(jit.LaunchError, match="could not launch vidrial_fill"):
        launch(0, (1, 70000, 1), (x, 1))
    assert not x.any()
    launch(0, (1, 1, 1), (x[1:5], 7))  # misaligned, so it is written through a copy
    assert x.tolist() == [0, 7, 7, 7, 7, 0, 0, 0]
