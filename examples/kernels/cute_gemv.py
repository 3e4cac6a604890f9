"""A matrix times a vector, with a body in the CuTe DSL.

A cluster takes a few rows, and its blocks split their columns. They add up their sums through
distributed shared memory. So a matrix of few long rows fills the GPU with no second launch.
"""

import math
from dataclasses import dataclass

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, cute

import torch_vidrial as tv


def store_in_first_block(pointer: cute.Pointer, value: Float32) -> None:
    """At the same place in the shared memory of the cluster's first block."""
    address = cute.arch.map_dsmem_ptr(pointer, 0).toint()
    cute.arch.store(cute.make_ptr(Float32, address, cute.AddressSpace.smem), value, ss="cluster")


@cute.kernel
def gemv_kernel(
    a: cute.Tensor,
    x: cute.Tensor,
    y: cute.Tensor,
    vector: Constexpr,
    rows: Constexpr,
    warps: Constexpr,
    blocks: Constexpr,
) -> None:
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    first_row, rank = block // blocks * rows, block % blocks
    # The first block's copy gets a sum from each warp of the cluster, for each row.
    sums = cutlass.memory.SmemAllocator().allocate_tensor(
        Float32, cute.make_layout((rows, warps * blocks))
    )
    if cutlass.const_expr(blocks > 1):
        cute.arch.cluster_arrive_relaxed()

    totals = cute.make_rmem_tensor(rows, Float32)
    totals.fill(0)
    threads = 32 * warps
    for step in cutlass.range(
        rank * threads + thread, x.shape[0] // vector, blocks * threads, unroll=4
    ):
        factors = cute.local_tile(x, (vector,), (step,)).load().to(Float32)
        for i in cutlass.range_constexpr(rows):
            row = a[cutlass.min(first_row + i, a.shape[0] - 1), None]
            terms = cute.local_tile(row, (vector,), (step,)).load().to(Float32) * factors
            totals[i] = terms.reduce(cute.ReductionOp.ADD, totals[i], 0)

    if cutlass.const_expr(blocks > 1):
        cute.arch.cluster_wait()  # the first block has started, and so has its shared memory
    for i in cutlass.range_constexpr(rows):
        total, slot = cute.arch.warp_reduction_sum(totals[i]), rank * warps + thread // 32
        if thread % 32 == 0:
            if cutlass.const_expr(blocks > 1):
                store_in_first_block(sums.iterator + sums.layout((i, slot)), total)
            else:
                sums[i, slot] = total
    if cutlass.const_expr(blocks > 1):
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.barrier()

    if rank == 0 and thread < rows and first_row + thread < y.shape[0]:
        result = sums[thread, None].load().reduce(cute.ReductionOp.ADD, Float32(0), 0)
        y[first_row + thread] = Float32(result).to(y.element_type)


@cute.jit
def launch_gemv(
    a: cute.Tensor,
    x: cute.Tensor,
    y: cute.Tensor,
    vector: Constexpr,
    rows: Constexpr,
    warps: Constexpr,
    blocks_per_cluster: Constexpr,
    grid: tuple,
    stream: CUstream,
) -> None:
    cluster = (blocks_per_cluster, 1, 1) if cutlass.const_expr(blocks_per_cluster > 1) else None
    gemv_kernel(a, x, y, vector, rows, warps, blocks_per_cluster).launch(
        grid=grid, block=(32 * warps, 1, 1), cluster=cluster, stream=stream
    )


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    vector: int  # elements in one load


@dataclass(frozen=True)
class Tuning:
    blocks_per_cluster: int = tv.choices(1, 2, 4, 8)
    rows: int = tv.choices(2, 1, 4)  # of a cluster
    warps: int = tv.choices(4, 8)


def example(device: str, rows: int = 64, cols: int = 524288) -> tuple[torch.Tensor, torch.Tensor]:
    a = torch.randn(rows, cols, device=device, dtype=torch.bfloat16)
    return a, torch.randn(cols, device=device, dtype=a.dtype)


@tv.kernel("examples::gemv", body=launch_gemv, tuning=Tuning, reference=torch.mv, example=example)
def gemv(a: torch.Tensor, x: torch.Tensor) -> tv.Call[torch.Tensor]:
    if a.dim() != 2 or x.shape != a.shape[1:] or x.dtype != a.dtype:
        raise ValueError("a must be a matrix, and x must have its dtype and its last size")
    rows, cols = a.shape
    result = a.new_empty(rows)
    if a.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tv.Call(result, unsupported="it takes 16- or 32-bit floats")
    return tv.Call(
        result,
        Spec(a.dtype, vector=math.gcd(int(cols), 16 // a.element_size())),
        arguments=(a, x, result),
        grid=lambda tuning, gpu: -(-rows // tuning.rows) * tuning.blocks_per_cluster,
        sizes={"rows": rows, "cols": cols},
    )
