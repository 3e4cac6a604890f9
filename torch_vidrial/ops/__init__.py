"""The built-in kernel families."""
