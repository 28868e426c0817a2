"""Compress a source's tables into a pack, one block at a time."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gramlet._cards.card import card_files
from gramlet._cards.credit import credit_of
from gramlet._cards.kinds import pack_card
from gramlet._codecs.basis import MAX_BASIS_WIDTH
from gramlet._codecs.catalogue import DEFAULT_BITS, Format
from gramlet._codecs.program import GAIN_BYTES, MAX_WIDTH, MIN_WIDTH
from gramlet._compress.blocks import encode_tables
from gramlet._compress.choice import Choice, Chooser, exact_rows_of, require_usable
from gramlet._compress.design import chooses_bits, design_pack
from gramlet._compress.drafts import Draft, draft_table, dump_draft, read_draft
from gramlet._compress.outliers import TooManyOutliersError
from gramlet._compress.sensitivity.request import Reader, ReaderRequest
from gramlet._errors import OVERWRITE, GramletError
from gramlet._families.discovery import find_tables
from gramlet._families.tokens import is_token_table
from gramlet._kernels import cpu
from gramlet._pack import manifest, writer
from gramlet._pack.manifest import Fit, Manifest
from gramlet._pack.pack import Pack
from gramlet._pack.side_files import dump_side_files, side_name
from gramlet._sources import memory
from gramlet._sources.matrix import Matrix
from gramlet._sources.rounding import warn_if_coarse
from gramlet._sources.sampling import take_sample
from gramlet._sources.stores import TouchedError, stamp_of
from gramlet._sources.tensors import Checkpoint
from gramlet._text.texts import TextSource, open_texts
from gramlet._transaction import Earlier, Transaction, visible_files
from gramlet._util import system
from gramlet._util.arguments import Location, path_of, refuse_unused
from gramlet._util.files import require_space
from gramlet._util.progress import Progress

RESTARTS = 3


def compress(
    source: Location | Any,
    out: Location,
    *,
    bits: float | None = None,
    max_kl: float | None = None,
    ladder: int | None = None,
    signs: bool = False,
    effort: str = "default",
    basis: bool | None = None,
    for_model: bool = False,
    text: TextSource | None = None,
    text_field: str | None = None,
    exact_rows: int | None = None,
    tensor: str | Sequence[str] | None = None,
    threads: int | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Pack:
    """Compress the tables of `source` into the folder `out`, and return the pack.

    By default, this compresses the model's n-gram or per-layer tables. If the model has none, it compresses
    the token embedding. For a token embedding or output head, gramlet runs the model on calibration text,
    fits the pack to it, and records the KL divergence in the pack.

    If the call is interrupted, repeat it to resume; the result has the same bytes. If the pack is already
    complete, the call only opens it.

    Args:
        source: A checkpoint folder, a .safetensors, .gguf or .npy file, or a Hub id. It can also be an array,
            a tensor, an `nn.Embedding`, an `nn.EmbeddingBag`, or a memory from `gramlet.nn`.
        out: The folder to write the pack to.
        bits: The mean number of bits per value, from 1 to 6. A fraction, or a number above 4, needs a basis.
            By default, a token embedding or output head gets the fewest bits that meet `max_kl`, and any
            other table gets 2.
        max_kl: The largest KL divergence to accept for a token embedding or output head. The default is the
            KL of Q4_0, but at most 0.1.
        ladder: The number of 1-bit levels to store, from 1 to 4. A lookup can then read any number of them.
            This replaces `bits`.
        signs: Whether to store plain signs in each level of the ladder, as a baseline.
        effort: How hard the encoder searches: "fast", "default" or "best". More effort takes more time and
            gives less error at the same size.
        basis: Whether to encode the rows in a basis, which gives more bits to the directions that matter
            more. By default, a token embedding or output head gets one, and another table gets one if it
            lowers the error by 10%. False also turns off the fit to the model and the automatic exact rows.
        for_model: Whether to fit an n-gram table's basis to the weights that read the table.
        text: Calibration text to use in addition to the built-in text, in any form that `train` accepts.
        text_field: The column or key that holds the text. The default is "text".
        exact_rows: The number of rows to keep exact, starting with the most frequent tokens. The default is
            as many as are worth their space.
        tensor: The names or patterns of the matrices to compress, instead of the tables that gramlet finds.
            For a matrix in memory, this is the name to give it, and the default is "weight".
        threads: The number of threads to encode with. The default is one per core.
        revision: The branch, tag or commit to read from the Hub.
        overwrite: Whether to replace the pack in `out`, once the new one is complete.
        progress: A function that is called with the number of rows done and the total.
    """
    wanted, request = (
        Format(bits, ladder, signs, effort, basis),
        ReaderRequest(for_model, open_texts(text, text_field), exact_rows, basis, max_kl),
    )
    if max_kl is not None and (bits or ladder):
        raise GramletError("max_kl chooses the number of bits, so it cannot be combined with bits or ladder")
    if signs and request.flags():
        raise GramletError(f"--signs cannot be combined with {request.flags()[0]}")
    refuse_unused("on sign codes", effort=signs and effort != "default")
    cpu.isa()
    encoders, folder = cpu.thread_count(threads), path_of(out)

    def attempt() -> Pack:
        checkpoint = open_source(source, tensor, revision)
        matrices = source_tables(checkpoint, tensor, not wanted.is_plain)
        inputs = [*checkpoint.paths, *(file for own in request.text for file in own.files)]
        with Transaction(folder, inputs=inputs) as transaction:
            _Job(checkpoint, matrices, wanted, request, transaction).run(overwrite, encoders, progress)
        pack = Pack(folder, threads)
        warn_if_coarse(pack.manifest.tables)
        return pack

    for _ in range(RESTARTS):
        # perhaps only a chmod: the next attempt keeps the blocks that still match
        with suppress(TouchedError):
            return attempt()
    return attempt()


class _Job:
    def __init__(
        self,
        checkpoint: Checkpoint,
        matrices: list[Matrix],
        wanted: Format,
        request: ReaderRequest,
        transaction: Transaction,
    ) -> None:
        self._checkpoint, self._matrices, self._wanted, self._request = checkpoint, matrices, wanted, request
        self._transaction, self._settings = transaction, _settings(checkpoint, matrices, wanted, request)
        self._versions = _versions(checkpoint, matrices, request)

    def run(self, overwrite: bool, threads: int, progress: Progress | None) -> None:
        transaction, store = self._transaction, self._checkpoint.store
        # Two sources may differ in a few rows and still have the same size and time.
        stamp = stamp_of(store, {tensor.file for matrix in self._matrices for tensor in matrix.tensors})
        job = store.location, [m.origin for m in self._matrices], self._settings, self._versions, stamp
        if transaction.is_done(job) and not overwrite:
            return
        writer.adopt_unfinished(transaction)
        earlier, credit = self._check_output(overwrite), credit_of(self._checkpoint)
        drafts, fit = self._drafts(overwrite, threads)
        while True:
            try:
                pack_card(self._write(drafts, fit, threads, progress), credit).write(transaction)
                return transaction.commit(manifest.MANIFEST, earlier, job)
            except TooManyOutliersError as error:
                warnings.warn(f"{error}, so encoding starts again without a basis", stacklevel=2)
                index = [matrix.name for matrix in self._matrices].index(error.table)
                drafts[index] = _draft(index, self._matrices[index], self._wanted, None)

    def _check_output(self, overwrite: bool) -> Earlier:
        """Check the folder and the free space before the long work begins."""
        transaction, folder = self._transaction, self._transaction.folder
        earlier = Earlier([*writer.pack_files(folder), *card_files(folder)])
        if manifest.MANIFEST in earlier.outdated and not overwrite:
            raise GramletError(f"the folder {folder} already holds a pack: {OVERWRITE} to replace it")
        if not (overwrite or transaction.job) and (others := visible_files(folder)):
            raise GramletError(f"{folder} already holds {others[0]}: name a new folder, or {OVERWRITE}")
        transaction.check([manifest.MANIFEST], earlier)
        begun = sum(system.bytes_on_disk(path.stat()) for path in transaction.draft.glob("*.safetensors"))
        require_space(folder, sum(record_bytes(matrix, self._wanted) for matrix in self._matrices) - begun)
        return earlier

    def _drafts(self, overwrite: bool, threads: int) -> tuple[list[Draft], Fit]:
        """Design the tables, or reuse the drafts of an interrupted run of the same job."""
        transaction, matrices, wanted = self._transaction, self._matrices, self._wanted
        try:
            if (begun := writer.unfinished_tables(transaction, self._settings, self._versions)) is not None:
                drafts, fit = _resumed_drafts(transaction.scratch, matrices, wanted)
                if [draft.entry.id for draft in drafts] == begun and len(begun) == len(matrices):
                    return drafts, fit
                raise writer.OtherJobError(transaction)
        except writer.OtherJobError:
            if not overwrite:
                raise
        choices, fit = design_pack(self._checkpoint, matrices, wanted, self._request, threads)
        return [_draft(index, matrices[index], wanted, choice) for index, choice in enumerate(choices)], fit

    def _write(self, drafts: list[Draft], fit: Fit, threads: int, progress: Progress | None) -> Manifest:
        store, entries = self._checkpoint.store, tuple(draft.entry for draft in drafts)
        if not fit.cost:  # a KL divergence that was measured says more than the error
            for entry, choice in drafts:
                require_usable(entry.name, choice.error)
        fits = {side_name(index, "fit"): dump_draft(draft, fit) for index, draft in enumerate(drafts)}
        whole = Manifest(store.location, store.revision, entries, fit)
        pack = writer.PackWriter(self._transaction, whole, self._settings, self._versions, fits)
        self._transaction.is_resumable = bool(fit.cost)  # the fit took minutes, so keep it
        for entry, choice in drafts:
            for file, data in dump_side_files(entry, choice.coding).items():
                pack.write_file(file, data)
        is_asked = self._wanted.needs_basis or fit.notes  # as opposed to chosen by a trial
        replaceable = [e.name for e in entries if e.basis and not (e.basis.reading or is_asked)]
        encode_tables(pack, self._matrices, drafts, replaceable, threads, progress)
        if _versions(self._checkpoint, self._matrices, self._request) != self._versions:
            raise GramletError(f"{self._checkpoint} changed while it was being compressed")
        finished = pack.finish()
        if not (fit.cost or self._wanted.is_plain):
            self._check_errors(finished)
        return finished

    def _check_errors(self, finished: Manifest) -> None:
        """Check the measured errors, because a sample can miss the rows that compress badly."""
        try:
            for entry in finished.tables:
                if not (entry.basis and entry.basis.reading):  # which trades this error for the model's
                    require_usable(entry.name, entry.errors[0])
        except GramletError:
            self._transaction.abandon()  # so that a job with more bits can have the folder
            raise


def _settings(checkpoint: Checkpoint, matrices: list[Matrix], wanted: Format, request: ReaderRequest) -> str:
    """The command-line flags that describe this job."""
    format = str(wanted)
    if chooses_bits(checkpoint, matrices, wanted):
        format = format.removeprefix(f"--bits {DEFAULT_BITS} ")
    return " ".join([format, *request.flags()])


def open_source(
    source: Location | Any, tensor: str | Sequence[str] | None, revision: str | None
) -> Checkpoint:
    if isinstance(source, str | os.PathLike):
        return Checkpoint(source, revision)
    if revision is not None or not isinstance(tensor, str | None):
        raise GramletError(
            "a matrix in memory takes no `revision`, and `tensor` must be a single name for it"
        )
    return memory.checkpoint_of(source, tensor)


def source_tables(
    checkpoint: Checkpoint, tensor: str | Sequence[str] | None, fitted: bool = True
) -> list[Matrix]:
    matrices = find_tables(checkpoint, [tensor] if isinstance(tensor, str) else tensor or ())
    for matrix in matrices:
        if not (MIN_WIDTH <= matrix.width <= MAX_WIDTH and 1 <= matrix.rows <= manifest.MAX_ROWS):
            raise GramletError(
                f"{matrix.name} has {matrix.rows:,} rows of width {matrix.width:,}; a table needs "
                f"1 to {manifest.MAX_ROWS:,} rows of width {MIN_WIDTH} to {MAX_WIDTH:,}"
            )
    return [
        replace(matrix, slices=_slices(matrix, fitted and is_token_table(checkpoint, matrix)))
        for matrix in matrices
    ]


def _slices(matrix: Matrix, needs_basis: bool) -> int:
    """The number of slices per row. Very narrow slices are joined, and rows too wide for a basis are cut."""
    if needs_basis:
        least = -(-matrix.width // MAX_BASIS_WIDTH)
        return next((count for count in range(least, 2 * least + 1) if matrix.width % count == 0), 1)
    return matrix.slices if matrix.width // matrix.slices >= MIN_WIDTH else 1


def record_bytes(matrix: Matrix, wanted: Format) -> int:
    records = matrix.rows * matrix.slices * (wanted.ladder or 1)
    return records * (wanted.code_bytes(matrix.width // matrix.slices) + GAIN_BYTES)


def _versions(checkpoint: Checkpoint, matrices: list[Matrix], request: ReaderRequest) -> dict[str, str]:
    files = {tensor.file for matrix in matrices for tensor in matrix.tensors}
    versions = {file: checkpoint.store.version(file) for file in sorted(files)}
    return versions | {
        f"text {number}": f"{text.field} {text.digest()}" for number, text in enumerate(request.text)
    }


def _draft(index: int, matrix: Matrix, wanted: Format, choice: Choice | None) -> Draft:
    """Draft a table. Without a `choice`, it gets the plain code."""
    sample = take_sample(matrix)
    return draft_table(
        index, matrix, sample, wanted, choice or Chooser(matrix, sample, Reader(), 1).without_basis(wanted)
    )


def _resumed_drafts(scratch: Path, matrices: list[Matrix], wanted: Format) -> tuple[list[Draft], Fit]:
    drafts, fit = [], Fit()
    for index, matrix in enumerate(matrices):
        path, choice = scratch / side_name(index, "fit"), None
        if path.exists():  # earlier releases wrote none for a plain code
            choice, fit = read_draft(path)
        elif wanted.needs_basis:
            break
        with suppress(ValueError, IndexError):  # the file belongs to another table
            # read these again, since no block's checksum covers them
            if choice and (exact := choice.coding.exact):
                choice = choice._replace(
                    coding=replace(choice.coding, exact=exact_rows_of(matrix, exact.ids))
                )
            drafts.append(_draft(index, matrix, wanted, choice))
    return drafts, fit
