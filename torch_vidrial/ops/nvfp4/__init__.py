"""Weights in NVFP4."""
