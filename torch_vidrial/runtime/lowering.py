"""From a function's trace to the Replay of csrc/launcher/replays.h."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vidrial import _launcher, _torch_compat, jit
from torch_vidrial.runtime.trace import NotRepeatable, Trace
from torch_vidrial.runtime.traced_tensor import Allocation, TracedTensor

Finish = Callable[[Any, Any], Any] | None  # from the inputs and the result to what is returned

_ALIGNMENT = 512  # as that of PyTorch's allocator


def replay_of(function: Callable[[Any], Any], inputs: Any, finish: Finish) -> _launcher.Replay:
    """A plan that fails on symbols, as by hashing a size, is traced at its exact sizes instead."""
    for any_sizes in (True, False):
        trace = Trace(inputs, any_sizes)
        try:
            with trace:
                return _lowered(trace, function(trace.inputs), finish)
        except NotRepeatable:
            break
        except jit.CompileError:
            raise
        except Exception:  # if the call is at fault, its plan in Python raises this again
            continue
    # With no launch, it sends every call that passes the guards so far to Python.
    return _launcher.Replay(list(trace.tape.instructions), [], [], None, [], None, None)


def _lowered(trace: Trace, result: Any, finish: Finish) -> _launcher.Replay:
    if result is None:  # which from the launcher means that nothing was launched
        raise NotRepeatable("no result")
    container = type(result) if type(result) in (list, tuple) else None
    returned = list(result) if container else [result]
    if trace.last_calls:
        returned += [x for call in trace.last_calls for x in call[2:]]
        calls = [call[:2] for call in trace.last_calls]
        container, finish = list, functools.partial(_after_calls, calls, container, finish)
    results = [x for x in returned if x is not None]
    for x in results:
        if not (isinstance(x, TracedTensor) and x.allocation and x.dtype == x.allocation.dtype):
            raise NotRepeatable("a result")
    allocations = list({id(x.allocation): x.allocation for x in results}.values())
    starts = {id(allocation): (number, 0) for number, allocation in enumerate(allocations)}
    # All others share one allocation, for each takes the host a microsecond or two.
    scratch: Any = 0
    for x in (x for _, _, arguments in trace.launches for x in arguments):
        if isinstance(x, TracedTensor) and (own := x.allocation) and id(own) not in starts:
            starts[id(own)] = len(allocations), scratch
            last = sum((n - 1) * step for n, step in zip(own.shape, own.strides, strict=True))
            scratch += (torch.sym_max(last, 0) * own.dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT
    if len(starts) > len(allocations):
        allocations.append(Allocation((scratch,), (1,), torch.uint8))

    def places(numbers: Sequence[Any]) -> list[int]:
        return list(map(trace.tape.place_of, numbers))

    def argument(x: Any, is_result: bool = False) -> _launcher.Argument | None:
        if not isinstance(x, TracedTensor):
            return x if x is None else _launcher.Argument(trace.tape.place_of(x), 0, 0, [], [])
        (number, start), item = starts.get(id(x.allocation), (-1, 0)), x.element_size()
        value = trace.tape.place_of(x.start // item if is_result else start + x.start)
        whole = is_result and x.allocation and x.shape is x.allocation.shape
        return _launcher.Argument(
            -1 if whole else value, number, item, places(x.shape), places(x.strides)
        )

    launches = [
        _launcher.Launch(launcher.kernel, places(grid), list(map(argument, arguments)))
        for launcher, grid, arguments in trace.launches
    ]
    layouts = [(places(x.shape), places(x.strides), x.dtype) for x in allocations]
    returned = [argument(x, is_result=True) for x in returned]
    on_cuda, tape = trace.device.type == "cuda", list(trace.tape.instructions)
    allocate = _torch_compat.empty_strided_cuda if on_cuda else _torch_compat.empty_strided_cpu
    return _launcher.Replay(tape, launches, layouts, allocate, returned, container, finish)


def _after_calls(calls: Any, container: Any, finish: Finish, inputs: Any, made: list[Any]) -> Any:
    """The results are followed by each call's input and output."""
    count = len(made) - 2 * len(calls)
    for (function, numbers), x, out in zip(
        calls, made[count::2], made[count + 1 :: 2], strict=True
    ):
        function(x, *numbers, out=out)
    result = container(made[:count]) if container else made[0]
    return finish(inputs, result) if finish else result
