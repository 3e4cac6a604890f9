"""Registering with a part of PyTorch that is slow to import, once someone else has imported it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _OnImport:
    """Leaves the import to Python's own finders, and registers once it is done."""

    def __init__(self, name: str) -> None:
        self._name, self._searching = name, False
        self.waiting: list[Callable[[ModuleType], None]] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name and self in sys.meta_path:
                sys.meta_path.remove(self)
                for register in _finders.pop(self._name).waiting:
                    register(module)

        spec.loader.exec_module = execute_and_register
        return spec


_finders: dict[str, _OnImport] = {}


def when_imported(name: str, register: Callable[[ModuleType], None]) -> None:
    if name in sys.modules and name not in _finders:
        return register(sys.modules[name])
    if name not in _finders:
        sys.meta_path.insert(0, _finders.setdefault(name, _OnImport(name)))
    _finders[name].waiting.append(register)
