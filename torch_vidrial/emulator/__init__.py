"""Runs kernels on the CPU. csrc/vidrial has its instructions, in arch/host, and its runtime."""
