"""`tv.patch_sdpa`: decides when routing is on."""

import contextlib
import threading
from collections.abc import Iterator

from torch_vidrial.integrations import checkpointing, dropout_history, names, state


class _Switch:
    """The names are bound under a patch or a report, and while a patched checkpoint recomputes."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders = 0
        self._aliases: list[names.Alias] = []
        self._undo: contextlib.ExitStack | None = None

    def add(self, patch: "SdpaPatch") -> None:
        with self._lock:
            if self._undo is None:
                self._aliases = names.find_aliases()
            self._bind()
            state.patches.add(patch)

    def discard(self, patch: "SdpaPatch") -> None:
        with self._lock:
            state.patches.discard(patch)
            if not state.patches:
                dropout_history.forget()
            self._release()

    @contextlib.contextmanager
    def held(self, bind: bool, find_aliases: bool = False) -> Iterator[None]:
        """Keeps the names bound, which by itself routes no call."""
        with self._lock:
            if find_aliases and self._undo is None:
                self._aliases = names.find_aliases()
            if bind:
                self._bind()
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                self._release()

    @contextlib.contextmanager
    def _pinned(self, calls: int) -> Iterator[None]:
        with self.held(bind=calls != state.NONE), state.pinned(calls):
            yield

    def _bind(self) -> None:
        if self._undo is None:
            with contextlib.ExitStack() as undo:
                undo.enter_context(checkpointing.followed(self._pinned))
                undo.enter_context(names.bound(self._aliases))
                self._undo = undo.pop_all()

    def _release(self) -> None:
        if self._undo is not None and not state.patches and not self._holders:
            self._undo.close()
            self._undo = None


_switch = _Switch()


class SdpaPatch:
    """What `patch_sdpa` returns. As a context manager, it removes itself on exit."""

    def __init__(self) -> None:
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    def remove(self) -> None:
        """Routing ends when every patch is removed, in any order. A second call does nothing."""
        _switch.discard(self)

    def __enter__(self) -> "SdpaPatch":
        if self not in state.patches:
            raise RuntimeError("this patch has been removed: call patch_sdpa() for a new one")
        self._blocks.append(state.within_block())
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        if self._blocks:
            self._blocks.pop().__exit__(None, None, None)
        self.remove()


def watching() -> contextlib.AbstractContextManager[None]:
    """Lets a report see the calls of SDPA that no patch takes."""
    return _switch.held(bind=True, find_aliases=True)


def patch_sdpa() -> SdpaPatch:
    """Routes the process's SDPA calls on CUDA tensors to ours, until the patch is removed.

    That includes `nn.MultiheadAttention` and compiled models. docs/integrations.md lists the calls
    that stay with PyTorch.
    """
    patch = SdpaPatch()
    _switch.add(patch)
    return patch
