"""Which convolutions are better left to cuDNN."""

from torch_vidrial.ops.conv.params import Params


def reason_to_leave(p: Params) -> str | None:
    """Of a call on a GPU, with no epilogue, outside strict mode. It has not been checked yet."""
    return None
