"""The workloads of gemm_family.py."""
