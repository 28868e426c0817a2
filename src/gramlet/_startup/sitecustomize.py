"""Python imports this as it starts. It hides any other sitecustomize, so it runs that too."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

importlib.import_module("gramlet_startup").register_when_needed()

_elsewhere = [path for path in sys.path if Path(path) != Path(__file__).parent]
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", _elsewhere)) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
