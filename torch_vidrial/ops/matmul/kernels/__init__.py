"""The variations of the GEMM: their plans, configs and shipped table."""
