"""Show what is installed, what will run here, and how to mend the rest."""

import argparse
import importlib.util
import platform
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch

import torch_vidrial
from torch_vidrial import jit, settings
from torch_vidrial.cli import naming
from torch_vidrial.jit import Runner, cache, headers, keep, toolchain
from torch_vidrial.tuning import records, selection
from torch_vidrial.tuning.sweep import undisturbed
from torch_vidrial.tuning.trial import Trial

_SMALL_CALL = {"batch": 1, "heads": 16, "length": 256}


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "broken"]
    text: str


def _versions() -> Iterator[Finding]:
    ours, python = torch_vidrial.__version__, platform.python_version()
    yield Finding("ok", f"torch_vidrial {ours}, PyTorch {torch.__version__}, Python {python}")


def _compiler() -> Iterator[Finding]:
    found = toolchain.current()
    yield Finding("ok", f"{found} in {found.library}")
    if reason := toolchain.unsupported_reason():
        yield Finding("note", f"{reason}. See https://pytorch.org/get-started")
    for folder in (headers.own_dir(), *headers.toolchain_dirs(found.include_dir)):
        yield Finding("ok", f"headers in {folder}")


def _cache() -> Iterator[Finding]:
    folder = settings.cache_dir()
    if reason := cache.unwritable_reason():
        advice = "new kernels and records are not kept. Set TORCH_VIDRIAL_CACHE"
        yield Finding("note", f"{folder} is not writable ({reason}), so {advice}")
    else:
        yield Finding("ok", f"{folder} is writable")
    count = 0
    for path in records.paths():
        try:
            count += len(records.read(path))
        except records.RecordError as error:
            yield Finding("note", f"{error}. It is skipped; delete it to end the warning")
    yield Finding("ok", f"{count} tuning records")


def _kernels() -> Iterator[Finding]:
    kernel = naming.load_kernel("attention")
    call = naming.planned_call(kernel, _SMALL_CALL)

    def runner_parts(gpu: jit.Target) -> tuple[jit.Binary, Any, jit.Target]:
        tuning = selection.choose(kernel, call, gpu).tuning
        return jit.build(kernel.template.program(gpu, call.spec, tuning)), tuning, gpu

    if toolchain.current().version >= toolchain.OLDEST:
        binary, _, hopper = runner_parts(jit.target_named("sm_90"))
        yield Finding("ok", f"attention compiles for {hopper.arch}: {binary.resources()}")
    if not torch.cuda.is_available():
        yield Finding(
            "note", "no GPU is visible, so ops run their reference. Does nvidia-smi see one?"
        )
        return
    for device in range(torch.cuda.device_count()):
        gpu = jit.target_of(device)
        name = f"cuda:{device}, {gpu.model} ({gpu.arch}),"
        if reason := naming.BUILT_IN["attention"].device_gap(device):
            yield Finding("note", f"{name} runs PyTorch's attention: {reason}")
            continue
        with undisturbed(device):
            trial = Trial(kernel, kernel.example_inputs("cuda", _SMALL_CALL))
            fault = trial.fault(Runner(*runner_parts(gpu)))
        yield Finding(
            "broken" if fault else "ok", f"{name} runs our attention: {fault or 'correct'}"
        )


def _extras() -> Iterator[Finding]:
    if not importlib.util.find_spec("matplotlib"):
        yield Finding("note", "plots need matplotlib: pip install matplotlib")
    if not keep.find_disassembler():
        yield Finding("note", "keeping SASS needs nvdisasm: pip install triton, or set CUDA_HOME")


def _findings(check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except Exception as error:  # one broken part must not hide the state of the others
        yield Finding("broken", f"{type(error).__name__}: {error}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    broken = False
    for check in (_versions, _compiler, _cache, _kernels, _extras):
        for finding in _findings(check):
            print(f"{finding.verdict:7}{finding.text}", flush=True)
            broken |= finding.verdict == "broken"
    return int(broken)
