"""From a kernel's body and a config to a launch. Nothing here knows any particular kernel."""

try:
    from torch_vidrial._launcher import LaunchError
except ModuleNotFoundError as error:
    raise ImportError(
        f"{__path__[0]} lies in a checkout whose launcher is not built. "
        "Run `pip install -e .` there, or start Python in another folder."
    ) from error

from torch_vidrial.emulator.context import emulate
from torch_vidrial.emulator.reports import EmulatorError
from torch_vidrial.jit.binary import Binary
from torch_vidrial.jit.bodies.interface import Body, Runnable
from torch_vidrial.jit.build import build, build_many
from torch_vidrial.jit.compile_error import CompileError
from torch_vidrial.jit.devices import on_gpu, on_host, target_of
from torch_vidrial.jit.launch import Launcher, Runner, aligned
from torch_vidrial.jit.program import Program, Template
from torch_vidrial.jit.target import Target, target_named

__all__ = [
    "Binary",
    "Body",
    "CompileError",
    "EmulatorError",
    "LaunchError",
    "Launcher",
    "Program",
    "Runnable",
    "Runner",
    "Target",
    "Template",
    "aligned",
    "build",
    "build_many",
    "emulate",
    "on_gpu",
    "on_host",
    "target_named",
    "target_of",
]
