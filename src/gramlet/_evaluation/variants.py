"""The variants of one model: its own tables, baselines, packs, and ladders at each level and budget."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from gramlet._memory.tables import Table, TableEmbedding
from gramlet._pack import table as packed
from gramlet._text.workloads import last_logits


class Switchboard:
    """Points every module that reads one of a model's tables at another table."""

    def __init__(self, model: Any, originals: Mapping[str, Table]) -> None:
        self.model, self._originals = model, originals
        embeddings = [module for module in model.modules() if isinstance(module, TableEmbedding)]
        self._readers = [
            (name, e) for name, table in originals.items() for e in embeddings if e.table is table
        ]

    def connect(self, tables: Mapping[str, Table]) -> None:
        """Tables that are not named are the model's own."""
        for name, embedding in self._readers:
            embedding.table, embedding.refiner = tables.get(name, self._originals[name]), None


@dataclass
class Variant:
    name: str
    kind: str  # original, baseline, or a pack's codec
    tables: Mapping[str, Any]
    bytes: int  # stored
    pack: str | None = None
    policy: str | None = None
    budget: float | None = None
    refine: Callable[[], None] | None = None
    calibrated_bits_read: float | None = None  # what the pack's stored thresholds would read here

    def __post_init__(self) -> None:
        self._reads = np.zeros(3)  # lookups, their code bits per value, their bytes

    def logits(self, switchboard: Switchboard, tokens: Tensor, count: int) -> Tensor:
        switchboard.connect(self.tables)
        if self.refine:
            self.refine()
        self._take_counters()  # left by another variant on the same tables
        logits = last_logits(switchboard.model, tokens, count)
        self._reads += self._take_counters()
        return logits

    def _take_counters(self) -> np.ndarray:
        taken = [table.counters(reset=True) for table in self.tables.values() if hasattr(table, "counters")]
        return sum(
            (np.array([c["lookups"], c["lookups"] * c["bits_read"], c["bytes_read"]]) for c in taken),
            np.zeros(3),
        )

    def describe(self) -> dict[str, Any]:
        lookups, bits, read_bytes = self._reads.tolist()
        return {
            "name": self.name,
            "kind": self.kind,
            "pack": self.pack,
            "policy": self.policy,
            "budget": self.budget,
            "bytes": self.bytes,
            "bits_read": bits / lookups if lookups else None,
            "calibrated_bits_read": self.calibrated_bits_read,
            "bytes_per_lookup": read_bytes / lookups if lookups else None,
        }


class AtLevel:
    """A ladder read to one depth throughout."""

    def __init__(self, table: packed.Table, level: int) -> None:
        self.rows, self.width, self.counters = table.rows, table.width, table.counters
        self._table, self._level = table, level

    def lookup(self, ids: Any, out: Any = None) -> Any:
        return self._table.lookup(ids, out, level=self._level)
