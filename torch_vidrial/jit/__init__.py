"""From a header and a config to a launch. Nothing here knows any particular kernel."""

from torch_vidrial._launcher import LaunchError
from torch_vidrial.jit.binary import Binary
from torch_vidrial.jit.build import CompileError, build, build_many
from torch_vidrial.jit.launch import Launcher
from torch_vidrial.jit.program import Program, Template
from torch_vidrial.jit.target import Target, target_named, target_of

__all__ = [
    "Binary",
    "CompileError",
    "LaunchError",
    "Launcher",
    "Program",
    "Target",
    "Template",
    "build",
    "build_many",
    "target_named",
    "target_of",
]
