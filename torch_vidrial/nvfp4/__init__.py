"""NVIDIA's NVFP4 format: e2m1 codes, an e4m3 scale for each 16, and a global scale for a matrix."""

from torch_vidrial.nvfp4.checkpoints import from_state_dict
from torch_vidrial.nvfp4.conversion import Quantized, dequantize, quantize
from torch_vidrial.nvfp4.linear import Linear
from torch_vidrial.nvfp4.products import dual_matmul, grouped_matmul, matmul

__all__ = [
    "Linear",
    "Quantized",
    "dequantize",
    "dual_matmul",
    "from_state_dict",
    "grouped_matmul",
    "matmul",
    "quantize",
]
