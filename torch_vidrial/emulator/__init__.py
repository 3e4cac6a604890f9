"""Runs kernels on the CPU. csrc/vidrial/emulator/ has the instructions and the runtime."""
