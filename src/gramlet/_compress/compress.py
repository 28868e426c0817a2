"""Source tables to a pack, one block at a time."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gramlet._arguments import Location, warn_unused
from gramlet._cards.credit import credit_of
from gramlet._cards.kinds import pack_card
from gramlet._codecs.catalogue import Format
from gramlet._codecs.program import GAIN_BYTES, MAX_WIDTH, MIN_WIDTH
from gramlet._compress.blocks import encode_tables
from gramlet._compress.choice import Choice, Chooser, exact_rows_of
from gramlet._compress.drafts import Draft, draft_table, dump_fit, read_fit
from gramlet._compress.finished import Receipt
from gramlet._errors import GramletError
from gramlet._families.discovery import find_tables
from gramlet._kernels import cpu
from gramlet._metrics.request import Reader, ReaderRequest
from gramlet._metrics.tying import is_tied, tied_advice
from gramlet._pack import manifest, writer
from gramlet._pack.pack import Pack
from gramlet._pack.side_files import dump_side_files
from gramlet._progress import Progress
from gramlet._sources import memory
from gramlet._sources.matrix import Matrix
from gramlet._sources.rounding import warn_if_coarse
from gramlet._sources.sampling import take_sample
from gramlet._sources.stores import TouchedError
from gramlet._sources.tensors import Checkpoint
from gramlet._text.texts import TextSource, open_texts

RESTARTS = 3


def compress(
    source: Location | Any,
    out: Location,
    *,
    bits: float | None = None,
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
    """Compress the n-gram tables of `source` into the folder `out`, and open the result.

    Called again after any interruption, it resumes and writes the same bytes.

    Args:
        source: a checkpoint folder, a .safetensors, .gguf or .npy file, or a Hub id; or in memory, an array,
            a tensor, an `nn.Embedding` or an `nn.EmbeddingBag`.
        bits: per value, from 1 to 6; by default 2. A fraction, or more than 4, takes a basis.
        ladder: in place of `bits`, this many 1-bit levels, which can be read to any depth.
        signs: plain sign codes as a ladder's levels, the baseline for its trellis codes.
        effort: "fast", "default" or "best". It changes time and error, not size.
        basis: code rows in other coordinates, at uneven rates; by default, where a sample shows that it pays.
        for_model: fit the basis to the weights that read an n-gram table.
        text, text_field: fit it to how the model reads the table on this text, given as to `train`.
        exact_rows: keep the rows of this many of the text's commonest tokens whole.
        tensor: names or patterns of matrices, in place of the tables that are recognised. Of one in memory,
            the name to give it; by default, "weight".
        threads: for encoding; by default, one for each core.
        revision: a branch, tag or commit, for a Hub id.
        overwrite: replace the pack in `out`, once the new one is whole.
        progress: called with the rows done and the rows in all.
    """
    wanted, request = (
        Format(bits, ladder, signs, effort, basis),
        ReaderRequest(for_model, open_texts(text, text_field), exact_rows, basis),
    )
    if signs and request.flags():
        raise GramletError(f"sign codes are a baseline, and take no {request.flags()[0]}")
    warn_unused("on sign codes", effort=signs and effort != "default")
    cpu.isa()
    encoders, folder = cpu.thread_count(threads), Path(out)

    def attempt() -> Pack:
        checkpoint = open_source(source, tensor, revision)
        matrices = source_tables(checkpoint, tensor)
        versions = _versions(checkpoint, matrices, request)
        receipt = Receipt(folder, matrices, (str(wanted), request.flags(), versions))
        if not overwrite:
            receipt.refuse_if_finished()
        writer.check_destination(folder, sum(record_bytes(matrix, wanted) for matrix in matrices), overwrite)
        for matrix in matrices:
            if is_tied(checkpoint, matrix) and not request.text:
                warnings.warn(tied_advice(checkpoint, matrix, folder, revision), stacklevel=3)
        _write_pack(checkpoint, matrices, folder, wanted, request, versions, encoders, overwrite, progress)
        receipt.write()
        pack = Pack(folder, threads)
        warn_if_coarse(pack._manifest.tables)
        return pack

    for _ in range(RESTARTS):
        with suppress(TouchedError):  # perhaps only by chmod: what was written is checked, and kept if right
            return attempt()
    return attempt()


def _write_pack(
    checkpoint: Checkpoint,
    matrices: list[Matrix],
    folder: Path,
    wanted: Format,
    request: ReaderRequest,
    versions: dict[str, str],
    threads: int,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    credit = credit_of(checkpoint)
    settings = " ".join([str(wanted), *request.flags()])
    begun = writer.unfinished_tables(folder, settings, versions)
    drafts = list(_recalled_drafts(folder, matrices, wanted)) if len(begun) == len(matrices) else []
    if [draft.entry.id for draft in drafts] != begun or not drafts:
        drafts = list(_new_drafts(checkpoint, matrices, wanted, request, threads))
    fits = {
        writer.side_name(n, "fit"): dump_fit(d)
        for n, d in enumerate(drafts)
        if d.entry.basis or d.entry.exact
    }
    whole = manifest.Manifest(
        checkpoint.store.location, checkpoint.store.revision, tuple(d.entry for d in drafts)
    )
    pack = writer.PackWriter(folder, whole, settings, versions, fits)
    with pack.resuming(overwrite):
        for draft in drafts:
            for file, data in dump_side_files(*draft).items():
                pack.write_file(file, data)
        encode_tables(pack, matrices, drafts, threads, progress)
        if _versions(checkpoint, matrices, request) != versions:
            raise GramletError(f"{checkpoint} changed while it was being compressed")
        pack.finish(lambda finished: pack_card(finished, credit).write(folder))


def open_source(
    source: Location | Any, tensor: str | Sequence[str] | None, revision: str | None
) -> Checkpoint:
    if isinstance(source, str | os.PathLike):
        return Checkpoint(source, revision)
    if revision is not None or not isinstance(tensor, str | None):
        raise GramletError("a matrix in memory has no revision, and `tensor` gives it one name")
    return memory.MemoryCheckpoint(source, tensor or memory.NAME)


def source_tables(checkpoint: Checkpoint, tensor: str | Sequence[str] | None) -> list[Matrix]:
    matrices = find_tables(checkpoint, [tensor] if isinstance(tensor, str) else tensor or ())
    for matrix in matrices:
        if not (MIN_WIDTH <= matrix.width <= MAX_WIDTH and 1 <= matrix.rows <= manifest.MAX_ROWS):
            raise GramletError(
                f"{matrix.name} has {matrix.rows:,} rows of width {matrix.width:,}; a table needs "
                f"1 to {manifest.MAX_ROWS:,} rows of width {MIN_WIDTH} to {MAX_WIDTH:,}"
            )
    # Slices that are too narrow for a code of their own stay together.
    return [m if m.width // m.slices >= MIN_WIDTH else replace(m, slices=1) for m in matrices]


def record_bytes(matrix: Matrix, wanted: Format) -> int:
    records = matrix.rows * matrix.slices * (wanted.ladder or 1)
    return records * (wanted.code_bytes(matrix.width // matrix.slices) + GAIN_BYTES)


def _versions(checkpoint: Checkpoint, matrices: list[Matrix], request: ReaderRequest) -> dict[str, str]:
    files = {tensor.file for matrix in matrices for tensor in matrix.tensors}
    versions = {file: checkpoint.store.version(file) for file in sorted(files)}
    return versions | {
        f"text {number}": f"{text.field} {text.digest()}" for number, text in enumerate(request.text)
    }


def _new_drafts(
    checkpoint: Checkpoint, matrices: list[Matrix], wanted: Format, request: ReaderRequest, threads: int
) -> Iterator[Draft]:
    readers = request.readers(checkpoint, matrices)
    for index, (matrix, reader) in enumerate(zip(matrices, readers, strict=True)):
        sample = take_sample(matrix)
        yield draft_table(
            index, matrix, sample, wanted, Chooser(matrix, sample, reader, threads).choose(wanted)
        )


def _recalled_drafts(folder: Path, matrices: list[Matrix], wanted: Format) -> Iterator[Draft]:
    """As an interrupted run had them, if it was of these tables. Nothing is fitted a second time."""
    for index, matrix in enumerate(matrices):
        fit, sample = folder / manifest.STAGING / writer.side_name(index, "fit"), take_sample(matrix)
        if fit.exists():
            choice = read_fit(fit)
        elif not wanted.needs_basis:
            choice = Choice(Chooser(matrix, sample, Reader(), 1).plain(wanted))
        else:
            return
        with suppress(ValueError, IndexError):  # the fit is another table's
            if exact := choice.coding.exact:  # no block holds them, so no block's checksum vouches for them
                choice = choice._replace(
                    coding=replace(choice.coding, exact=exact_rows_of(matrix, exact.ids))
                )
            yield draft_table(index, matrix, sample, wanted, choice)
