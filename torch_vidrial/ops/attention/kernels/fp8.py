"""FP8 attention: which calls it serves, and its configs of the forward kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_vidrial import settings
from torch_vidrial.jit.call import Call
from torch_vidrial.ops.attention import reference
from torch_vidrial.ops.attention.kernels import cases, quantize, variants
from torch_vidrial.ops.attention.kernels.configs import ForwardSpec, ForwardTuning
from torch_vidrial.ops.attention.kernels.forward import call_of
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.built_in import DTYPES, E4M3, example_of, kernel

_OPTIONS = (
    *("precision", "causal", "top_left", "scale", "return_lse", "left", "right", "sinks"),
    *("q_lengths", "kv_lengths", "q_offsets", "kv_offsets"),
)
# Measured: below any of these, quantising costs more than it saves, or leaves SMs idle.
_LEAST_KEYS_SEEN, _LEAST_QUERIES_A_KEY_HEAD = 2048, 2048
_LEAST_QUERIES, _LEAST_SCORES = 1 << 14, 1 << 27
_LEAST_SIZE = 113  # of a head, which the 16-bit kernel pads less
# The kernel is bound by power, so that more stages, ping-pong or a staged output gain nothing.
_TUNING = ForwardTuning(
    key_tile=quantize.BLOCK_KEYS, staged_output=False, overlap=False, ping_pong=False
)


@dataclass(frozen=True)
class Spec(ForwardSpec):
    quantized: bool = True


def _pays(p: Params) -> bool:
    batch, heads, rows, keys, *sizes = variants.typical(p)
    seen = keys - torch.sym_min(rows, keys) // 2 if p.reach is not None else keys
    if p.left is not None and p.reach is not None:
        seen = torch.sym_min(seen, p.left + p.reach)
    return bool(
        all(size >= _LEAST_SIZE for size in sizes)
        and seen >= _LEAST_KEYS_SEEN
        and rows * (heads // p.k.shape[1]) >= _LEAST_QUERIES_A_KEY_HEAD
        and batch * heads * rows >= _LEAST_QUERIES
        and batch * heads * rows * seen >= _LEAST_SCORES
    )


def if_preferred(p: Params) -> list[Tensor] | None:
    """The op's results, or None if they are to be found in 16 bits."""
    if p.precision != "fp8" or not p.uses_only(*_OPTIONS) or 0 in (*p.sizes, p.sequences):
        return None
    if p.q.dtype not in DTYPES or variants.unsupported_reason(p):
        return None
    if p.q.shape[3] > quantize.CHANNELS or p.v.shape[3] > quantize.CHANNELS:
        return None
    # Keys that no query sees, as in a static cache, may hold anything, and would set the scales.
    if p.top_left and p.reach is not None and p.k.shape[2] > p.q.shape[2]:
        return None
    if forward.device_gap(p.q.get_device()) or not (settings.always_fp8() or _pays(p)):
        return None
    results: list[Tensor] = forward(p)
    return results


def per_tensor(p: Params) -> list[Tensor]:
    """The plain formula of the accuracy bound: inputs in FP8, with one scale for each."""

    def rounded(x: Tensor) -> Tensor:
        scale = x.nan_to_num(0, 0, 0).abs().max().float().clamp(min=1e-30) / 448
        return x if x.dtype == torch.float64 else ((x / scale).to(E4M3).float() * scale).to(x)

    return reference.results(p._replace(q=rounded(p.q), k=rounded(p.k), v=rounded(p.v)))


@kernel(
    "_attention_fp8",
    "attention/forward.cuh",
    "attention::Forward",
    tuning=ForwardTuning,
    valid=lambda spec, tuning, gpu: tuning == _TUNING,
    swept=lambda spec, gpu: [_TUNING],
    capabilities=[90],
    revision=1,
    reference=per_tensor,
    scaled_by=("q", "k", "v"),
    example=example_of(cases.fp8_example),
    peers={},
)
def forward(p: Params) -> Call[list[Tensor]]:
    padded = {"head_size": quantize.CHANNELS, "value_size": quantize.CHANNELS}
    own = {"aligned_output": p.v.shape[3] % 8 == 0, "sinks": p.sinks is not None}
    spec = variants.spec_of(Spec, p, **own, **padded)
    forward.start_compiling(spec, p.q.get_device(), p)
    k, v, source = quantize.source_arguments(p)
    return call_of(p, spec, k, v, source=source)
