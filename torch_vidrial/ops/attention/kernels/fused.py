"""The pass that finds all three gradients: when it is used, and its scratch.

csrc/vidrial/attention/query_gradient.cuh has the scratch's layout.
"""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit, settings
from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.attention.kernels import configs, rules, variants
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.built_in import KERNELS

_PADDING, _LINE = 128, 32  # queries after each sequence's sums, and floats in a row of those
_KEYS_A_JOB = 128
_STEP = 64 * 128  # a tile's queries times its width
_HEAD_START, _CAUSAL_HEAD_START = 2, 3  # steps, so that a job does not hold up the next
_LEAST_CAUSAL_HEADS = 8  # that take turns, for the last jobs are short and start close together
_MOST_SCRATCH_BYTES = 2 << 30


def _padded_queries(p: Params) -> int:
    return p.q.shape[0] * p.q.shape[2] + p.sequences * _PADDING


def _steps(p: Params) -> int:
    """Of an average job, for each of its query heads."""
    queries = variants.typical(p).rows
    if p.reach is not None:
        band = queries if p.left is None else p.left + p.reach
        queries = torch.sym_min(queries // 2, band)
    return torch.sym_max(1, queries * configs.fused_width(p.q.shape[3]) // _STEP)


def _interleaved(p: Params, heads: int) -> int:
    """How many heads take turns. More would keep their sums from staying in the L2 cache."""
    blocks = live_sizes.multiprocessors(p.q)
    steps = p.q.shape[1] // heads * _steps(p)
    if p.reach is None:
        return -(-_HEAD_START * blocks // steps)
    return torch.sym_max(-(-_CAUSAL_HEAD_START * blocks // steps), _LEAST_CAUSAL_HEADS)


def is_preferred(p: Params, heads: int, gpu: jit.Target) -> bool:
    """For jobs of so many heads. Two passes win where those are short or few."""
    asked, fields = settings.backward(), configs.pass_fields("qkv")
    spec = variants.spec_of(configs.BackwardSpec, p, aligned_output=True, **fields)
    wanted = asked == "fused" if asked else _pays(p, spec, heads, gpu)
    return wanted and KERNELS["attention_backward"].definition.has_config(spec, gpu)


def _pays(p: Params, spec: configs.BackwardSpec, heads: int, gpu: jit.Target) -> bool:
    if spec.masked or spec.documents or spec.ragged:  # only the device knows their jobs' lengths
        return False
    batch, query_heads, _, keys, head_size, _ = p.sizes
    scratch = 4 * _padded_queries(p) * query_heads * configs.fused_width(head_size)
    jobs = batch * heads * -(-keys // _KEYS_A_JOB)
    return rules.fusing_pays(spec, _steps(p), jobs, gpu) and bool(scratch <= _MOST_SCRATCH_BYTES)


def arguments(p: Params, d_q: Tensor, heads: int) -> tuple[Any, ...]:
    """The parameters of QueryGradient::Tensors, for jobs of so many heads."""
    _, query_heads, rows, keys, head_size, _ = p.sizes
    banded = p.reach is not None or p.left is not None
    if p.masked or p.documents is not None or p.ragged or (banded and rows > keys):
        d_q.zero_()  # some tile may have no job to write it
    queries = _padded_queries(p)
    lines = queries * (configs.fused_width(head_size) // _LINE)
    sums = p.q.new_empty((query_heads, lines, _LINE), dtype=torch.float32)
    semaphores = live_sizes.new_counters(p.q, (queries // 64 + 1) * query_heads * 2)
    return sums, semaphores, d_q, p.softmax_scale, _interleaved(p, heads)
