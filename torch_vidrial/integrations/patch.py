"""`tv.patch_sdpa`: decides when routing is on."""

import contextlib
import threading
from collections.abc import Iterator

from torch_vidrial.integrations import checkpointing, routing


class _Switch:
    """Routing is on while a patch is held, unless a recomputing checkpoint says otherwise."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._patches: set[SdpaPatch] = set()
        self._pins: list[tuple[int, bool]] = []  # thread and state, the innermost last
        self._aliases: list[routing.Alias] = []
        self._undo: contextlib.ExitStack | None = None

    def add(self, patch: "SdpaPatch") -> None:
        with self._lock:
            if self._undo is None:
                self._aliases = routing.find_aliases()
            self._patches.add(patch)
            try:
                self._settle()
            except BaseException:
                self._patches.remove(patch)
                raise

    def discard(self, patch: "SdpaPatch") -> None:
        with self._lock:
            self._patches.discard(patch)
            self._settle()

    def holds(self, patch: "SdpaPatch") -> bool:
        return patch in self._patches

    @contextlib.contextmanager
    def _pinned(self, routed: bool) -> Iterator[None]:
        pin = threading.get_ident(), routed
        with self._lock:
            if any(thread != pin[0] and state != routed for thread, state in self._pins):
                raise RuntimeError(
                    "two threads are recomputing checkpoints at once, one made under patch_sdpa "
                    "and one not. Keep the patch on for both forwards, or for neither."
                )
            self._pins.append(pin)
        try:
            with self._lock:
                self._settle()
            yield
        finally:
            with self._lock:
                del self._pins[max(i for i, held in enumerate(self._pins) if held is pin)]
                self._settle()

    def _settle(self) -> None:
        wanted = self._pins[-1][1] if self._pins else bool(self._patches)
        if wanted and self._undo is None:
            with contextlib.ExitStack() as undo:
                undo.enter_context(checkpointing.followed(self._pinned))
                undo.enter_context(routing.routed(self._aliases))
                self._undo = undo.pop_all()
        elif not wanted and self._undo is not None:
            self._undo.close()
            self._undo = None


_switch = _Switch()


class SdpaPatch:
    """What `patch_sdpa` returns. As a context manager, it removes itself on exit."""

    def remove(self) -> None:
        """Routing ends when every patch is removed, in any order. A second call does nothing."""
        _switch.discard(self)

    def __enter__(self) -> "SdpaPatch":
        if not _switch.holds(self):
            raise RuntimeError("this patch has been removed: call patch_sdpa() for a new one")
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def patch_sdpa() -> SdpaPatch:
    """Routes the process's calls of PyTorch's SDPA to ours, from now until the patch is removed.

    That includes `nn.MultiheadAttention` and compiled models. docs/integrations.md has the limits.
    """
    patch = SdpaPatch()
    _switch.add(patch)
    return patch
