"""Races the depthwise convolutions against cuDNN, and the causal one against a copy."""

import sys
from functools import partial

from harness.tables import Table, main
from ops.causal_conv1d import rows as causal
from ops.conv import depthwise

TABLES = {
    title + ", training" * train: Table(suite, shapes, partial(row, train=train))
    for title, suite, shapes, row in (
        ("ConvNeXt", "convnext", depthwise.CONVNEXT, depthwise.row),
        ("other depthwise", "others", depthwise.OTHERS, depthwise.row),
        ("causal", "causal", causal.SHAPES, causal.row),
    )
    for train in (False, True)
}
TABLES["causal, a decode step"] = Table("causal", causal.STEPS, causal.step_row)

if __name__ == "__main__":
    sys.exit(main("depthwise", __doc__, TABLES, depthwise.PEERS + causal.PEERS))
