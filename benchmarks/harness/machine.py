"""What every race does before it starts."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_vidrial import jit, settings
from torch_vidrial.tuning import records


@contextlib.contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def prepare(parser: argparse.ArgumentParser, out: Path) -> dict[str, str]:
    """Returns a description of the machine."""
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    os.environ["TORCH_VIDRIAL_STRICT"] = "1"  # never time the fallback
    out.mkdir(parents=True, exist_ok=True)
    if records.stored():
        print(f"Your tuning records in {settings.cache_dir()} override the shipped defaults.")
    torch.manual_seed(0)
    return {
        "gpu": jit.target_of(torch.cuda.current_device()).model,
        "torch": f"PyTorch {torch.__version__}",
        "cudnn": f"cuDNN {torch.backends.cudnn.version()}",
    }
