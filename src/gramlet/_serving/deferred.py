"""Hooking an engine's model loader without importing it. Most of an engine's processes never do."""

import pkgutil
from collections.abc import Callable
from typing import Any

from gramlet._seams import Library, wrap
from gramlet._startup.gramlet_startup import after_import


def wrap_once_imported(engine: Library, seam: str, around: Callable[..., Any]) -> None:
    module, _, path = seam.partition(":")
    owner, _, name = path.rpartition(".")

    def hook(_: object) -> None:
        try:
            wrap(pkgutil.resolve_name(f"{module}:{owner}"), name, around)
        except AttributeError:  # it would fail the import, even for a model that has no pack
            engine.log.exception("gramlet cannot hook into this %s, which will load no pack", engine.package)

    after_import(module, hook)
