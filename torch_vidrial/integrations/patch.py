"""`tv.patch_sdpa` and `tv.patch_conv`: decides when routing is on."""

import collections
import contextlib
import threading
from collections.abc import Iterator

from torch_vidrial.integrations import checkpointing, dropout_history, names, state
from torch_vidrial.ops.attention.params import check_precision


class _Switch:
    """Binds a kind's names under its patch or a report, and while a checkpoint recomputes."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders = collections.Counter[str]()
        self._aliases = collections.defaultdict[str, list[names.Alias]](list)
        self._undo: dict[str, contextlib.ExitStack] = {}
        self._shared = contextlib.ExitStack()  # open while any kind is bound

    def add(self, patch: "Patch") -> None:
        with self._lock:
            self._bind(patch.kind, find_aliases=True)
            state.patches[patch.kind][patch] = patch.calls

    def discard(self, patch: "Patch") -> None:
        with self._lock:
            state.patches[patch.kind].pop(patch, None)
            if not state.patches[state.SDPA]:
                dropout_history.forget()
            self._release(patch.kind)

    @contextlib.contextmanager
    def held(self, kind: str, bind: bool, find_aliases: bool = False) -> Iterator[None]:
        """Keeps the names bound, which by itself routes no call."""
        with self._lock:
            if bind:
                self._bind(kind, find_aliases)
            self._holders[kind] += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders[kind] -= 1
                self._release(kind)

    @contextlib.contextmanager
    def _pinned(self, taken: checkpointing.Calls) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for kind, calls in taken.items():
                undo.enter_context(self.held(kind, bind=calls != state.NONE))
                undo.enter_context(state.pinned(calls, kind))
            yield

    def _bind(self, kind: str, find_aliases: bool) -> None:
        if kind in self._undo:
            return
        if find_aliases:
            self._aliases[kind] = names.find_aliases(kind)
        with contextlib.ExitStack() as shared, contextlib.ExitStack() as undo:
            if not self._undo:
                shared.enter_context(checkpointing.followed(self._pinned))
                shared.enter_context(names.with_attributes())
            undo.enter_context(names.bound(kind, self._aliases[kind]))
            self._shared.push(shared.pop_all())
            self._undo[kind] = undo.pop_all()

    def _release(self, kind: str) -> None:
        if kind in self._undo and not state.patches[kind] and not self._holders[kind]:
            self._undo.pop(kind).close()
            if not self._undo:
                self._shared.close()


_switch = _Switch()


class Patch:
    """What `patch_sdpa` and `patch_conv` return. A `with` block removes it on exit."""

    def __init__(self, kind: str, calls: int = state.ALL) -> None:
        self.kind, self.calls = kind, calls
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    def remove(self) -> None:
        """Routing ends when every patch is removed, in any order. A second call does nothing."""
        _switch.discard(self)

    def __enter__(self) -> "Patch":
        if self not in state.patches[self.kind]:
            raise RuntimeError(
                f"this patch has been removed: call patch_{self.kind}() for a new one"
            )
        self._blocks.append(state.within_block(self.calls, self.kind))
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        if self._blocks:
            self._blocks.pop().__exit__(None, None, None)
        self.remove()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Lets a report see the calls that no patch takes."""
    with contextlib.ExitStack() as undo:
        for kind in state.KINDS:
            undo.enter_context(_switch.held(kind, bind=True, find_aliases=True))
        yield


def patch_sdpa(*, precision: str | None = None) -> Patch:
    """Routes the process's SDPA calls on CUDA tensors to ours, until the patch is removed.

    That includes `nn.MultiheadAttention` and compiled models. docs/integrations.md lists the calls
    that stay with PyTorch. The others get `precision`, as in `tv.attention`.
    """
    check_precision(precision)
    patch = Patch(state.SDPA, state.ALL_IN_FP8 if precision else state.ALL)
    _switch.add(patch)
    return patch


def patch_conv() -> Patch:
    """Routes the process's convolutions of CUDA tensors to ours, until the patch is removed.

    That is `F.conv1d`, `F.conv2d` and `F.conv3d`, and so `nn.Conv2d` and compiled models too.
    docs/integrations.md lists the calls that stay with PyTorch.
    """
    patch = Patch(state.CONV)
    _switch.add(patch)
    return patch
