"""Train, compress and serve the n-gram memory tables of language models.

The names in `__all__` are the whole public interface; modules that begin with an underscore may change.
"""

from importlib.metadata import version

from gramlet._checkpoints.xgram.config import XGramConfig
from gramlet._convert.attach import attach
from gramlet._convert.compress import compress
from gramlet._convert.decompress import decompress
from gramlet._convert.plan import plan
from gramlet._engines.adapter import add_memory
from gramlet._engines.loading import load_model
from gramlet._errors import GramletError
from gramlet._jobs.calibrate import calibrate
from gramlet._jobs.evaluate import evaluate
from gramlet._jobs.train import train
from gramlet._kernels.cpu import isa
from gramlet._pack.pack import Pack, inspect, verify
from gramlet._pack.pack import open_pack as open
from gramlet._pack.table import Table

__version__ = version("gramlet")
__all__ = [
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
    "train",
    "verify",
]
