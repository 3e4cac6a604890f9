"""Races attention with wide heads, and in float32, against PyTorch's default back end."""

import sys

from harness.tables import main
from ops.attention.split_d import PEER, TABLES

if __name__ == "__main__":
    sys.exit(main("split_d", __doc__, TABLES, [PEER]))
