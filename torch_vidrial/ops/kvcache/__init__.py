"""Attention over a KV cache that the same call appends to."""
