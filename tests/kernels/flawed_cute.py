"""The flaws of flawed.cuh, in the CuTe DSL."""

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute
from flawed import OVERRUN, TRAP, UNCOMPILABLE, UNWRITTEN, WRONG


@cute.kernel
def add_one_kernel(source: cute.Tensor, destination: cute.Tensor, end: Int32, one: Constexpr):
    i = cute.arch.block_idx()[0] * 128 + cute.arch.thread_idx()[0]
    if i < end:
        destination[i] = source[i] + one


@cute.jit
def add_one(
    source: cute.Tensor,
    destination: cute.Tensor,
    size: Int32,
    stream: CUstream,
    grid: tuple,
    flaw: Constexpr[int],
):
    assert flaw != UNCOMPILABLE, "meant not to compile"
    end, one = size + {OVERRUN: 1, UNWRITTEN: -1}.get(flaw, 0), {WRONG: 1.01}.get(flaw, 1.0)
    shared_bytes = {TRAP: 1 << 20}.get(flaw, 0)
    add_one_kernel(source, destination, end, one).launch(
        grid=grid, block=(128, 1, 1), smem=shared_bytes, stream=stream
    )


@cute.kernel
def rounded_kernel(source, destination, factor, negate, dtype: Constexpr):
    i = cute.arch.thread_idx()[0]
    x = source[i] * factor
    if negate:
        x = -x
    destination[i] = x.to(dtype).to(Float32)


@cute.jit
def rounded(source, destination, absent, factor, negate, dtype: Constexpr, stream):
    assert absent is None
    rounded_kernel(source, destination, factor, negate, dtype).launch(
        grid=(1, 1, 1), block=(128, 1, 1), stream=stream
    )


def body(name):
    return globals()[name]
