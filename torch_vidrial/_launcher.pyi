import enum
from collections.abc import Callable
from typing import Any

import torch

class LaunchError(RuntimeError): ...

class Kind(enum.Enum):
    GLOBAL = ...
    INTEGERS = ...
    TMA = ...
    RAGGED_TMA = ...
    IM2COL = ...
    TILED = ...
    INTEGER = ...
    REAL = ...
    BOOLEAN = ...

class Parameter:
    def __init__(
        self,
        label: str,
        kind: Kind,
        offset: int,
        dtype: torch.dtype,
        narrow_dtype: torch.dtype,
        item_bytes: int,
        rank: int,
        vector: int,
        box_rows: int,
        box_cols: int,
        swizzle_bytes: int,
    ) -> None: ...

class Kernel:
    def __init__(
        self,
        name: str,
        cubin: bytes,
        threads: int,
        blocks_per_cluster: int,
        starts_early: bool,
        shared_bytes: int,
        argument_bytes: int,
        parameters: list[Parameter],
        emulate: Callable[..., None],
    ) -> None: ...
    def launch(
        self, device: int, stream: int, grid: tuple[int, ...], arguments: tuple[Any, ...]
    ) -> list[int]: ...
    def resident_clusters(self, device: int) -> int: ...

class Argument:
    def __init__(
        self, value: int, allocation: int, item_bytes: int, shape: list[int], strides: list[int]
    ) -> None: ...

class Launch:
    def __init__(
        self, kernel: Kernel, grid: list[int], arguments: list[Argument | None]
    ) -> None: ...

class Replay:
    def __init__(
        self,
        tape: list[tuple[int, int, int, float]],
        launches: list[Launch],
        allocations: list[tuple[list[int], list[int], torch.dtype]],
        allocate: Callable[..., torch.Tensor] | None,
        results: list[Argument | None],
        container: type | None,
        finish: Callable[[Any, Any], Any] | None,
    ) -> None: ...

class Replays:
    count: int
    def __init__(
        self,
        tensor_types: tuple[type, ...],
        current_device: Callable[[], int],
        stream_of: Callable[[int], int],
    ) -> None: ...
    def run(self, inputs: tuple[Any, ...], emulated: int, grad_mode: bool) -> Any: ...
    def add(
        self, inputs: tuple[Any, ...], emulated: int, grad_mode: bool, replay: Replay
    ) -> None: ...
    def clear(self) -> None: ...
