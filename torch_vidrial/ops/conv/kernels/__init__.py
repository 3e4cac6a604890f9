"""The plans and the configs of the convolutions' kernels."""
