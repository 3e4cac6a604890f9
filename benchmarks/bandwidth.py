"""The example kernels' bandwidth in their default configs, beside that of a plain device copy."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import torch_vidrial as tv
from torch_vidrial.tuning import selection
from torch_vidrial.tuning.timing import Race
from torch_vidrial.tuning.trial import Trial

sys.path.append(str(Path(__file__).parent.parent / "examples/kernels"))
import rms_norm
import softmax
import strided_copy


def backward_with_sum(*inputs: Any) -> torch.Tensor:
    return rms_norm.rms_norm_backward(*inputs)[1].sum(0)


def measure(
    kernel: tv.Kernel, passes: int, run: Callable[..., Any] | None = None, **case: Any
) -> tuple[float, float]:
    """TB/s of the kernel and of a copy. The kernel moves `passes` times its first input."""
    inputs = kernel.definition.example_inputs("cuda", case)
    trial = Trial(kernel.definition, inputs)
    default = selection.choose(kernel.definition, trial.call, trial.gpu).tuning
    tv.testing.check_configs(kernel, *inputs, tunings=[default])

    moved = passes * inputs[0].nbytes
    source, destination = torch.randint(256, (2, moved // 2), dtype=torch.uint8, device="cuda")
    race: Race[str] = Race(sample_milliseconds=10)
    race.enter("kernel", lambda: (run or kernel)(*inputs))
    race.enter("copy", lambda: destination.copy_(source))
    times = race.run(["kernel", "copy"], rounds=15)
    return moved / times["kernel"] / 1e6, moved / times["copy"] / 1e6


@torch.no_grad()
def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a GPU")
    os.environ["TORCH_VIDRIAL_STRICT"] = "1"
    copy = strided_copy.copy_
    rates = {
        "copy, 8192 x 8192 bfloat16": measure(copy, 2, transpose=False),
        "transposing copy, 8192 x 8192 bfloat16": measure(copy, 2),
        "transposing copy, 8192 x 8192 float32": measure(copy, 2, dtype=torch.float32),
        "softmax, 16384 x 4096 float16": measure(softmax.softmax, 2),
        "RMSNorm, 32768 x 4096 bfloat16": measure(rms_norm.rms_norm, 2),
        "its backward": measure(rms_norm.rms_norm_backward, 3, backward_with_sum),
    }
    rows = [(name, ours, copy, f"{ours / copy:.0%}") for name, (ours, copy) in rates.items()]
    headers = [torch.cuda.get_device_name(), "TB/s", "a copy's TB/s", "share"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
