"""The kernels of attention: their plans, configs and shipped tables."""
