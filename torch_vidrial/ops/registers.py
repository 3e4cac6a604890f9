"""How many registers a thread may have, as csrc/vidrial/core/warp_roles.cuh divides them."""

from torch_vidrial.jit import Target


def of_each(warpgroups: int) -> int:
    """In a block whose warpgroups all have the same."""
    return min(512 // warpgroups // 8 * 8, 255)


def of_consumers(consumers: int, gpu: Target) -> int:
    """Only with setmaxnreg can the producer give them its own. It keeps 32."""
    each = of_each(consumers + 1)
    if not gpu.generation.has_setmaxnreg or consumers == 1:
        return each
    return (each * (consumers + 1) - 32) // consumers // 8 * 8
