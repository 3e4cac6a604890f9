"""`precision="fp8"` with its quantising, and an FP8 cache. The peer is our own bfloat16."""

import functools
from typing import Any

from harness.contest import Contest, Row
from harness.tables import Table
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.attention.shapes import Shape
from torch_vidrial.ops.attention import reference
from torch_vidrial.ops.attention.kernels import cases
from torch_vidrial.ops.attention.params import Params

PEER = f"{OURS} bfloat16"
_HEAD_SIZE = 128


def _shapes(fields: str, *rows: tuple[int | None, ...]) -> dict[str, Shape]:
    shapes = [{n: x for n, x in zip(fields.split(), row, strict=False) if x} for row in rows]
    return {", ".join(f"{name} {x}" for name, x in shape.items()): shape for shape in shapes}


_PROMPTS = _shapes(
    "heads key_heads length",
    *((heads, None, length) for heads, length in ((32, 4096), (32, 8192), (16, 16384))),
    *((32, 8, 16384), (16, None, 32768), (4, None, 131072)),
)
_CACHES = "batch keys length page_size"
_DECODE = _shapes(
    _CACHES,
    *((batch, keys, 1) for batch, keys in ((1, 32768), (1, 131072), (8, 32768), (64, 8192))),
    *((8, 32768, 1, 16), (8, 32768, 4), (8, 32768, 8)),
)
_PREFILL = _shapes(_CACHES, (2, 16384, 2048), (8, 16384, 512, 16))


def _race(ours: Params, peer: Params, largest_error: float, contest: Contest) -> Row:
    """The last query of each head is judged, by the norm of the error."""
    wide = {name: getattr(peer, name).double() for name in "kv"}
    exact = reference.results(peer._replace(q=peer.q[:, :, -1:].double(), **wide))[0]

    def run(p: Params) -> Any:
        names = "causal", "page_table", "precision", "k_scale", "v_scale"
        return tv.attention(p.q, p.k, p.v, **{name: getattr(p, name) for name in names})

    def judge(result: Tensor) -> str | None:
        error = (result[:, :, -1:] - exact).norm() / exact.norm()
        return None if error < largest_error else f"it is off by {error:.1e}"

    contest.enter({OURS: lambda: run(ours), PEER: lambda: run(peer)})
    return contest.run(judge)


def _flops(p: Params) -> int:
    batch, heads, rows, keys, *_ = p.sizes
    return 4 * batch * heads * rows * (keys - p.causal * rows // 2) * _HEAD_SIZE


def _prompt_row(causal: bool, shape: Shape, contest: Contest) -> Row:
    p = cases.fp8_example("cuda", causal=causal, **shape)
    row = _race(p, p._replace(precision=None), 0.05, contest)
    return {"flops": _flops(p), "in_mean": shape["length"] >= 16384, **row}


def _cache_row(rate: str, shape: Shape, contest: Contest) -> Row:
    p = cases.decode_example("cuda", fp8_cache=True, **shape)
    assert p.k_scale is not None and p.v_scale is not None
    k, v = (
        (x.float() * scale[:, None, None]).to(p.q.dtype)
        for x, scale in ((p.k, p.k_scale), (p.v, p.v_scale))
    )
    work = {"flops": _flops(p), "bytes": p.k.numel() + p.v.numel()}
    peer = p._replace(k=k, v=v, k_scale=None, v_scale=None)
    return {rate: work[rate], **_race(p, peer, 0.005, contest)}


TABLES = {
    "FP8 attention": Table("prompts", _PROMPTS, functools.partial(_prompt_row, False)),
    "FP8 attention, causal": Table("prompts", _PROMPTS, functools.partial(_prompt_row, True)),
    "FP8 cache, decode": Table("cache", _DECODE, functools.partial(_cache_row, "bytes")),
    "FP8 cache, prefill": Table("cache", _PREFILL, functools.partial(_cache_row, "flops")),
}
