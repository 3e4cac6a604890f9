"""The flaws of flawed.cuh, in Triton."""

import flawed
import triton
import triton.language as tl

WRONG, UNWRITTEN, OVERRUN, UNCOMPILABLE = map(
    tl.constexpr, (flawed.WRONG, flawed.UNWRITTEN, flawed.OVERRUN, flawed.UNCOMPILABLE)
)


def add_one(source, destination, size, flaw: tl.constexpr):
    tl.static_assert(flaw != UNCOMPILABLE, "meant not to compile")
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(source + i, i < size) + (1.01 if flaw == WRONG else 1.0)
    tl.store(
        destination + i, x, i < size + (1 if flaw == OVERRUN else -1 if flaw == UNWRITTEN else 0)
    )


def rounded(source, destination, absent, factor, negate, dtype: tl.constexpr):
    tl.static_assert(absent is None)
    i = tl.arange(0, 128)
    x = tl.load(source + i) * tl.where(negate, -factor, factor)
    tl.store(destination + i, x.to(dtype).to(tl.float32))


def body(name):
    """Made late, for TRITON_INTERPRET decides what the decorator gives."""
    return triton.jit(globals()[name])
