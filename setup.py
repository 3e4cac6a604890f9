"""Builds the launcher, and copies CuTe and CCCL. Everything else is in pyproject.toml."""

import os
import shutil
import sys
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup
from setuptools.command.build_py import build_py

# As dependencies, their wheels would change those that came with torch: CUTLASS's needs
# cuda-python, which pins cuda-bindings, and recent builds of torch bring a later CCCL.
THIRD_PARTY = {
    "nvidia_cutlass-4.2": ("cutlass_library/source/include", ["cute", "cutlass"]),
    "nvidia_cuda_cccl-13.0": ("nvidia/cu13/include", ["cccl"]),
}


class BuildWithHeaders(build_py):
    def run(self) -> None:
        super().run()
        into = Path("." if self.editable_mode else self.build_lib, "torch_vidrial/third_party")
        shutil.rmtree(into, ignore_errors=True)
        for wheel, (below, folders) in THIRD_PARTY.items():
            found = (x for root in sys.path for x in Path(root).glob(f"{wheel}.*.dist-info"))
            if not (metadata := next(found, None)):
                raise SystemExit(f"the build needs: pip install '{wheel.replace('-', '==')}.*'")
            for folder in folders:
                shutil.copytree(metadata.parent / below / folder, into / folder)
            for license_file in metadata.rglob("L[Ii][Cc]*"):
                shutil.copy(license_file, into / f"{wheel}-{license_file.name}")


def cuda_include_dir() -> str:
    """The folder with cuda.h: from the nvidia-cuda-runtime wheel, or else from a toolkit."""
    roots = [Path(root, "nvidia/cu13") for root in sys.path]
    roots.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    for root in roots:
        if (root / "include/cuda.h").is_file():
            return str(root / "include")
    raise SystemExit("cuda.h was not found: pip install 'nvidia-cuda-runtime>=13,<14'")


def python_packages() -> list[str]:
    return [".".join(p.parent.parts) for p in Path("torch_vidrial").rglob("__init__.py")]


def header_packages() -> list[str]:
    folders = {p.parent.relative_to("csrc") for p in Path("csrc/vidrial").rglob("*.*h")}
    return [".".join(("torch_vidrial", "include", *folder.parts)) for folder in sorted(folders)]


setup(
    packages=python_packages() + header_packages(),
    package_dir={"torch_vidrial.include.vidrial": "csrc/vidrial"},
    package_data={"": ["*.cuh", "*.h", "*.json", "*.pyi", "py.typed"]},
    cmdclass={"build_py": BuildWithHeaders},
    ext_modules=[
        Pybind11Extension(
            "torch_vidrial._launcher",
            ["csrc/launcher/module.cpp"],
            depends=[*map(str, Path("csrc/launcher").glob("*.h")), "csrc/vidrial/abi.h"],
            include_dirs=["csrc", cuda_include_dir()],
            libraries=["dl"],
            cxx_std=20,
        )
    ],
)
