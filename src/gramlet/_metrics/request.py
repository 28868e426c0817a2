"""What `--for-model`, `--text` and `--exact-rows` ask for. Imports torch only for text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gramlet._arguments import require_extra, whole_number
from gramlet._codecs.coding import MAX_EXACT_ROWS
from gramlet._errors import GramletError
from gramlet._metrics.metric import Metric
from gramlet._metrics.tying import is_token_table
from gramlet._metrics.weights import weights_metric
from gramlet._sources.matrix import Matrix
from gramlet._sources.tensors import Checkpoint
from gramlet._text.passages import TEXT_FIELD
from gramlet._text.texts import Text


class Reader(NamedTuple):
    """What is known of how one table is read."""

    metric: Metric | None = None
    exact: np.ndarray | None = None  # rising ids of the rows to keep whole


@dataclass(frozen=True)
class ReaderRequest:
    for_model: bool = False
    text: Sequence[Text] = ()
    exact_rows: int | None = None
    basis: bool | None = None

    def __post_init__(self) -> None:
        if self.exact_rows is not None:
            whole_number(self.exact_rows, "exact_rows", 0, MAX_EXACT_ROWS)
        if self.for_model and self.text:
            raise GramletError("give --for-model or --text, not both: each says how the table is read")
        if self.exact_rows and not self.text:
            raise GramletError(
                "--exact-rows keeps the commonest tokens' rows, so it needs --text to count them"
            )
        if self.basis is False and (self.for_model or (self.text and not self.exact_rows)):
            raise GramletError("coding a table for its reader takes a basis: leave out --no-basis")

    def flags(self) -> list[str]:
        return [
            *["--for-model"] * self.for_model,
            *(word for text in self.text for word in ("--text", str(text))),
            *(word for t in self.text[:1] if t.field != TEXT_FIELD for word in ("--text-field", t.field)),
            *["--exact-rows", str(self.exact_rows)] * bool(self.exact_rows),
        ]

    def readers(self, checkpoint: Checkpoint, tables: Sequence[Matrix]) -> list[Reader]:
        if self.for_model:
            return [Reader(weights_metric(checkpoint, table)) for table in tables]
        if not self.text:
            return [Reader() for _ in tables]
        if checkpoint.gguf or not checkpoint.config:
            raise GramletError(
                f"--text runs the model in transformers, which needs a checkpoint folder, not {checkpoint}"
            )
        if self.exact_rows and (others := [t.name for t in tables if not is_token_table(checkpoint, t)]):
            raise GramletError(
                f"--exact-rows suits a table with a row for each token, and {others[0]} is none"
            )
        require_extra()
        from gramlet._metrics.text import TextReader

        reader = TextReader(checkpoint, self.text)
        exact = {
            table.name: self._commonest(reader.counts(table.rows)) for table in tables if self.exact_rows
        }
        metrics = {} if self.basis is False else reader.metrics(tables, exact)
        return [Reader(metrics.get(table.name), exact.get(table.name)) for table in tables]

    def _commonest(self, counts: np.ndarray) -> np.ndarray:
        wanted = self.exact_rows or 0
        if (seen := np.count_nonzero(counts)) < wanted:
            raise GramletError(f"too little text: it has {seen:,} distinct tokens, for {wanted:,} exact rows")
        return np.sort(np.argsort(-counts, kind="stable")[:wanted])
