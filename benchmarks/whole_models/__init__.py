"""The work on which benchmarks/models.py races the back ends of transformers."""
