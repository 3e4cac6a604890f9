"""Races dense and grouped convolutions against cuDNN, and writes JSON and tables."""

import sys
from functools import partial

from harness.tables import Table, main
from ops.conv import dense

_TRAINED = partial(dense.row, train=True)
TABLES = {
    "3x3, forward": Table("images", dense.IMAGES, dense.row),
    "3x3, training": Table("images", dense.IMAGES, _TRAINED),
    "3x3x3, forward": Table("videos", dense.VIDEOS, dense.row),
    "3x3x3, training": Table("videos", dense.VIDEOS, _TRAINED),
    "bias, SiLU and a residual": Table("fused", dense.FUSED, dense.fused_row),
    "other shapes, forward": Table("others", dense.OTHERS, dense.row),
    "other shapes, training": Table("others", dense.OTHERS, _TRAINED),
}

if __name__ == "__main__":
    sys.exit(main("convolution", __doc__, TABLES, dense.PEERS))
