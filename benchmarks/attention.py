"""Races the attention forward against its peers, and writes JSON, a table and a plot."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import overheads
import report
import torch
from peers import CONTENDERS, OURS
from shapes import SUITES, Shape, flops

from torch_vidrial import settings
from torch_vidrial.ops.attention import cases, pytorch
from torch_vidrial.tuning import records
from torch_vidrial.tuning.accuracy import Bound, input_scale
from torch_vidrial.tuning.timing import Race


def race(name: str, shape: Shape, contenders: list[str], rounds: int) -> dict[str, Any]:
    q, k, v, causal = cases.example("cuda", **shape)
    exact = pytorch.formula(q.double(), k.double(), v.double(), causal)[0]
    bound = Bound(exact, pytorch.formula(q, k, v, causal)[0], q.dtype, input_scale((q, k, v)))

    track: Race[str] = Race(sample_milliseconds=10)
    absent = {}
    for contender in contenders:
        try:
            run = CONTENDERS[contender](q, k, v, causal)
            if violation := bound.violation(run()):
                raise AssertionError(f"its output is wrong: {violation}")
            track.enter(contender, run)
        except Exception as error:  # a peer may be missing, or refuse a shape in any way
            if contender == OURS:
                raise
            absent[contender] = str(error).partition("\n")[0]
    times = track.run([contender for contender in contenders if contender not in absent], rounds)
    print(name, *(f"| {who} {time:.1f} us" for who, time in times.items()), flush=True)
    return {"name": name, **shape, "flops": flops(shape), "microseconds": times, "absent": absent}


@torch.no_grad()
def main() -> None:
    peers = [name for name in CONTENDERS if name != OURS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help='the shapes whose names hold this, such as "d64"'
    )
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    suites = {
        suite: chosen
        for suite, shapes in SUITES.items()
        if (chosen := {name: shape for name, shape in shapes.items() if options.only in name})
    }
    if not suites or options.rounds < 1:
        parser.error("--only must match a shape, and --rounds must be positive")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    os.environ["TORCH_VIDRIAL_STRICT"] = "1"  # never time the fallback
    options.out.mkdir(parents=True, exist_ok=True)
    if records.stored():
        print(f"Your tuning records in {settings.cache_dir()} override the shipped defaults.")

    torch.manual_seed(0)
    contenders = [OURS, *options.peers]
    results = {
        "machine": {
            "gpu": torch.cuda.get_device_name(),
            "torch": f"PyTorch {torch.__version__}",
            "cudnn": f"cuDNN {torch.backends.cudnn.version()}",
        },
        "overheads": overheads.measure(),
        "suites": {
            suite: [race(name, shape, contenders, options.rounds) for name, shape in shapes.items()]
            for suite, shapes in suites.items()
        },
    }
    (options.out / "attention.json").write_text(json.dumps(results, indent=1))
    (options.out / "attention.md").write_text(report.text(results))
    print(f"\n{report.text(results)}")
    report.plot(results, options.out / "attention.png")


if __name__ == "__main__":
    main()
