"""The plans of the kernels in csrc/vidrial/causal_conv1d."""
