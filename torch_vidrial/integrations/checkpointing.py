"""Makes `torch.utils.checkpoint` recompute a block with the patches of its forward.

Otherwise the gradients would belong to another dropout mask than the output. PyTorch has no hook
for this, but both kinds of checkpoint keep the function to run again in an attribute of an object
of theirs, and a descriptor on that object's class sees it stored and fetched.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import checkpoint

from torch_vidrial import _torch_compat
from torch_vidrial.integrations import state

Calls = dict[str, int]  # for each kind of patch
Pin = Callable[[Calls], contextlib.AbstractContextManager[None]]


@dataclass
class _Pinned:
    function: Callable[..., Any]
    pin: Pin
    calls: Calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.pin(self.calls):
            return self.function(*args, **kwargs)


def _taken() -> Calls:
    return {kind: state.taken(kind) for kind in state.KINDS}


def _pinned(function: Callable[..., Any], pin: Pin, calls: Calls) -> _Pinned:
    return function if isinstance(function, _Pinned) else _Pinned(function, pin, calls)


def _pinning(name: str, pin: Pin) -> property:
    def store(owner: object, function: Callable[..., Any]) -> None:
        # It stays pinned in the object when the descriptor has gone.
        vars(owner)[name] = _pinned(function, pin, _taken())

    def fetch(owner: object) -> _Pinned:
        # What is not pinned yet was stored while routing was off.
        return _pinned(vars(owner)[name], pin, dict.fromkeys(state.KINDS, state.NONE))

    return property(fetch, store)


def _attributes() -> list[tuple[type, str]]:
    reentrant: Any = checkpoint.CheckpointFunction
    frame: Any = _torch_compat.CheckpointFrame
    if (
        frame is None
        or "recompute_fn" not in frame.__init__.__code__.co_names
        or "run_function" not in reentrant.forward.__code__.co_names
    ):
        raise RuntimeError(
            f"a patch cannot follow the activation checkpoints of PyTorch {torch.__version__}. "
            "Call torch_vidrial's own functions in the model instead."
        )
    return [(frame, "recompute_fn"), (_torch_compat.ReentrantCheckpointNode, "run_function")]


@contextlib.contextmanager
def followed(pin: Pin) -> Iterator[None]:
    """Is to be held exactly while any names are bound. `pin` surrounds each recomputation."""
    reentrant: Any = checkpoint.CheckpointFunction

    def apply(cls: Any, function: Callable[..., Any], *rest: Any) -> Any:
        # Its forward is pinned too, or it would be taken for a checkpoint that we cannot follow.
        return super(reentrant, cls).apply(_Pinned(function, pin, _taken()), *rest)

    with contextlib.ExitStack() as undo:
        for owner, name in _attributes():
            setattr(owner, name, _pinning(name, pin))
            undo.callback(delattr, owner, name)
        if "apply" not in vars(reentrant):
            reentrant.apply = classmethod(apply)
            undo.callback(delattr, reentrant, "apply")
        yield
