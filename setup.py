"""Builds the launcher. Everything else about the package is in pyproject.toml."""

import importlib.util
import os
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup


def cuda_include_dir() -> str:
    """The folder with cuda.h: from the nvidia-cuda-runtime wheel, or else from a toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(p, "cu13") for p in (wheels and wheels.submodule_search_locations) or []]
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
