"""A sweep's progress bar."""

from typing import Any

from tqdm import tqdm

from torch_vidrial.tuning.sweep import Watcher


class ProgressBar(Watcher):
    def __init__(self, title: str, shown: bool | None = True) -> None:
        """`shown=None` draws the bar only on a terminal."""
        hidden = None if shown is None else not shown
        self._bar = tqdm(desc=f"tuning {title}", unit="config", leave=False, disable=hidden)

    def planned(self, configs: int) -> None:
        self._bar.reset(total=configs)

    def checked(self) -> None:
        self._bar.update()

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *error: Any) -> None:
        self._bar.close()
