"""From a user's pointwise Python function to a graph, and from that to C++ or back to PyTorch.

recorder.py runs the function on symbols at every call. translate.py has PyTorch trace, decompose
and differentiate what is new. docs/architecture.md says why there are two steps.
"""

from torch_vidrial.tracing.compiled import takes_traced, trace
from torch_vidrial.tracing.graph import Graph, Traced
from torch_vidrial.tracing.recorder import TraceError

__all__ = ["Graph", "TraceError", "Traced", "takes_traced", "trace"]
