"""Waiting for a library to be imported, so that programs which never use it pay nothing."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

VARIABLE = "GRAMLET_REGISTER"  # JSON: the `modules` to wait for, and the `options` of gramlet.register


class _Waiter:
    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self._name, self._then, self._is_asking = name, then, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and spec.loader:
            stock = spec.loader.exec_module

            def execute(module: ModuleType) -> None:
                stock(module)
                if module.__name__ == name and self in sys.meta_path:  # some loaders serve many modules
                    sys.meta_path.remove(self)
                    self._then(module)

            spec.loader.exec_module = execute  # type: ignore[method-assign]
        return spec


def after_import(name: str, then: Callable[[ModuleType], object]) -> None:
    """Call `then` with the module `name`, once: now, or as soon as it has been imported."""
    if module := sys.modules.get(name):
        then(module)
    else:
        sys.meta_path.insert(0, _Waiter(name, then))


def register_when_needed() -> None:
    request = json.loads(os.environ.get(VARIABLE, "{}"))

    def register(library: ModuleType) -> None:
        if importlib.util.find_spec("gramlet"):
            importlib.import_module("gramlet._serving.run").serve_for_run(library, request["options"])
        elif request.pop("modules", None):  # say it once
            print(f"gramlet: {sys.executable} has no gramlet, so it opens no attached model", file=sys.stderr)

    for name in list(request.get("modules", ())):
        after_import(name, register)
