"""Context parallelism: attention and retention over a sequence that is split among ranks."""

from torch_vidrial.distributed.context import ContextParallel
from torch_vidrial.distributed.sweep import Sweep

__all__ = ["ContextParallel", "Sweep"]
