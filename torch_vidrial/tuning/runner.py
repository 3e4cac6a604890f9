"""One compiled config, ready to launch calls."""

from typing import Any

from torch_vidrial import jit
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.recording import Recording


class Runner:
    def __init__(self, binary: jit.Binary, tuning: Any, gpu: jit.Target) -> None:
        self._launcher = jit.Launcher(binary)
        self._tuning, self._gpu = tuning, gpu

    def __call__(self, call: Call[Any], device: int, recording: Recording | None = None) -> Any:
        grid = call.grid(self._tuning, self._gpu)
        grid = (grid, 1, 1) if isinstance(grid, int) else (*grid, *(1,) * (3 - len(grid)))
        direct = all(grid) and self._launcher(device, grid, call.arguments)
        if recording and direct:
            recording.note(call, self._launcher, device, grid)
        elif recording:
            recording.spoil()
        return call.result
