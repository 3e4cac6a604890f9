"""The launches of one call, and the memory that they use, for replay.py."""

import operator
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import _launcher, jit
from torch_vidrial.tuning.call import Call, span_of, tensors_in

_ALIGNMENT = 512  # as that of PyTorch's allocator


class Recording:
    def __init__(self, inputs: tuple[Any, ...]) -> None:
        self._inputs = tensors_in(inputs)
        self._blanks: list[Tensor] = []  # kept alive, so that no address serves twice
        self._launches: list[_launcher.Launch] = []
        self._spoiled = False

    def spoil(self) -> None:
        self._spoiled = True

    def note(
        self, call: Call[Any], launcher: jit.Launcher, device: int, grid: tuple[int, ...]
    ) -> None:
        if self._spoiled:
            return
        written = (x for x, writes in zip(call.arguments, launcher.writable, strict=True) if writes)
        # Results come first, for an argument may be a view of one.
        for tensor in tensors_in([*tensors_in(call.result), *written]):
            if self._source(tensor) is None and tensor.storage_offset() == 0:
                self._blanks.append(tensor)
        sources = [self._source(x) if isinstance(x, Tensor) else -1 for x in call.arguments]
        known = [source for source in sources if source is not None]
        if known != sources or device != self._inputs[0].get_device():
            return self.spoil()
        self._launches.append(
            _launcher.Launch(launcher.kernel, device, grid, call.arguments, known)
        )

    def _source(self, tensor: Tensor) -> int | None:
        address = tensor.data_ptr()
        memory = enumerate([*self._inputs, *self._blanks])
        return next((number for number, x in memory if x.data_ptr() == address), None)

    def replay_for(self, result: Any) -> _launcher.Replay | None:
        results = result if isinstance(result, list | tuple) else [result]
        numbers = {id(x): number for number, x in enumerate(results)}
        filled = sum(id(blank) in numbers for blank in self._blanks)
        if self._spoiled or not self._launches or filled != len(results):
            return None
        if any(x.untyped_storage().nbytes() != span_of(x) * x.element_size() for x in results):
            return None  # a replay would not allocate the padding after its last element
        allocations = [(tuple(x.shape), x.stride(), x.dtype) for x in results]
        # The other blanks share one allocation, for each takes the host a microsecond or two.
        places, scratch_bytes = [], 0
        for blank in self._blanks:
            if id(blank) in numbers:
                places.append((numbers[id(blank)], 0))
            else:
                places.append((len(results), scratch_bytes))
                scratch_bytes += -(-blank.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
        if len(self._blanks) > filled:
            allocations.append(((scratch_bytes,), (1,), torch.uint8))
        collect = type(result) if results is result else operator.itemgetter(0)
        return _launcher.Replay(allocations, places, self._launches, len(results), collect)
