"""Our ops on DTensors. Importing DTensor is slow, so the rules wait until someone else has."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from torch_vidrial.integrations.dtensor.rules import RULES
from torch_vidrial.tuning import registration

_MODULE = "torch.distributed.tensor"


def _run(op: torch._ops.OpOverload, *inputs: Any) -> Any:
    from torch_vidrial.integrations.dtensor import execution

    return execution.run(op, inputs)


def _register(module: ModuleType) -> None:
    for op in RULES:
        registration.hand_over(op, module.DTensor, _run)


class _OnImport:
    """Leaves the import to Python's own finders, and registers the rules once it is done."""

    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _MODULE and self in sys.meta_path:
                sys.meta_path.remove(self)
                _register(module)

        spec.loader.exec_module = execute_and_register
        return spec


def install() -> None:
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _OnImport())
