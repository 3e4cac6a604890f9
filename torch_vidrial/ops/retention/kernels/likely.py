"""The kernels of passes.py, to compile together and not each when its turn comes."""

import functools
from collections.abc import Iterator
from typing import Any

from torch_vidrial.ops.retention.kernels import (
    centers,
    configs,
    inter_chunk,
    intra_chunk,
    operands,
    repair,
    scan,
    sums,
)
from torch_vidrial.runtime.kernel import Kernel


def kernels(
    sizes: configs.Sizes, deg: int, chunked: bool, gated: bool, training: bool
) -> Iterator[tuple[Kernel, Any]]:
    shared = sizes.dtype, sizes.head_size, sizes.value_size
    for module in (intra_chunk, repair) if gated else (intra_chunk,):
        yield module.forward, intra_chunk.Spec(*shared, deg)
        for keys in (False, True) if training else ():
            yield module.backward, intra_chunk.BackwardSpec(*shared, deg, keys)
    if chunked or training:
        yield operands.operands_of, operands.Spec(sizes.dtype, sizes.value_size)
    if chunked:
        yield centers.find_centers, centers.Spec(*shared)
        yield sums.chunk_sums, sizes
        for backward in (False, True) if training else (False,):
            yield scan.scan, scan.Spec(sizes.value_size, keys=not backward)
            yield inter_chunk.inter_chunk_part, inter_chunk.Spec(*shared, contract=backward)


@functools.cache
def start_compiling(device: int, *call: Any) -> None:
    for kernel, spec in kernels(*call):
        kernel.start_compiling(spec, device)
