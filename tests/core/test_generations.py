"""A generation of kernels is a traits type and a folder."""

import dataclasses
import re
import shutil

import pytest
import softmax
import torch
from support import ROOT

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.jit import generations

TRAITS = """
#pragma once
#include <vidrial/arch/sm80/traits.cuh>
namespace vidrial::arch {
struct Sm120 : Sm80 {
  static constexpr int compute_capability = 120;
  static constexpr bool has_stmatrix = true;
};
}
"""


def flags_of(name):
    text = (ROOT / f"csrc/vidrial/arch/{name}/traits.cuh").read_text()
    base = re.search(r"struct \w+ : (\w+)", text)
    own = {flag: value == "true" for flag, value in re.findall(r"bool (\w+) = (\w+);", text)}
    return (flags_of(base[1].lower()) if base else {}) | own


@pytest.mark.parametrize("generation", generations.GENERATIONS, ids=lambda x: x.name)
def test_python_repeats_its_traits(generation):
    repeated = {name: x for name, x in vars(generation).items() if name.startswith("has_")}
    assert repeated and repeated.items() <= flags_of(generation.name).items()


@pytest.mark.parametrize(
    ("real", "runs_as", "name"),
    [(80, 80, "sm80"), (87, 87, "sm80"), (89, 89, "sm89"), (90, 90, "sm90"), (120, 120, "sm89"),
     (90, 86, "sm80"), (90, 100, "sm89"), (86, 100, "sm80")],
)  # fmt: skip
def test_a_gpu_gets_the_latest_that_it_can_run(real, runs_as, name):
    assert jit.Target("", runs_as, 132, 99 * 1024, real).generation.name == name


def test_our_kernels_ask_for_capabilities():
    sources = [*(ROOT / "csrc/vidrial").rglob("*.*h"), *(ROOT / "torch_vidrial/ops").rglob("*.py")]
    asking = [path.name for path in sources if re.search(r"\bhopper\b", path.read_text())]
    assert asking == ["types.cuh"]  # which defines it for users


def test_another_needs_no_edit_to_the_present_ones(tmp_path, monkeypatch):
    """Its folder lies beside the kernel's header, which is searched after ours."""
    folder = tmp_path / "vidrial/arch/sm120"
    folder.mkdir(parents=True)
    (folder / "traits.cuh").write_text(TRAITS)
    (folder / "instructions.cuh").write_text("#include <vidrial/arch/sm80/instructions.cuh>\n")
    header = shutil.copy(softmax.softmax.definition.header, tmp_path)
    with open(header, "a") as file:
        file.write("static_assert(Arch::has_stmatrix && !Arch::has_wgmma && !hopper);\n")
    another = generations.Generation("sm120", only_for=120)
    monkeypatch.setattr(generations, "GENERATIONS", [another, *generations.GENERATIONS])

    kernel = tv.Kernel(dataclasses.replace(softmax.softmax.definition, header=header))
    x, gpu = torch.randn(3, 300), jit.target.named("sm_120")
    program = kernel.definition.template.program(
        gpu, kernel.definition.plan(x).spec, softmax.Tuning()
    )
    assert gpu.arch == "sm_120a" and jit.build(program).registers > 0
    with tv.emulate("sm_120"):
        torch.testing.assert_close(kernel(x), x.softmax(1))
