"""Fill the cache with every config that a call may get. Needs no GPU."""

import argparse

from tqdm import tqdm

from torch_vidrial import jit, settings
from torch_vidrial.cli import naming
from torch_vidrial.jit import cache
from torch_vidrial.tuning import selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    naming.add_kernel_arguments(parser)
    parser.add_argument("--arch", required=True, help="such as sm_90")
    parser.add_argument("--every-config", action="store_true", help="also those that a sweep tries")


def run(options: argparse.Namespace) -> int:
    kernel = naming.load_kernel(options.kernel)
    gpu = naming.named_target(kernel, options.arch)
    cases = naming.parse_cases(options.case) if options.case else kernel.cases
    programs = []
    for spec in dict.fromkeys(naming.planned_call(kernel, case).spec for case in cases):
        if not (options.case or kernel.has_config(spec, gpu)):
            continue  # as a fused backward, where shared memory is short
        tunings = selection.reachable(kernel, spec, gpu)
        tunings += kernel.tunings(spec, gpu) if options.every_config else []
        programs += [kernel.template.program(gpu, spec, t) for t in dict.fromkeys(tunings)]

    built = tqdm(jit.build_many(programs), total=len(programs), unit="kernel", disable=None)
    errors = [binary for binary in built if isinstance(binary, jit.CompileError)]
    if errors:
        raise errors[0]
    if not all(cache.load(program.name, program.key()) for program in programs):
        raise naming.UsageError(
            f"{settings.cache_dir()} cannot be written: set TORCH_VIDRIAL_CACHE"
        )
    print(f"{len(programs)} kernels for {gpu.arch} are in {settings.cache_dir()}")
    return 0
