import enum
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
