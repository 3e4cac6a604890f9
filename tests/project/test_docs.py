"""The code that the docs show is the code that runs."""

import functools
import inspect
import re
import shlex
import shutil

import pytest
import torch
from devices import gpu_of
from support import ROOT, assert_attention, run_python

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.tuning import records

EXAMPLES = ROOT / "examples/kernels"


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture
def tutorial_folder(tmp_path, monkeypatch):
    (tmp_path / "triton_softmax.py").write_text("\n\n".join(blocks("tutorial.md", "python")[:2]))
    (tmp_path / "softmax.cuh").write_text(blocks("tutorial.md", "cpp")[0])
    shutil.copy(EXAMPLES / "softmax.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_line(line):
    return run_python(*shlex.split(line, comments=True)[1:])


def test_the_tutorial_builds_the_example(tutorial_folder):
    for name in ("triton_softmax.py", "softmax.cuh"):
        assert (tutorial_folder / name).read_text() in (EXAMPLES / name).read_text()
    for excerpt in blocks("tutorial.md", "python")[3:5]:
        assert excerpt in (EXAMPLES / "cute_gemv.py").read_text()
    attention = " ".join((EXAMPLES / "flash_attention.cuh").read_text().split())
    for excerpt in blocks("tutorial.md", "cpp")[1:]:
        assert " ".join(excerpt.split()) in attention
    tree, difference, drawing = map(run_line, blocks("tutorial.md", "sh")[1].splitlines())
    assert "1 x 4096 float16" in tree and "Tuning / lanes" in difference and "T1v0" in drawing


def test_the_tutorial_with_no_gpu(capsys):
    exec(blocks("tutorial.md", "python")[5], {})  # which imports the finished example
    assert "9 configs are right" in capsys.readouterr().out


def test_the_tutorial_in_triton_s_interpreter():
    pytest.importorskip("triton")
    script = blocks("tutorial.md", "python")[5].replace("from softmax", "from triton_softmax")
    assert "9 configs are right" in run_python("-c", script, TRITON_INTERPRET="1")


def test_the_emulator_example_runs():
    names = {}
    exec(blocks("emulator.md", "python")[0], names)
    assert_attention(*(names[name].detach() for name in ("out", "q", "k", "v")), is_causal=True)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.gpu_cases(0)
def test_the_tutorial_on_a_gpu(tutorial_folder, no_records):
    assert "9 configs are right" in run_python("-c", blocks("tutorial.md", "python")[2])
    assert "9 configs in" in run_line(blocks("tutorial.md", "sh")[0])
    assert [record.bucket for record in records.stored()] == [{"rows": 1024}]


@pytest.mark.kernels
def test_the_inline_ptx_runs(device, tmp_path):
    header, start = (
        tmp_path / "squash.cuh",
        "#include <vidrial/core.cuh>\nusing namespace vidrial;\n",
    )
    kernel = """
        template <class Config>
        struct Squash {
          static constexpr int threads = 32;
          static VIDRIAL_FN void run(Global<float, 2> x) {
            Fragment<float, RowMajorPartition<1, 64, 1, 32, 2>> part;
            load(part, x.matrix()), squash(part), store(x.matrix(), part);
          }
        };
    """
    header.write_text(start + blocks("kernels.md", "cpp")[0] + kernel)
    binary = jit.build(jit.Template("squash", header, "Squash").program(gpu_of(device)))
    x = torch.randn(1, 64, device=device)
    expected = x.tanh()
    jit.Launcher(binary)(x.get_device(), (1, 1, 1), (x,))
    assert binary.slowdowns == [] and x.allclose(expected, atol=1e-3)


def test_the_retention_example_runs():
    names = {}
    exec(blocks("retention.md", "python")[0], names)
    assert names["next_out"].shape == (2, 1, 4, 64) and names["next_out"].isfinite().all()


def test_the_causal_convolution_s_example_runs():
    names = {}
    exec(blocks("causal_conv1d.md", "python")[0], names)
    assert names["next_out"].shape == (2, 256) and names["state"][..., -1].equal(names["x"][..., 0])


@pytest.mark.parametrize("page", ["products.md", "nvfp4.md"])
def test_the_products_example_runs(page):
    names = {}
    exec(blocks(page, "python")[0], names)
    results = [names[name] for name in ("plain", "gated", "routed")]
    assert all(x.shape == (64, 1024) and x.isfinite().all() for x in results)


def test_the_nvfp4_checkpoint_examples_run():
    layer = tv.nvfp4.Linear.from_linear(torch.nn.Linear(32, 8))
    model, prefix = torch.nn.Module(), "experts.0.down_proj."
    model.experts = torch.nn.ModuleList(
        [torch.nn.ModuleDict({"down_proj": torch.nn.Linear(32, 8)})]
    )
    names = {"torch": torch, "tv": tv, "model": model, "count": 1}
    names["checkpoint"] = layer.state_dict(prefix=prefix)
    exec("\n".join(blocks("nvfp4.md", "python")[-2:]), names)
    assert torch.equal(model.experts[0].down_proj.weight, layer.weight)
    assert torch.equal(names["experts"].codes[0], layer.weight)


def test_the_convolution_example_runs():
    names = {}
    exec(blocks("convolution.md", "python")[0], names)
    expected = torch.nn.functional.silu(names["plain"]) + names["residual"]
    torch.testing.assert_close(names["fused"], expected, atol=0.05, rtol=0.05)


def test_the_fp8_example_runs():
    names = {}
    exec(blocks("fp8_products.md", "python")[0], names)
    exact = names["x"] @ names["weight"].T
    assert (names["out"] - exact).norm() < 0.05 * exact.norm()


def test_the_record_opens(tmp_path):
    (tmp_path / "shown.json").write_text(blocks("tuning.md", "json")[0])
    assert records.read(tmp_path / "shown.json")[0].kernel == "examples::softmax"


def test_the_flex_attention_example_runs():
    names = {}
    exec(blocks("flex_attention.md", "python")[0], names)
    assert names["slopes"].grad.count_nonzero() == 8


def test_the_op_example_runs():
    names = {}
    exec(blocks("ops.md", "python")[0], names)
    x, weight = names["x"], names["weight"]
    expected = torch.rms_norm(x, weight.shape, weight, 1e-5)
    torch.testing.assert_close(names["out"], expected)
    torch.testing.assert_close(weight.grad, *torch.autograd.grad(expected.sum(), weight))


def test_the_api_reference_has_every_name_with_its_signature():
    shown = dict(re.findall(r"`tv\.([\w.]+)(\(.*?\))?`", (ROOT / "docs/api.md").read_text()))
    assert set(tv.__all__) <= {name.partition(".")[0] for name in shown}
    for name, text in shown.items():
        signature = (
            inspect.signature(functools.reduce(getattr, name.split("."), tv)) if text else None
        )
        if signature:
            plain = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
            assert str(inspect.Signature(plain)) == text, name


def test_every_option_is_explained():
    pages = {"kernels.md": [tv.kernel, tv.Call], "ops.md": [tv.Op, tv.Role, tv.KernelGradient]}
    for page, kinds in pages.items():
        named = set(re.findall(r"`(\w+)", (ROOT / "docs" / page).read_text()))
        for kind in kinds:
            assert set(inspect.signature(kind).parameters) - named <= {"name", "params"}, kind


def test_the_core_s_reference_names_what_exists():
    words = set(re.findall(r"\w+", "".join(p.read_text() for p in (ROOT / "csrc").rglob("*.cuh"))))
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/core.md").read_text(), re.MULTILINE)
    named = {name for row in rows for name in re.findall(r"`\.?(\w+)", row)}
    assert len(named) > 50 and named <= words


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
                assert anchor in anchors, (page.name, path, anchor)
