"""Checks that the kernels' tuning spaces and shipped tables share."""

import pytest
from devices import by_device, gpu_of
from support import HOPPER

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.jit.call import first_tensor
from torch_vidrial.ops.attention.kernels.backward import gradient_pass
from torch_vidrial.ops.attention.kernels.forward import forward
from torch_vidrial.tuning import selection, space

every_pass = pytest.mark.parametrize(
    ("kernel", "of"),
    [(forward.definition, {}), *((gradient_pass.definition, {"of": of}) for of in ("q", "kv"))],
    ids=["forward", "q", "kv"],
)


def planned(kernel, **case):
    return kernel.plan(*kernel.example_inputs("meta", case))


def ragged_shape(device):
    """Of attention with more jobs than blocks, and an edge in every tile size."""
    batch, key_heads = by_device(device, (5, 7), (1, 2))
    return {
        "batch": batch,
        "heads": 2 * key_heads,
        "key_heads": key_heads,
        "length": 530,
        "keys": 461,
    }


def assert_compiles_cleanly(kernel, spec, tuning):
    binary = jit.build(kernel.template.program(HOPPER, spec, tuning))
    assert binary.slowdowns == [], (spec, tuning)
    assert 0 <= spec.shared_bytes(tuning) - binary.facts["shared_bytes"] < 3072


def assert_choice_compiles_cleanly(kernel, **case):
    call = planned(kernel, **case)
    assert_compiles_cleanly(kernel, call.spec, selection.choose(kernel, call, HOPPER).tuning)


def assert_table_covers_its_cases(kernel, cases=None):
    for case in cases or kernel.cases:
        call = planned(kernel, **case)
        choices = selection.candidates(kernel, call, HOPPER)
        assert choices[0].origin == "the shipped table", case
        rows = [x for x in choices if x.record.bucket in (call.bucket(), call.sizes)]
        assert rows and rows[0].record.complete, case
        # At other sizes than its bucket's, an estimate may overrule a row.
        if kernel.cost is None or call.sizes == call.bucket():
            assert selection.choose(kernel, call, HOPPER) == rows[0], case


def covering(kernel, spec, gpu):
    """Few valid configs, among which each field takes every value that it can."""
    every = [t for t in space.every_tuning(kernel.tuning) if kernel.can_run(spec, t, gpu)]
    settings = {tuning: set(space.fields_of(tuning).items()) for tuning in every}
    missing, chosen = set().union(*settings.values()), []
    while missing:
        chosen.append(max(every, key=lambda tuning: len(settings[tuning] & missing)))
        missing -= settings[chosen[-1]]
    return chosen


def assert_every_setting_is_right(kernel, *inputs):
    gpu = gpu_of(first_tensor(inputs).device.type)
    tunings = covering(kernel.definition, kernel.definition.plan(*inputs).spec, gpu)
    assert tv.testing.check_configs(kernel, *inputs, tunings=tunings) > 1


def assert_shipped_configs_are_right(kernel, *inputs, all_of_them=True):
    """Else only the one that these inputs get."""
    call = kernel.definition.plan(*inputs)
    gpu = gpu_of(first_tensor(inputs).device.type)
    tunings = [selection.choose(kernel.definition, call, gpu).tuning]
    if all_of_them:
        tunings = selection.reachable(kernel.definition, call.spec, gpu)
    assert tv.testing.check_configs(kernel, *inputs, tunings=tunings) >= 1
