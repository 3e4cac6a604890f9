"""CUDA graphs for the examples that generate text."""

from collections.abc import Callable

import torch


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Runs `step` once, and returns a function that replays it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # libraries set themselves up in their first call, which cannot be captured
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay
