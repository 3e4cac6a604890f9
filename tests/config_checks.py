"""Checks with no GPU that the forward's and the backward's configs share."""

from support import HOPPER

from torch_vidrial import jit
from torch_vidrial.ops.attention import backward_configs, forward_configs
from torch_vidrial.tuning import selection


def planned(kernel, **case):
    return kernel.plan(*kernel.example_inputs("meta", case))


def assert_compiles_cleanly(kernel, spec, tuning):
    binary = jit.build(kernel.template.program(HOPPER, spec, tuning))
    assert binary.slowdowns == [], (spec, tuning)
    configs = forward_configs if kernel.tuning is forward_configs.Tuning else backward_configs
    assert 0 <= configs.shared_bytes_at_most(spec, tuning) - binary.facts["shared_bytes"] < 3072


def assert_choice_compiles_cleanly(kernel, **case):
    call = planned(kernel, **case)
    assert_compiles_cleanly(kernel, call.spec, selection.choose(kernel, call, HOPPER).tuning)


def assert_table_covers_its_cases(kernel):
    for case in kernel.cases:
        call = planned(kernel, **case)
        choice = selection.choose(kernel, call, HOPPER)
        assert choice.origin == "the shipped table", case
        assert choice.record.bucket == call.bucket() and choice.record.complete
