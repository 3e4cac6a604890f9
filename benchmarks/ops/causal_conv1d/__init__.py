"""The workloads of the causal convolution."""
