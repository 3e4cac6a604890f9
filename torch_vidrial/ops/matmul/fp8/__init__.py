"""The matrix products of e4m3 operands with scales."""
