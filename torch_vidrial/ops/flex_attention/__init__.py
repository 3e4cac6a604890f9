"""FlexAttention's API, on the kernels of attention."""
