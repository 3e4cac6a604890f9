"""`python -m torch_vidrial`. Each command is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from torch_vidrial.cli import compare, doctor, explain, precompile, records, tune
from torch_vidrial.cli.naming import UsageError
from torch_vidrial.jit import CompileError
from torch_vidrial.jit.toolchain import ToolchainError
from torch_vidrial.tuning.definition import NoTemplateError
from torch_vidrial.tuning.records import RecordError

_WITHOUT_TRACEBACK = UsageError, CompileError, NoTemplateError, ToolchainError, RecordError, OSError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_vidrial")
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in (doctor, compare, tune, explain, precompile, records):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except _WITHOUT_TRACEBACK as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
