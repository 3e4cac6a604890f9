"""The kernels for NVFP4 weights."""
