"""What the patch binds to the name of one of PyTorch's functions.

A `__torch_function__` is given PyTorch's function, and knows it by comparing it with a reference of
its own. That must not fail because the reference has become a stand-in.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any


class StandIn:
    """Has the original's name, and finds the original's entry in a table."""

    def __init__(self, original: Callable[..., Any], run: Callable[..., Any]) -> None:
        self.original, self.run = original, run
        self.__name__, self.__doc__ = original.__name__, original.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.__name__,)


def _named(name: str) -> StandIn:
    from torch_vidrial.integrations import names  # which imports this module

    return names.STAND_INS[name]


class _Thread(threading.local):
    hidden = False  # whether torch.nn.functional shows the originals


this_thread = _Thread()


def withdraw_from(handlers: Iterable[Any]) -> None:
    """Puts the originals back wherever these modes and tensors keep a stand-in at hand."""
    for handler in handlers:
        method = handler.__torch_function__
        for owner in handler, type(handler):
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if type(value) is StandIn:
                    setattr(owner, name, value.original)
        for name, value in list(getattr(method, "__globals__", {}).items()):
            if type(value) is StandIn:
                method.__globals__[name] = value.original
        for cell in getattr(method, "__closure__", None) or ():
            try:
                if type(cell.cell_contents) is StandIn:
                    cell.cell_contents = cell.cell_contents.original
            except ValueError:  # its variable has no value yet
                continue
