"""Compiling, the cache and the launcher."""

import functools
import re
import shutil
import signal
from dataclasses import dataclass, replace

import pytest
import torch
from devices import gpu_of
from support import HOPPER, output_of, run_python, start_python

from torch_vidrial import jit
from torch_vidrial.jit import headers, keep, nvrtc, toolchain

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
    patch_release = replace(toolchain.current(), digest="another")
    monkeypatch.setattr(toolchain, "current", lambda: patch_release)
    keys.append(program(header).key())
    ours = shutil.copytree(headers.own_dir(), tmp_path / "ours")
    (ours / "vidrial/arch/types.cuh").write_text("")
    monkeypatch.setattr(headers, "own_dir", lambda: ours)
    keys.append(program(header).key())
    assert len(set(keys)) == len(keys)


def test_the_working_directory_is_never_searched(header, tmp_path, monkeypatch):
    for name in ("fill.cuh", "number.h", "absent.h"):
        (tmp_path / name).write_text("#error the working directory was searched\n")
    monkeypatch.chdir(tmp_path)
    assert jit.build(program(header)).facts["threads"] == 32
    header.with_name("number.h").write_text('#include "absent.h"\n')
    (error,) = jit.build_many([program(header)])
    assert re.search(r'number.h\(1\).*open source file "absent.h"', error.first_error)
    header.unlink()
    with pytest.raises(jit.CompileError, match=r'open source file "fill\.cuh"'):
        jit.build(program(header))


def test_a_file_beside_the_header_does_not_replace_one_that_the_toolchain_includes(header):
    for name in ("vector_types.h", "nv/target", "cute/config.hpp"):
        (header.parent / name).parent.mkdir(exist_ok=True)
        (header.parent / name).write_text("#error not the toolchain's\n")
    assert jit.build(program(header)).facts["threads"] == 32


def test_headers_of_one_name_are_told_apart(header):
    header.with_name("number.h").write_text(
        '#include "a/all.h"\n#include "b/all.h"\n#include "../source/a/all.h"\n'
    )
    first, second = "#undef NUMBER\n#define NUMBER 32\n", "#undef NUMBER\n#define NUMBER 64\n"
    for texts, threads in ((first, second), 64), ((second, first), 32):
        for folder, text in zip("ab", texts, strict=True):
            (header.parent / folder).mkdir(exist_ok=True)
            (header.parent / folder / "all.h").write_text('#pragma once\n#include "value.h"\n')
            (header.parent / folder / "value.h").write_text(text)
        assert jit.build(program(header)).facts["threads"] == threads


@pytest.mark.parametrize(
    "text",
    [
        '#define NAME "value.h"\n#include NAME\n',
        '#if __has_include("value.h")\n#include "value.h"\n#endif\n',
    ],
)
@pytest.mark.sampled(1)
def test_the_key_covers_a_header_that_is_named_indirectly(header, text):
    header.with_name("number.h").write_text(text)
    header.with_name("value.h").write_text("#define NUMBER 64\n")
    assert jit.build(program(header)).facts["threads"] == 64
    key = program(header).key()
    header.with_name("value.h").write_text("#define NUMBER 96\n")
    assert program(header).key() != key


def test_a_header_that_the_key_cannot_cover_is_not_read(header):
    header.with_name("number.h").write_text("#define QUOTED(x) #x\n#include QUOTED(value.h)\n")
    header.with_name("value.h").write_text("#define NUMBER 64\n")
    with pytest.raises(jit.CompileError, match=r'open source file "value\.h"'):
        jit.build(program(header))


def test_an_edit_during_a_compile_is_not_cached_under_the_old_key(header, monkeypatch):
    number, compile_source = header.with_name("number.h"), nvrtc.compile_source

    def edited_and_restored(*request):
        number.write_text("#define NUMBER 64\n")
        result = compile_source(*request)
        number.write_text("#define NUMBER 32\n")
        return result

    monkeypatch.setattr(nvrtc, "compile_source", edited_and_restored)
    assert jit.build(program(header)).facts["threads"] == 32


def test_the_revision_that_stored_records_hold_stays(header):
    assert headers.local_digest(header)[:16] == "be4fc6db29c89f64"


@pytest.mark.parametrize(
    ("encoding", "newline", "comment"),
    [("utf-8-sig", "\r\n", "größe"), ("cp1252", "\r", "größe"), ("shift_jis", "\r\n", "表")],
)
@pytest.mark.sampled(1)
def test_headers_as_editors_save_them(header, encoding, newline, comment):
    for path in header, header.with_name("number.h"):
        text = f"// {comment}\n{path.read_text().strip()}".replace("NUMBER 32", "NUMBER \\\n 32")
        path.write_text(text, encoding, newline=newline)
    folder = header.parent.rename(header.parent.with_name('my "größe" kernels'))
    assert jit.build(program(folder / header.name)).facts["threads"] == 32


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#define NUMBER 32".encode("utf-16"), r"number.h\(1\).*UTF-16.*save it as UTF-8"),
        ("#define NUMBER 32\nstruct\xa0A {};".encode(), r"(?s)number.h\(2\).*NO-BREAK SPACE"),
    ],
)
def test_a_header_that_cannot_compile_as_saved_names_the_cause(header, content, message):
    header.with_name("number.h").write_bytes(content)
    with pytest.raises(jit.CompileError, match=message):
        jit.build(program(header))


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
@pytest.mark.sampled(1)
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


def test_three_processes_share_a_cache_after_one_died_while_writing(header, empty_cache):
    die = "import os; os.fsync = lambda file: os.kill(os.getpid(), 9)\n"
    run_python("-c", die + BUILD, header, status=-signal.SIGKILL)
    assert not list(empty_cache.rglob("*.zip"))
    for process in [start_python("-c", BUILD, header) for _ in range(3)]:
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


@pytest.mark.kernels
def test_the_launcher_checks_its_arguments(device, header):
    x = torch.zeros(8, device=device)
    launcher = jit.Launcher(jit.build(program(header, target=gpu_of(device))))
    launch = functools.partial(launcher, x.get_device())
    wrong = {
        "takes 2 arguments": (x,),
        "argument 0 .* torch.float32": (x.half(), 1),
        "argument 0 .* (cuda:0|the CPU), not on meta": (x.to("meta"), 1),
        "argument 0 .* 1 dimensions": (x[None], 1),
        "argument 0 .* multiple of 4": (x[:6], 1),
        "argument 1 .* not 1.5": (x, 1.5),
        "argument 1 .* not 4294967296": (x, 2**32),
    }
    for message, arguments in wrong.items():
        with pytest.raises((TypeError, ValueError), match=message):
            launch((1, 1, 1), arguments)
    with pytest.raises(jit.LaunchError, match="could not launch vidrial_fill"):
        launch((1, 70000, 1), (x, 1))
    assert not x.any()
    launch((1, 1, 1), (x[1:5], 7))  # misaligned, so it is written through a copy
    assert x.tolist() == [0, 7, 7, 7, 7, 0, 0, 0]
