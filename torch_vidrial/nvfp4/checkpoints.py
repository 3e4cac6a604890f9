"""Reads one layer's weight from a checkpoint of NVIDIA Model Optimizer or of compressed-tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torch_vidrial.nvfp4.conversion import Quantized, as_bytes
from torch_vidrial.ops.nvfp4.params import BLOCK

# The keys of the codes, the scales and the global scale.
MODEL_OPTIMIZER = "weight", "weight_scale", "weight_scale_2"
# It divides by its global scale, where we and Model Optimizer multiply.
COMPRESSED_TENSORS = "weight_packed", "weight_scale", "weight_global_scale"
WEIGHT_KEYS = frozenset(MODEL_OPTIMIZER + COMPRESSED_TENSORS)
# With these, a library would also round the layer's input.
INPUT_SCALES = frozenset({"input_scale", "input_global_scale"})
# Any other key might change what the weight means. The last five quantise the layer's output.
_HARMLESS = INPUT_SCALES | {"bias", "output_scale", "k_scale", "v_scale", "k_bias", "v_bias"}
_NAN_SCALE = 0x7F  # every byte above it has a sign


def from_state_dict(state_dict: Mapping[str, Tensor], prefix: str = "") -> Quantized:
    """The weight of the layer whose keys start with `prefix`, such as "layers.0.mlp.up_proj".

    The keys say which library saved it. The codes and the scales are not copied.
    """
    prefix = prefix if not prefix or prefix.endswith(".") else f"{prefix}."
    own = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
    keys = _keys_of_format(own, prefix)
    names = [prefix + key for key in keys]
    codes, scales, stored = as_bytes(*(state_dict[name] for name in names))
    _check_layouts(names, codes, scales, stored)
    global_scale = (stored.reciprocal() if keys == COMPRESSED_TENSORS else stored).detach()
    if not scales.is_meta and (scales >= _NAN_SCALE).any():
        raise ValueError(f"{names[1]} holds a NaN or a negative scale")
    if not stored.is_meta and not 0 < global_scale.item() < torch.inf:
        raise ValueError(f"{names[2]} must be positive and finite, but is {stored.item()}")
    return Quantized(codes, scales.view(torch.float8_e4m3fn), global_scale.reshape(()))


def _keys_of_format(own: set[str], prefix: str) -> tuple[str, str, str]:
    def listed(keys: set[str]) -> str:
        return ", ".join(prefix + key for key in sorted(keys))

    found = own & WEIGHT_KEYS
    if not found:
        raise ValueError(f"the checkpoint has neither {prefix}weight nor {prefix}weight_packed")
    if found == {"weight"}:
        raise ValueError(
            f"{prefix}weight has no scales beside it. If it is not quantised, convert its layer "
            "with tv.nvfp4.Linear.from_linear"
        )
    formats = [keys for keys in (MODEL_OPTIMIZER, COMPRESSED_TENSORS) if found <= set(keys)]
    if not formats:
        raise ValueError(
            f"the checkpoint is ambiguous: {listed(found)} mix the keys of Model Optimizer and of "
            "compressed-tensors, whose global scales are each other's reciprocals"
        )
    if missing := set(formats[0]) - found:
        raise ValueError(
            f"the checkpoint has {listed(found)} but lacks {listed(missing)}: either the layer is "
            "not in NVFP4, or another shard has the rest"
        )
    if unknown := own - found - _HARMLESS:
        raise ValueError(
            f"the checkpoint has {listed(unknown)}, which tv.nvfp4 does not apply, "
            "so the layer would be wrong"
        )
    return formats[0]


def _check_layouts(names: list[str], codes: Tensor, scales: Tensor, global_scale: Tensor) -> None:
    expected = [
        (codes, torch.uint8, "uint8, with two codes in a byte"),
        (scales, torch.uint8, "float8_e4m3fn"),
        (global_scale, torch.float32, "float32"),
    ]
    for name, (x, dtype, words) in zip(names, expected, strict=True):
        if not isinstance(x, Tensor) or x.dtype != dtype:
            raise TypeError(f"{name} must be {words}, not {getattr(x, 'dtype', type(x).__name__)}")
    if codes.dim() != 2 or codes.shape[1] % (BLOCK // 2):
        raise ValueError(
            f"{names[0]} must be (N, K / 2) with K a multiple of {BLOCK}, not {tuple(codes.shape)}"
        )
    if scales.shape != (shape := (codes.shape[0], 2 * codes.shape[1] // BLOCK)):
        raise ValueError(
            f"{names[1]} must be {shape}, for blocks of {BLOCK} with no padding or swizzle, "
            f"not {tuple(scales.shape)}"
        )
    if global_scale.numel() != 1:
        raise ValueError(f"{names[2]} must be one number, not {tuple(global_scale.shape)}")
