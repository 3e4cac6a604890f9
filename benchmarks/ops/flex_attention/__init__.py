"""The workloads of benchmarks/flex_attention.py."""
