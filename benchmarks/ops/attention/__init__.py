"""Attention: dense, packed and decode."""
