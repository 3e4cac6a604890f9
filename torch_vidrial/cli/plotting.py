"""matplotlib, which is optional."""

from typing import Any

from torch_vidrial.cli.naming import UsageError


def new_axes(width: float, height: float) -> Any:
    """Sizes are in inches. No pyplot, so no window and no global state."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UsageError("plots need matplotlib: pip install matplotlib") from error
    return Figure((width, height), layout="constrained").subplots()
