"""Tells whether our attention op ran."""

import contextlib

from torch.profiler import ProfilerActivity, profile


@contextlib.contextmanager
def expect_our_op(expected=True):
    """Ours runs in the block, or else does not run at all."""
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as recording:
        yield
    ran = any(event.name == "vidrial::attention" for event in recording.events())
    assert ran == expected, f"vidrial::attention {'ran' if ran else 'did not run'}"
