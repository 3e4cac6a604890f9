"""What the docs of the release 02875f7 show, and what its users have stored, still works.

That release wrote the files in `released`. Never regenerate them: add a later release's beside
them. The records' configs and times are arbitrary.
"""

import functools
import inspect
import json
import shutil
from pathlib import Path

import pytest
import softmax
import torch

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.cli import main, naming
from torch_vidrial.tuning import selection, space

RELEASED = Path(__file__).with_name("released")
INTERFACE = json.loads((RELEASED / "interface.json").read_text())
RECORDS = json.loads((RELEASED / "records.json").read_text())["records"]
TENSORS = {
    name: torch.tensor(values)
    for name, values in json.loads((RELEASED / "tensors.json").read_text()).items()
}
TUTORIAL = f"{RELEASED}/softmax.py:softmax"


@pytest.mark.parametrize("shown", INTERFACE["signatures"], ids=lambda text: text.split("(")[0])
def test_a_function_only_gains_optional_parameters(shown):
    name, _, parameters = shown.partition("(")
    root, path = tv, name.split(".")
    if path[0] == "Kernel":  # as tv.kernel gives it
        root, path = type(softmax.softmax), path[1:]
    old = inspect.signature(eval(f"lambda {parameters[:-1]}: None")).parameters
    new = inspect.signature(functools.reduce(getattr, path, root)).parameters
    for place, was in enumerate(old.values()):
        assert (new[was.name].kind, new[was.name].default) == (was.kind, was.default)
        assert was.kind is not was.POSITIONAL_OR_KEYWORD or list(new).index(was.name) == place
    assert all(x.default is not x.empty for x in new.values() if x.name not in old)


def test_errors_and_warnings_keep_their_bases():
    for name, base in INTERFACE["errors"].items():
        assert base in [kind.__name__ for kind in getattr(tv, name).__mro__]


@pytest.mark.parametrize("shown", INTERFACE["schemas"], ids=lambda text: text.split("(")[0])
def test_a_schema_only_gains_trailing_defaults(shown):
    old = torch._C.parse_schema(shown)
    new = getattr(torch.ops.vidrial, old.name.removeprefix("vidrial::")).default._schema
    count = len(old.arguments)
    parameters, _, returns = shown.partition(") -> ")
    assert str(new).startswith(parameters) and str(new).endswith(f") -> {returns}")
    assert all(x.has_default_value() for x in new.arguments[count:])


def test_a_kernel_keeps_its_options_and_members():
    given = dict.fromkeys(INTERFACE["kernel options"].split())
    assert inspect.signature(tv.kernel).bind("library::op", **given)
    assert list(inspect.signature(tv.Call).parameters)[:6] == [
        *("result", "spec", "arguments", "grid", "sizes", "unsupported")
    ]
    gpu = jit.Target("H100", 90, 132, 227 << 10)
    assert (gpu.model, gpu.capability, gpu.multiprocessors) == ("H100", 90, 132)
    assert gpu.hopper and gpu.shared_bytes == 227 << 10


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(INTERFACE["commands"][command].split()) <= set(capsys.readouterr().out.split())


def test_a_built_in_kernel_keeps_its_name_and_its_example_s_arguments():
    for name, arguments in INTERFACE["examples"].items():
        known = inspect.signature(naming.load_kernel(name).example).parameters
        assert set(arguments.split()) <= set(known)


@pytest.mark.emulates(2)
def test_the_tutorial_s_kernel_runs(device):
    naming.load_kernel(TUTORIAL)
    x = torch.randn(5, 300, device=device, dtype=torch.float16)
    out = torch.ops.released.softmax(x)
    tv.testing.assert_accurate(out, exact=x.double().softmax(1), plain=x.softmax(1))


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["kernel"])
def test_a_record_is_still_chosen(record, empty_cache):
    (empty_cache / "tuning").mkdir(parents=True)
    shutil.copy(RELEASED / "records.json", empty_cache / "tuning")
    kernels = map(naming.load_kernel, [*naming.BUILT_IN, TUTORIAL])
    kernel = next(kernel for kernel in kernels if kernel.name == record["kernel"])
    gpu = jit.Target(record["gpu"], 90, 132, 227 << 10)
    choice = selection.choose(kernel, naming.planned_call(kernel, {}), gpu)
    assert choice.origin == "your record"
    # By position, since a field may have been renamed.
    values = list(record["tuning"].values())
    assert list(space.fields_of(choice.tuning).values())[: len(values)] == values


def test_the_records_import_as_usable_ones(empty_cache, capsys):
    assert main(["records", "import", str(RELEASED / "records.json")]) == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"added {len(RECORDS)} records")


def test_a_retention_state_goes_on():
    tokens = [TENSORS[name] for name in ("q", "k", "v", "log_g")]
    out = tv.power_retention(*(x[:, 4:] for x in tokens), initial_state=TENSORS["state"])
    torch.testing.assert_close(out, TENSORS["out"][:, 4:])
    _, state = tv.power_retention(*(x[:, :4] for x in tokens), return_final_state=True)
    torch.testing.assert_close(state, TENSORS["state"])


def test_nvfp4_bytes_keep_their_meaning():
    codes, scales = TENSORS["codes"].byte(), TENSORS["scales"].byte()
    weight = tv.nvfp4.dequantize(codes, scales, TENSORS["global_scale"], dtype=torch.float32)
    assert torch.equal(weight, TENSORS["dequantized"])
    found = tv.nvfp4.quantize(TENSORS["weight"])
    assert torch.equal(found.codes, codes) and torch.equal(found.scales.view(torch.uint8), scales)
