"""The cross-entropy example in its default configs, against Triton's best config for each shape."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from ops.losses import triton_peer
from tabulate import tabulate

import torch_vidrial as tv
from torch_vidrial.jit.call import tensors_in
from torch_vidrial.tuning.timing import Race

sys.path.append(str(Path(__file__).parent.parent / "examples/kernels"))
import cross_entropy as example

ROWS, CLASSES = 8192, (32_768, 50_257, 128_256)
# Ours, Triton's, and how many times the logits' bytes must move.
PASSES: dict[str, tuple[tv.Kernel, Callable[..., Any], int]] = {
    "forward": (example.cross_entropy, triton_peer.forward, 1),
    "backward": (example.cross_entropy_backward, triton_peer.backward, 2),
    "both in one": (example.cross_entropy_with_gradient, triton_peer.with_gradient, 2),
}
CHECKED = slice(-16, None)  # rows


def check(kernel: tv.Kernel, result: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    some = [x[CHECKED] for x in inputs]
    plain = kernel.definition.reference(*some)
    exact = kernel.definition.reference(*(x.double() if x.is_floating_point() else x for x in some))
    for x, wide, narrow in zip(*map(tensors_in, (result, exact, plain)), strict=True):
        tv.testing.assert_accurate(x[CHECKED], exact=wide, plain=narrow.to(x.dtype), inputs=some)


def race(contenders: Mapping[Any, Callable[..., Any]], inputs: tuple[Any, ...], rounds: int) -> Any:
    timer: Race[Any] = Race()
    for name, run in contenders.items():
        timer.enter(name, functools.partial(run, *inputs))
    return timer.run(list(contenders), rounds)


def rows() -> Iterator[tuple[Any, ...]]:
    for name, (ours, theirs, moves) in PASSES.items():
        for classes in CLASSES:
            inputs = ours.definition.example_inputs("cuda", {"rows": ROWS, "classes": classes})
            peers = {c: functools.partial(theirs, c) for c in triton_peer.configs(classes)}
            times = race(peers, inputs, rounds=5)
            best = min(times, key=times.get)
            finalists: dict[str, Callable[..., Any]] = {"ours": ours, "Triton": peers[best]}
            for run in finalists.values():
                check(ours, run(*inputs), inputs)
            own, peer = race(finalists, inputs, rounds=21).values()
            yield name, classes, own, peer, peer / own, moves * inputs[0].nbytes / own / 1e6, best


@torch.no_grad()
def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a GPU")
    os.environ["TORCH_VIDRIAL_STRICT"] = "1"
    print(f"{torch.cuda.get_device_name()}, {ROWS} rows of bfloat16")
    headers = ["pass", "classes", "us", "Triton's us", "speed-up", "TB/s", "Triton's config"]
    print(tabulate(rows(), headers, "github", floatfmt=("", "", ".0f", ".0f", ".2f", ".2f")))


if __name__ == "__main__":
    main()
