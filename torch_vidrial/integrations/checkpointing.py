"""Makes `torch.utils.checkpoint` recompute a block with the attention of its forward.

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

Pin = Callable[[bool], contextlib.AbstractContextManager[None]]


@dataclass
class _Pinned:
    function: Callable[..., Any]
    pin: Pin
    routed: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.pin(self.routed):
            return self.function(*args, **kwargs)


def _pinning(name: str, pin: Pin) -> property:
    def store(owner: object, function: Callable[..., Any]) -> None:
        # It stays pinned in the object when the descriptor has gone.
        vars(owner)[name] = _Pinned(function, pin, routed=True)

    def fetch(owner: object) -> _Pinned:
        # What is not pinned yet was stored while routing was off.
        function = vars(owner)[name]
        return function if isinstance(function, _Pinned) else _Pinned(function, pin, routed=False)

    return property(fetch, store)


def _attributes() -> list[tuple[type, str]]:
    reentrant: Any = checkpoint.CheckpointFunction
    frame: Any = getattr(checkpoint, "_CheckpointFrame", None)
    if (
        frame is None
        or "recompute_fn" not in frame.__init__.__code__.co_names
        or "run_function" not in reentrant.forward.__code__.co_names
    ):
        raise RuntimeError(
            f"patch_sdpa cannot follow the activation checkpoints of PyTorch {torch.__version__}. "
            "Call torch_vidrial.scaled_dot_product_attention in the model instead."
        )
    return [(frame, "recompute_fn"), (reentrant._backward_cls, "run_function")]


@contextlib.contextmanager
def followed(pin: Pin) -> Iterator[None]:
    """Is to be held exactly while routing is on. `pin(routed)` surrounds each recomputation."""
    with contextlib.ExitStack() as undo:
        for owner, name in _attributes():
            setattr(owner, name, _pinning(name, pin))
            undo.callback(delattr, owner, name)
        yield
