"""The metric of a table, measured by running its model on text.

It is the Fisher information of the model's own predictions: to second order, e H eᵀ is the KL that the error
e adds. An encoder predicts nothing, so there it is the change in the direction of each output.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gramlet._errors import GramletError
from gramlet._memory.tables import TableEmbedding
from gramlet._metrics.metric import Metric, normalised
from gramlet._models.head import TableHead
from gramlet._models.loading import load_tokenizer, load_with_tables
from gramlet._sources.matrix import Matrix
from gramlet._sources.tensors import Checkpoint
from gramlet._text.inputs import window_length
from gramlet._text.texts import Text
from gramlet._text.workloads import text_items

COUNTED_TOKENS = 2**20
MEASURED_TOKENS, WINDOW = 8192, 256
TOKENS_PER_COLUMN = 2  # at least, or the metric would miss whole directions
MAX_VALUES = 2**32  # of the tables, which are held in float32


class TextReader:
    """A model's tokenizer, and windows of text cut by it."""

    def __init__(self, checkpoint: Checkpoint, texts: Sequence[Text]) -> None:
        self._checkpoint, self._tokenizer = checkpoint, load_tokenizer(checkpoint)
        length = min(WINDOW, window_length(checkpoint, None, COUNTED_TOKENS))
        self._windows = [item.tokens for item in text_items(texts, self._tokenizer, length, COUNTED_TOKENS)]

    def counts(self, rows: int) -> np.ndarray:
        """Of each token. Those that open or close a prompt count once a window, whatever the text has."""
        counts = np.bincount(np.concatenate(self._windows), minlength=rows)[:rows]
        for role in ("bos", "eos", "cls", "sep"):
            if (token := getattr(self._tokenizer, f"{role}_token_id")) is not None and token < rows:
                counts[token] = max(counts[token], len(self._windows))
        return counts

    def metrics(self, tables: Sequence[Matrix], exact: Mapping[str, np.ndarray]) -> dict[str, Metric]:
        """The `exact` rows of each table will have no error, so it does not matter how they are read."""
        windows, widest = self._spread(), max(table.width // table.slices for table in tables)
        if (found := sum(map(len, windows))) < (
            needed := min(TOKENS_PER_COLUMN * widest, MEASURED_TOKENS // 2)
        ):
            raise GramletError(
                f"too little text: it has {found:,} tokens, and rows of {widest} need {needed:,}"
            )
        if sum(table.rows * table.width for table in tables) > MAX_VALUES:
            raise GramletError(f"--text holds the tables in memory, and takes at most {MAX_VALUES:,} values")
        probes = {table.name: _Probe(table, exact.get(table.name, np.empty(0, np.int64))) for table in tables}
        model = load_with_tables(self._checkpoint, probes, dtype="float32").requires_grad_(False)
        if getattr(model.config, "is_encoder_decoder", False):
            raise GramletError(f"--text measures decoders and encoders, and {self._checkpoint} has both")
        for probe in probes.values():
            probe.watch(model)
        chance = torch.Generator().manual_seed(0)
        with torch.inference_mode(False), torch.enable_grad():
            for window in windows:
                if (score := _score(model(torch.tensor([window])), chance)).requires_grad:
                    score.backward()
        return {name: probe.metric() for name, probe in probes.items()}

    def _spread(self) -> list[list[int]]:
        """Windows from all through the text, with about MEASURED_TOKENS in all."""
        count = len(self._windows)
        wanted = min(count, math.ceil(count * MEASURED_TOKENS / sum(map(len, self._windows))))
        return [self._windows[count * index // wanted] for index in range(wanted)]


def _score(output: Any, chance: torch.Generator) -> Tensor:
    """A random number whose gradient g by a row has the metric as the mean of gᵀg."""
    if (logits := getattr(output, "logits", None)) is None:
        directions = nn.functional.normalize(output.last_hidden_state, dim=-1)
        return (directions * torch.randn(directions.shape, generator=chance)).sum()
    if not (logits := logits.flatten(0, -2)).isfinite().all():
        raise GramletError("the metric is not finite: the model gave NaN or infinity on the text")
    drawn = torch.multinomial(logits.detach().softmax(dim=-1), 1, generator=chance)
    return nn.functional.cross_entropy(logits, drawn[:, 0], reduction="sum")


class _Probe:
    """A table's own rows, as a `Table` that notes how the model reads them."""

    def __init__(self, table: Matrix, exact: np.ndarray) -> None:
        self.rows, self.width, self._table = table.rows, table.width, table
        self._values = torch.tensor(table.read(0, table.rows))
        self._coded = torch.ones(table.rows).index_fill_(0, torch.from_numpy(exact), 0)
        self._starts, width = torch.tensor(table.head_starts), table.width // table.slices
        self._sums = torch.zeros(len(self._starts), table.slices, width, width, dtype=torch.float64)

    def metric(self) -> Metric:
        matrices = normalised(self._sums.numpy(), self._table.name, "the text")
        return Metric("text", self._table.head_starts, matrices)

    def lookup(self, ids: Tensor, out: Any = None) -> Tensor:
        return self._values[ids] if out is None else out.copy_(self._values[ids])

    def watch(self, model: nn.Module) -> None:
        in_heads = [module.rows for module in model.modules() if isinstance(module, TableHead)]
        for module in model.modules():
            if isinstance(module, TableHead) and module.rows.table is self:
                module.register_forward_hook(self._on_logits)
            elif isinstance(module, TableEmbedding) and module.table is self and module not in in_heads:
                module.register_forward_hook(self._on_rows)

    def _on_rows(self, embedding: nn.Module, arguments: tuple[Tensor], rows: Tensor) -> Tensor:
        rows = rows.detach().requires_grad_()
        rows.register_hook(partial(self._on_gradient, arguments[0].flatten()))
        return rows.clone()  # which the model may change in place

    def _on_gradient(self, ids: Tensor, gradient: Tensor) -> None:
        vectors = gradient.reshape(-1, self.width) * self._coded[ids, None]
        runs = torch.bucketize(ids.contiguous(), self._starts, right=True) - 1
        for run in runs.unique().tolist():
            self._add(run, vectors[runs == run])

    @torch.no_grad()
    def _on_logits(self, head: nn.Module, arguments: tuple[Tensor], logits: Tensor) -> None:
        """An error e in a row moves its logit by e·h, and the KL by p(1 − p)(e·h)² / 2."""
        hidden, odds = arguments[0].reshape(-1, self.width), logits.reshape(-1, self.rows).softmax(dim=-1)
        self._add(0, hidden * ((odds * (1 - odds)) @ self._coded).sqrt()[:, None])

    def _add(self, run: int, vectors: Tensor) -> None:
        slices = vectors.double().unflatten(1, (self._table.slices, -1))
        self._sums[run] += torch.einsum("tsi,tsj->sij", slices, slices)
