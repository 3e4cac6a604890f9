"""The source text and the flags of one kernel in one config."""

import dataclasses
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torch_vidrial import settings
from torch_vidrial.emulator import compiler
from torch_vidrial.jit import headers, snapshot, toolchain
from torch_vidrial.jit.target import Target

CPP_TYPES = {
    torch.bfloat16: "vidrial::bfloat16",
    torch.float16: "vidrial::float16",
    torch.float8_e4m3fn: "vidrial::float8_e4m3",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "vidrial::int64_t",
}

_SOURCE = """\
#include <vidrial/arch/{generation}/traits.cuh>
namespace vidrial {{ using Arch = arch::{traits}; }}
#include <vidrial/arch/{instructions}>
#include <vidrial/core/entry.cuh>
#include "{header}"
{definitions}
namespace vidrial_jit {{
struct Config {{
{members}
}};
}}

using VidrialKernel = {struct}<vidrial_jit::Config>;
using VidrialEntry = vidrial::detail::Entry<VidrialKernel, vidrial_jit::Config>;
static_assert(VidrialEntry::shared_bytes <= {shared_bytes},
              "this config needs more than the GPU's {shared_bytes} bytes of shared memory");

extern "C" {{
__device__ constinit vidrial::detail::Text facts_of_{name} = VidrialEntry::facts();

__global__ void __launch_bounds__(VidrialKernel::threads, VidrialEntry::blocks_per_sm)
{name}(const __grid_constant__ VidrialEntry::Arguments arguments) {{
  VidrialEntry::run(arguments);
}}
}}
"""
# The snapshot's digest covers toolchain.h, which the compiler has included ahead of it.
_EMULATED_SOURCE = """\
#if 0
#include <vidrial/emulator/toolchain.h>
#endif
{source}#include <vidrial/emulator/entry.h>
"""


@dataclass(frozen=True, repr=False)
class CppType:
    """The value of a Spec's field that names a type: one from a header, or one defined here."""

    name: str = "void"
    header: str = ""
    definition: str = ""

    def __repr__(self) -> str:
        digest = hashlib.sha256((self.header + self.definition).encode()).hexdigest()[:16]
        return f"{self.name}#{digest}" if self else self.name

    def __bool__(self) -> bool:
        return self.name != "void"


VOID = CppType()


def _definition(name: str, value: object) -> str:
    if not (isinstance(value, CppType) and value):
        return ""
    included = f'#include "{value.header}"\n' * bool(value.header)
    return f"{included}namespace vidrial_jit::{name}_scope {{\n{value.definition}\n}}\n"


def _member(name: str, value: object) -> str:
    if isinstance(value, CppType):
        return f"using {name} = {f'{name}_scope::' * bool(value.definition)}{value.name};"
    if isinstance(value, torch.dtype) and value in CPP_TYPES:
        return f"using {name} = {CPP_TYPES[value]};"
    if isinstance(value, bool):
        return f"static constexpr bool {name} = {str(value).lower()};"
    if isinstance(value, int) and -(2**31) <= value < 2**31:
        return f"static constexpr int {name} = {value};"
    if isinstance(value, float) and math.isfinite(value):
        return f"static constexpr float {name} = {value!r};"
    raise TypeError(
        f"the config field {name} = {value!r} has no C++ form: "
        "use a bool, a 32-bit int, a finite float or a common torch.dtype"
    )


@dataclass(frozen=True)
class Program:
    name: str
    source: str
    flags: tuple[str, ...]
    folders: tuple[Path, ...]
    config: str  # for people to read
    emulated: bool = False

    def read(self) -> snapshot.Snapshot:
        """The source and its headers as they are now."""
        return snapshot.take(self.name, self.source, self.folders)

    def key(self, sources: snapshot.Snapshot | None = None) -> str:
        """A hash of all that decides the binary."""
        version = compiler.version() if self.emulated else toolchain.current().digest
        parts = self.flags, version, (sources or self.read()).digest()
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def options(self) -> list[str]:
        dirs = headers.host_toolchain_dirs if self.emulated else headers.toolchain_dirs
        folders = dirs(toolchain.current().include_dir)
        return [*self.flags, *(f"-I{folder}" for folder in folders)]


def emulator_runtime() -> Program:
    source = "#include <vidrial/emulator/runtime/launch.h>\n"
    folders = (headers.own_dir(),)
    return Program(compiler.RUNTIME, source, compiler.RUNTIME_FLAGS, folders, "", emulated=True)


def _nvrtc_flags(target: Target) -> tuple[str, ...]:
    flags = [
        f"--gpu-architecture={target.arch}",
        "-std=c++20",
        "-default-device",
        "-DNDEBUG",
        "--ptxas-options=-v",
    ]
    if toolchain.current().version >= (12, 9):
        flags.append("--no-cache")  # a hit in NVRTC's own cache would skip ptxas, and so its report
    if settings.line_info():
        flags.append("-lineinfo")
    if settings.barrier_timeout():
        flags.append("-DVIDRIAL_BARRIER_TIMEOUT_NS=1000000000")
    return tuple(flags)


@dataclass(frozen=True)
class Template:
    """A C++ struct template over a Config, with a `threads` constant and a static `run`."""

    name: str
    header: Path
    struct: str

    def program(self, target: Target, *config: Any) -> Program:
        """`config` is dataclass instances, whose fields together make the Config."""
        fields = [
            (f.name, getattr(part, f.name)) for part in config for f in dataclasses.fields(part)
        ]
        own = headers.own_dir()
        # The header's location must not enter the key.
        folder = own if self.header.is_relative_to(own) else self.header.parent
        name, generation = f"vidrial_{self.name}", target.generation.name
        source = _SOURCE.format(
            generation=generation,
            traits=generation.capitalize(),
            instructions="host/instructions.h"
            if target.emulated
            else f"{generation}/instructions.cuh",
            name=name,
            header=self.header.relative_to(folder),
            struct=self.struct,
            members="\n".join(f"  {_member(*field)}" for field in fields),
            definitions="".join(_definition(*field) for field in fields),
            shared_bytes=target.shared_bytes,
        )
        if target.emulated:
            source = _EMULATED_SOURCE.format(source=source)
        flags = compiler.kernel_flags() if target.emulated else _nvrtc_flags(target)
        if any(isinstance(value, CppType) and value for _, value in fields):
            flags += ("-DVIDRIAL_USER_FUNCTION",)
        folders, description = tuple(dict.fromkeys((own, folder))), "\n".join(map(repr, config))
        return Program(name, source, flags, folders, description, target.emulated)
