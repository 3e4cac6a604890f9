"""Where our kernels lose to PyTorch, so that the patch and the back end leave it the call.

`python -m torch_vidrial compare` measures and stores them. Until then, a GPU's age decides.
"""

import functools
import hashlib
import itertools
import json
import warnings
from pathlib import Path

import torch
from torch import Tensor

from torch_vidrial import _torch_compat, files, jit, settings
from torch_vidrial.ops.attention import nested
from torch_vidrial.ops.attention.kernels.decode import MOST_QUERIES
from torch_vidrial.ops.attention.kernels.forward import forward
from torch_vidrial.ops.attention.kernels.variants import is_split_d, unsupported_heads
from torch_vidrial.ops.attention.op import op
from torch_vidrial.runtime import fallback

HEAD_SIZES = (64, 128)  # a call counts as the first that is no smaller, or as the last
WORKS = "forward", "masked forward", "training", "masked training", "decode", "masked decode"
# Wide heads and float32 have a main loop of their own, and so races of their own.
SPLIT_D = [("forward", 512), ("training", 512)]
SPLIT_D += [(f"float32 {work}", 128) for work in ("forward", "training", "decode")]
# From Blackwell on, cuDNN has tensor-core instructions that our kernels do not use.
_KNOWN_TO_WIN, _SPLIT_D_KNOWN_TO_WIN = range(80, 91), range(90, 91)
_LOSES_IN_LARGE_BATCHES = "float32 decode, head size 128"
_COMMAND = "`python -m torch_vidrial compare`"


def kind(work: str, head_size: int) -> str:
    return f"{work}, head size {head_size}"


def races(split_d: bool) -> list[tuple[str, int]]:
    """The work and the head size of each."""
    return SPLIT_D if split_d else [(work, size) for work in WORKS for size in HEAD_SIZES]


def _setting(gpu: jit.Target) -> dict[str, str]:
    """Under another of either, the race would have to be run again."""
    return {"gpu": gpu.model, "torch": str(torch.__version__)}


def path_of(gpu: jit.Target) -> Path:
    name = hashlib.sha256(json.dumps(_setting(gpu)).encode()).hexdigest()[:16]
    return settings.cache_dir() / "comparisons" / f"{name}.json"


def save(gpu: jit.Target, wins: dict[str, bool]) -> None:
    files.publish(path_of(gpu), json.dumps({**_setting(gpu), "wins": wins}, indent=1).encode())
    _losses.cache_clear()


def _measured(path: Path) -> dict[str, bool]:
    try:
        wins: dict[str, bool] = json.loads(path.read_bytes())["wins"]
        if not all(type(x) is bool for x in wins.values()):
            raise ValueError("each of its wins must be true or false")
        return wins
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        warnings.warn(f"{path} is skipped ({error!r}): run {_COMMAND} again", stacklevel=1)
        return {}


@functools.cache
def _losses(gpu: jit.Target, split_d: bool) -> dict[str, str]:
    """Read once, so that a checkpoint's two runs get the same answer."""
    wins, losses = _measured(path_of(gpu)), {}
    known = gpu.capability in (_SPLIT_D_KNOWN_TO_WIN if split_d else _KNOWN_TO_WIN)
    for name in itertools.starmap(kind, races(split_d)):
        if name in wins and not wins[name]:
            losses[name] = f"PyTorch won at {name}, in {_COMMAND}"
        elif name not in wins and (not known or name == _LOSES_IN_LARGE_BATCHES):
            losses[name] = f"our kernels are not known to win on {gpu.model}: run {_COMMAND}"
    return losses


@functools.cache
def _is_present(device: int) -> bool:
    """An export may have fake tensors on a GPU that this machine lacks."""
    return device < 0 or device < torch.cuda.device_count()


@_torch_compat.constant_under_compile
def _device_gap(device: int) -> str | None:
    return forward.device_gap(device) if _is_present(device) else None


@_torch_compat.constant_under_compile
def _has_losses(device: int, split_d: bool) -> bool:
    return _is_present(device) and bool(_losses(jit.target_of(device), split_d))


@_torch_compat.constant_under_compile
def _loss(device: int, work: str, size: int) -> str | None:
    return _losses(jit.target_of(device), (work, size) in SPLIT_D).get(kind(work, size))


@_torch_compat.constant_under_compile
def _is_strict() -> bool:
    return settings.strict()


def _device_of(x: Tensor) -> int:
    """As `get_device()`, in a form that Dynamo takes for a constant."""
    return x.device.index if x.is_cuda else -1


def _dtype_of(q: Tensor) -> torch.dtype:
    dtype, device_type = q.dtype, "cuda" if q.is_cuda else "cpu"
    if dtype == torch.float32 and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return dtype


def unsupported(q: Tensor, v: Tensor) -> str | None:
    """Why the op would fall back for these tensors of a GPU."""
    return unsupported_heads(_dtype_of(q), q.size(-1), v.size(-1)) or _device_gap(_device_of(q))


def may_lose(q: Tensor, v: Tensor) -> bool:
    """The quick answer for the usual call."""
    if not jit.on_gpu(q):
        return False
    heads, device = (_dtype_of(q), q.size(-1), v.size(-1)), _device_of(q)
    return _has_losses(device, is_split_d(*heads)) or bool(
        unsupported_heads(*heads) or _device_gap(device)
    )


def reason_to_leave(q: Tensor, k: Tensor, v: Tensor, masked: bool, dropout_p: float) -> str | None:
    """`masked` is whether SDPA needs a mask for the call."""
    if not (may_lose(q, v) or nested.is_strided(q)) or _is_strict():
        return None
    if nested.is_strided(q):
        return "we would have to copy a nested tensor of the strided layout"
    if reason := unsupported(q, v):  # the op's own fallback would take longer than SDPA
        fallback.warn(op.name, reason)
        return reason
    # A checkpoint's first run may record no gradient, yet must drop what its second does.
    if dropout_p or (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))):
        work = "training"
    else:
        work = "decode" if not q.is_nested and q.shape[-2] <= MOST_QUERIES else "forward"
    if (dtype := _dtype_of(q)) == torch.float32:
        return _loss(_device_of(q), f"float32 {work}", 128)
    if is_split_d(dtype, q.size(-1), v.size(-1)):
        return _loss(_device_of(q), work.replace("decode", "forward"), 512)
    size = HEAD_SIZES[0] if q.size(-1) <= HEAD_SIZES[0] else HEAD_SIZES[1]
    return _loss(_device_of(q), f"masked {work}" if masked else work, size)
