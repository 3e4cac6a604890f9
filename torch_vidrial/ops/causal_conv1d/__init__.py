"""The short causal convolution in front of linear-attention and state-space layers."""
