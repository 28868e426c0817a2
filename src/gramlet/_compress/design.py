"""Decide how to encode each table. A token embedding or output head is fitted to its model and measured."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gramlet._attach.foreign import foreign_files
from gramlet._codecs.catalogue import MAX_BITS, WINDOW_BITS, Format
from gramlet._codecs.coding import MAX_EXACT_ROWS
from gramlet._compress.bits import RATES, fewest_bits
from gramlet._compress.choice import Choice, Chooser, basis_obstacle
from gramlet._compress.sensitivity.request import CannotRunError, Reader, ReaderRequest
from gramlet._errors import GramletError
from gramlet._families.discovery import readers_of
from gramlet._families.tokens import is_head, is_token_table
from gramlet._kernels import cpu
from gramlet._pack.cost import Cost
from gramlet._pack.manifest import Fit
from gramlet._sources.leaves import matrix_name
from gramlet._sources.matrix import Matrix
from gramlet._sources.sampling import take_sample
from gramlet._sources.tensors import Checkpoint
from gramlet._sources.weight_samples import sample_weights

if TYPE_CHECKING:
    from gramlet._compress.sensitivity.text import ModelRun


class Design(NamedTuple):
    choices: list[Choice]
    fit: Fit


def chooses_bits(checkpoint: Checkpoint, matrices: Sequence[Matrix], wanted: Format) -> bool:
    return not (wanted.bits or wanted.ladder) and any(is_token_table(checkpoint, m) for m in matrices)


def design_pack(
    checkpoint: Checkpoint, matrices: Sequence[Matrix], wanted: Format, request: ReaderRequest, threads: int
) -> Design:
    designer = _Designer(checkpoint, matrices, wanted, request, threads)
    try:
        run = request.run(checkpoint, matrices)
    except CannotRunError as error:
        return designer.without_model(str(error))
    return designer.with_model(run) if run else designer.without_model(None)


class _Designer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        matrices: Sequence[Matrix],
        wanted: Format,
        request: ReaderRequest,
        threads: int,
    ) -> None:
        self._checkpoint, self._matrices, self._wanted = checkpoint, matrices, wanted
        self._request, self._threads = request, threads
        self._tokens = [matrix for matrix in matrices if is_token_table(checkpoint, matrix)]
        self._chooses_bits = chooses_bits(checkpoint, matrices, wanted)
        self._notes: list[str] = []

    def without_model(self, reason: str | None) -> Design:
        """Design the pack without the model. If the model was needed, `reason` says why it cannot run."""
        choices = []
        for matrix in self._matrices:
            reader, wanted = self._request.reader(self._checkpoint, matrix, None), self._wanted
            if reason and matrix in self._tokens:
                note = (
                    f"{matrix.name} was not fitted to its model or measured, because the model cannot be "
                    f"run: {reason}."
                )
                if self._chooses_bits and is_head(self._checkpoint, matrix):
                    reader, wanted, remedy = self._safe_fallback(matrix)
                    note += f" The model's logits come from this table, so to be safe {remedy}."
                self._notes.append(note)
            choices.append(self._chooser(matrix, reader).choose(wanted))
        readers = [
            name
            for m in self._matrices
            if self._request.for_model
            for name in readers_of(self._checkpoint, m)
        ]
        return self._design(choices, readers, None)

    def _safe_fallback(self, matrix: Matrix) -> tuple[Reader, Format, str]:
        if self._wanted.basis is False:
            bits = max(WINDOW_BITS)
            return (
                Reader(),
                replace(self._wanted, bits=bits),
                f"it gets {bits} bits per value, which is the most without a basis",
            )
        if obstacle := basis_obstacle(matrix):  # so it has few rows
            return _all_exact(matrix), self._wanted, f"every row is kept exact, since it is {obstacle}"
        return Reader(), replace(self._wanted, bits=MAX_BITS), f"it gets {MAX_BITS} bits per value"

    def with_model(self, run: "ModelRun") -> Design:
        if self._request.max_kl and run.measure != "KL":
            raise GramletError(
                f"{self._checkpoint} outputs vectors and not probabilities, so --max-kl does not apply to it"
            )
        choosers: dict[str, Chooser] = {}
        unfit: list[Matrix] = []
        for matrix in self._matrices:
            reader = self._request.reader(self._checkpoint, matrix, run)
            if reader.metric and matrix in self._tokens and (obstacle := basis_obstacle(matrix)):
                self._notes.append(f"{matrix.name} is not fitted to its model, since it is {obstacle}.")
                reader, unfit = reader._replace(metric=None), [*unfit, matrix]
            choosers[matrix.name] = self._chooser(matrix, reader)
        measured = [matrix.name for matrix in self._tokens or self._matrices]
        tried: dict[float | None, dict[str, Choice]] = {}

        def cost_at(bits: float | None) -> Cost:
            tried[bits] = {name: choosers[name].choose(replace(self._wanted, bits=bits)) for name in measured}
            trial = {
                name: cpu.encoded_table(choice.coding, run.probes[name].values, self._threads)
                for name, choice in tried[bits].items()
            }
            return run.cost(trial, self._request.max_kl)

        bits = self._wanted.bits
        if not self._chooses_bits:
            cost = cost_at(bits)
        else:
            bits, cost = fewest_bits(
                cost_at, list(WINDOW_BITS) if unfit or self._wanted.basis is False else RATES
            )
            if cost.share_of_bound > 1 and unfit:
                self._notes.append(
                    f"{bits} bits per value were too few, so all rows of the tables without a basis are "
                    "kept exact."
                )
                choosers |= {matrix.name: self._chooser(matrix, _all_exact(matrix)) for matrix in unfit}
                cost = cost_at(bits)
            if cost.share_of_bound > 1 and (self._request.max_kl or self._wanted.basis is not False):
                raise GramletError(
                    f"even {bits:g} bits per value are too few. {cost.verdict()} To accept that, pass "
                    f"--bits {bits:g}"
                )
        choices = [
            tried[bits].get(name) or chooser.choose(self._wanted) for name, chooser in choosers.items()
        ]
        is_fitted = any(choice.reading for choice in choices)
        foreign = foreign_files(self._checkpoint)
        others = {matrix_name(name) for name, file in self._checkpoint.names.items() if file not in foreign}
        others -= {tensor.name for matrix in self._matrices for tensor in matrix.tensors}
        return self._design(choices, sorted(others) if is_fitted else [], cost)

    def _chooser(self, matrix: Matrix, reader: Reader) -> Chooser:
        return Chooser(matrix, take_sample(matrix), reader, self._threads)

    def _design(self, choices: list[Choice], weights: list[str], cost: Cost | None) -> Design:
        """`weights` names the model's weights that the tables were fitted to."""
        for note in self._notes:
            warnings.warn(note, stacklevel=2)
        texts = tuple(digest for text in self._request.text for digest in text.digests())
        return Design(
            choices, Fit(sample_weights(self._checkpoint, weights), texts, cost, tuple(self._notes))
        )


def _all_exact(matrix: Matrix) -> Reader:
    if matrix.rows > MAX_EXACT_ROWS:
        raise GramletError(
            f"cannot choose a safe number of bits for {matrix.name}, which is {basis_obstacle(matrix)}. "
            "Pass --bits"
        )
    return Reader(exact=np.arange(matrix.rows))
