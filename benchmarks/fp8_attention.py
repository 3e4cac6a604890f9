"""Races FP8 attention, and attention to an FP8 cache, against our own kernels in bfloat16."""

import sys

from harness.tables import main
from ops.attention.fp8 import TABLES

if __name__ == "__main__":
    sys.exit(main("fp8_attention", __doc__, TABLES, []))
