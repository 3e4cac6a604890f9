"""Tells whether an op of ours ran."""

import contextlib
from unittest import mock

from torch.profiler import ProfilerActivity, profile

from torch_vidrial.ops.attention.op import op


@contextlib.contextmanager
def expect_our_op(expected=True, name="vidrial::attention"):
    """Ours runs in the block, or else does not run at all."""
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as recording:
        yield
    ran = any(event.name == name for event in recording.events())
    assert ran == expected, f"{name} {'ran' if ran else 'did not run'}"


@contextlib.contextmanager
def params_of_calls():
    """A list that gets those of each eager call of the op."""
    seen, dispatch = [], op.dispatch

    def spy(p):
        seen.extend([] if p.for_backward else [p])
        return dispatch(p)

    with mock.patch.object(op, "dispatch", spy):
        yield seen
