"""Ways to run existing models on our kernels."""
