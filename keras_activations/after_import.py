"""Importing one module as soon as another has been imported, without importing that one."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(trigger: str, follower: str) -> None:
    if sys.modules.get(trigger) is not None:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Finder(trigger, follower))


class _Finder:
    def __init__(self, trigger: str, follower: str) -> None:
        self._trigger, self._follower = trigger, follower
        self._asking_others = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._trigger or self._asking_others:
            return None
        self._asking_others = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking_others = False
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_then_follow(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    importlib.import_module(self._follower)

            loader.exec_module = execute_then_follow
        return spec
