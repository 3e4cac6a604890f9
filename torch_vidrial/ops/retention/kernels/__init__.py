"""The kernels of Power Retention. passes.py chains them."""
