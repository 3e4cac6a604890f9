"""The generations of kernels. Each has a folder in csrc/vidrial/arch, with its traits and PTX."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Generation:
    """The flags repeat those of its traits.cuh, for configs are pruned before any is compiled."""

    name: str
    # The compute capability that alone has its instructions, in the form sm_90a.
    only_for: int | None = None
    least_capability: int = 0  # for one that every later GPU has too
    has_wgmma: bool = False
    has_tma: bool = False
    has_setmaxnreg: bool = False
    has_clusters: bool = False


GENERATIONS = [
    Generation("sm90", 90, has_wgmma=True, has_tma=True, has_setmaxnreg=True, has_clusters=True),
    Generation("sm89", least_capability=89),
    Generation("sm80"),
]


def generation_of(capability: int, real_capability: int | None = None) -> Generation:
    """A GPU that runs as a later one still has only its own instructions."""
    most = min(capability, real_capability or capability)
    possible = (each for each in GENERATIONS if each.least_capability <= most)
    return next(each for each in possible if each.only_for in (capability, None))
