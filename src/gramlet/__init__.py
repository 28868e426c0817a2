"""Train, compress and serve the n-gram memory tables of language models.

The names in `__all__` are the whole public interface; modules that begin with an underscore may change.
"""

from importlib.metadata import version

from gramlet._adapters import add_memory
from gramlet._adapters.config import EngramConfig
from gramlet._attach.attach import attach
from gramlet._compress.compress import compress
from gramlet._compress.decompress import decompress
from gramlet._errors import GramletError
from gramlet._evaluation.evaluate import evaluate
from gramlet._families.xgram.config import XGramConfig
from gramlet._gaterq.calibrate import calibrate
from gramlet._kernels.cpu import isa
from gramlet._load import load_model
from gramlet._open import inspect, verify
from gramlet._open import open_tables as open
from gramlet._pack.pack import Pack
from gramlet._pack.table import Table
from gramlet._plan.plan import plan
from gramlet._serving.run import register, run
from gramlet._training.train import train

__version__ = version("gramlet")
__all__ = [
    "EngramConfig",
    "GramletError",
    "Pack",
    "Table",
    "XGramConfig",
    "add_memory",
    "attach",
    "calibrate",
    "compress",
    "decompress",
    "evaluate",
    "inspect",
    "isa",
    "load_model",
    "open",
    "plan",
    "register",
    "run",
    "train",
    "verify",
]
