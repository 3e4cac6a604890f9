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
        starts_early: bool,
        shared_bytes: int,
        argument_bytes: int,
        parameters: list[Parameter],
    ) -> None: ...
    def launch(
        self, device: int, stream: int, grid: tuple[int, ...], arguments: tuple[Any, ...]
    ) -> list[int]: ...
    def pack_for_emulator(self, arguments: tuple[Any, ...]) -> tuple[list[int], bytes]: ...

class Launch:
    def __init__(
        self,
        kernel: Kernel,
        device: int,
        grid: tuple[int, ...],
        arguments: tuple[Any, ...],
        sources: list[int],
    ) -> None: ...

class Replay:
    def __init__(
        self,
        allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]],
        blanks: list[tuple[int, int]],
        launches: list[Launch],
        results: int,
        collect: Callable[[list[torch.Tensor]], Any],
    ) -> None: ...

class Replays:
    def __init__(
        self,
        tensor_types: tuple[type, ...],
        current_device: Callable[[], int],
        stream_of: Callable[[int], int],
        allocate: Callable[..., torch.Tensor],
    ) -> None: ...
    def run(self, inputs: tuple[Any, ...]) -> Any: ...
    def add(self, inputs: tuple[Any, ...], replay: Replay | None) -> None: ...
    def clear(self) -> None: ...
