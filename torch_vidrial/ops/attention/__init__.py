"""Softmax attention."""

from torch_vidrial.ops.attention import autograd, batching  # noqa: F401 (they register themselves)
