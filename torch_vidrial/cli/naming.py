"""How the command line names a kernel, a call of it, a config and a GPU."""

import argparse
import ast
import dataclasses
import importlib.util
import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from torch_vidrial import jit
from torch_vidrial.jit.call import Call
from torch_vidrial.ops import built_in
from torch_vidrial.runtime.kernel import Kernel
from torch_vidrial.tuning import space
from torch_vidrial.tuning.definition import Definition

BUILT_IN = dict(sorted(built_in.KERNELS.items()))


class UsageError(Exception):
    """Shown without a traceback."""


def add_kernel_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", help=f"{', '.join(BUILT_IN)}, FILE.py:NAME or MODULE:NAME")
    parser.add_argument(
        "case",
        nargs="*",
        metavar="name=value",
        help="arguments of the kernel's example, such as head_size=64,128 causal=true",
    )


def _import_file(file: str) -> ModuleType:
    path = Path(file).resolve()
    # Not under its own name, which may be that of another module, such as `copy`.
    spec = importlib.util.spec_from_file_location(f"_kernels_in_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # `python -m` puts the working directory first, where a namesake would hide the file's sibling.
    working = [sys.path.pop(0)] if sys.path[0] in ("", os.getcwd()) else []
    sys.path += [str(path.parent), *working]
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path[:0] = working
    return module


def load_kernel(name: str) -> Definition:
    if name in BUILT_IN:
        return BUILT_IN[name].definition
    source, _, attribute = name.rpartition(":")
    if not source:
        raise UsageError(f"{name!r} is not {', '.join(BUILT_IN)}, FILE.py:NAME or MODULE:NAME")
    try:
        module = _import_file(source) if source.endswith(".py") else importlib.import_module(source)
    except (ModuleNotFoundError, FileNotFoundError) as error:
        raise UsageError(f"{source} cannot be imported: {error}") from error
    except (SyntaxError, ValueError) as error:
        # Python's words for a file in an 8-bit encoding, and for one in UTF-16.
        if not any(words in str(error) for words in ("'utf-8' codec", "null bytes")):
            raise
        raise UsageError(f"{source} cannot be imported: {error}. Save it as UTF-8") from error
    kernels = {key: value for key, value in vars(module).items() if isinstance(value, Kernel)}
    if attribute not in kernels:
        raise UsageError(
            f"{source} has no kernel {attribute!r}: it has {', '.join(kernels) or 'none'}"
        )
    return kernels[attribute].definition


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if isinstance(dtype := vars(torch).get(text), torch.dtype):
        return dtype
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _assignments(words: Sequence[str]) -> dict[str, list[Any]]:
    assigned = {}
    for word in words:
        name, _, values = word.partition("=")
        if not name or not values:
            raise UsageError(f"{word!r} must look like name=value")
        assigned[name] = [_value(text) for text in values.split(",")]
    return assigned


def parse_cases(words: Sequence[str]) -> list[dict[str, Any]]:
    """Every combination of the values."""
    axes = _assignments(words)
    return [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]


def changed_tuning(tuning: Any, words: Sequence[str]) -> Any:
    fields = space.fields_of(tuning)
    changes = _assignments(words)
    for name, values in changes.items():
        if name not in fields:
            raise UsageError(f"a config has no {name}: it has {', '.join(fields)}")
        if [type(value) for value in values] != [type(fields[name])]:
            raise UsageError(f"{name} takes one {type(fields[name]).__name__}, not {values}")
    return dataclasses.replace(tuning, **{name: values[0] for name, values in changes.items()})


def planned_call(kernel: Definition, case: Mapping[str, Any]) -> Call[Any]:
    """The example's call, on tensors that have no memory."""
    try:
        call = kernel.plan(*kernel.example_inputs("meta", case))
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(str(error)) from error
    if call.spec is None:
        reason = call.unsupported or "there is nothing to compute"
        raise UsageError(f"{kernel.name} launches no kernel for {space.label(case)!r}: {reason}")
    return call


def named_target(kernel: Definition, arch: str | None) -> jit.Target:
    """With no name: the current GPU, or else Hopper."""
    if arch is None and torch.cuda.is_available():
        gpu = jit.target_of(torch.cuda.current_device())
    else:
        try:
            gpu = jit.target_named(arch or "sm_90")
        except ValueError as error:
            raise UsageError(str(error)) from error
    if not kernel.covers(gpu):
        raise UsageError(f"{kernel.name} has no kernel for {gpu.arch}")
    return gpu
