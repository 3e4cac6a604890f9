"""Kernels as tuned PyTorch ops. Nothing here knows any particular kernel."""
