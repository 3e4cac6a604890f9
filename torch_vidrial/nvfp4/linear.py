"""A linear layer whose weight is in NVFP4."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_vidrial._torch_compat import ModuleWithFixedBuffers
from torch_vidrial.nvfp4 import checkpoints
from torch_vidrial.nvfp4.conversion import Quantized, quantize
from torch_vidrial.nvfp4.products import matmul
from torch_vidrial.ops.nvfp4.params import BLOCK


class Linear(ModuleWithFixedBuffers):
    """`nn.Linear` for inference. A new one holds zeros, until a state dict is loaded.

    Its state dict is in Model Optimizer's format, and it also loads that of compressed-tensors.
    A change of dtype reaches only the bias.
    """

    weight: Tensor
    weight_scale: Tensor
    weight_scale_2: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if in_features % BLOCK:
            raise ValueError(f"in_features must be a multiple of {BLOCK}, not {in_features}")
        self.in_features, self.out_features = in_features, out_features
        codes, scales = (
            torch.zeros(out_features, in_features // n, dtype=torch.uint8, device=device)
            for n in (2, BLOCK)
        )
        self.register_buffer("weight", codes)
        self.register_buffer("weight_scale", scales.view(torch.float8_e4m3fn))
        self.register_buffer("weight_scale_2", torch.ones((), dtype=torch.float32, device=device))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros, requires_grad=False) if bias else None)
        self.register_load_state_dict_pre_hook(_to_own_keys)

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, global_scale: Tensor | None = None) -> "Linear":
        """Quantises its weight, and copies its bias."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, not {type(linear).__name__}")
        weight = quantize(linear.weight, global_scale=global_scale)
        return cls._holding(weight, linear.bias).train(linear.training)

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor], prefix: str = "") -> "Linear":
        """The layer whose keys start with `prefix`. It shares the codes and the scales."""
        weight = checkpoints.from_state_dict(state_dict, prefix)
        key = f"{prefix.removesuffix('.')}.bias".removeprefix(".")
        if (bias := state_dict.get(key)) is not None and bias.shape != weight.codes.shape[:1]:
            raise ValueError(f"{key} must be ({len(weight.codes)},), not {tuple(bias.shape)}")
        return cls._holding(weight, bias)

    @classmethod
    def _holding(cls, weight: Quantized, bias: Tensor | None) -> "Linear":
        layer = cls(2 * weight.codes.shape[1], len(weight.codes), bias=False, device="meta")
        layer.weight, layer.weight_scale = weight.codes, weight.scales
        # A copy, for safetensors refuses layers that share a tensor.
        layer.weight_scale_2 = weight.global_scale.detach().reshape(()).clone()
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
        return layer

    @property
    def quantized(self) -> Quantized:
        return Quantized(self.weight, self.weight_scale, self.weight_scale_2)

    def forward(self, input: Tensor | Quantized) -> Tensor:
        out_dtype = None
        if isinstance(input, tuple) and not torch.is_autocast_enabled(self.weight.device.type):
            out_dtype = None if self.bias is None else self.bias.dtype
        return matmul(input, *self.quantized, bias=self.bias, out_dtype=out_dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


def _to_own_keys(layer: Linear, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """PyTorch gives the hook a copy of the dict. It would convert a tensor of any dtype."""
    if any(prefix + key in state_dict for key in checkpoints.WEIGHT_KEYS):
        weight = checkpoints.from_state_dict(state_dict, prefix)
        for key in checkpoints.WEIGHT_KEYS | checkpoints.INPUT_SCALES:
            state_dict.pop(prefix + key, None)
        state_dict.update(
            zip((prefix + x for x in checkpoints.MODEL_OPTIMIZER), weight, strict=True)
        )
