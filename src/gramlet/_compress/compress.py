"""Source tables to a pack, one block at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gramlet._arguments import Location, warn_unused
from gramlet._codecs.catalogue import Format
from gramlet._codecs.program import MAX_WIDTH, MIN_WIDTH, Means
from gramlet._compress.centring import choose_means
from gramlet._errors import GramletError
from gramlet._families.discovery import find_tables
from gramlet._kernels import cpu
from gramlet._pack import manifest, parts, writer
from gramlet._pack.pack import Pack
from gramlet._progress import Odometer, Progress
from gramlet._sources.matrix import Matrix, Piece
from gramlet._sources.sampling import take_sample
from gramlet._sources.tensors import Checkpoint
from gramlet._threads import map_ahead

READ_AHEAD = 3  # blocks that are fetched and widened while one is encoded


@dataclass(frozen=True)
class _Job:
    matrix: Matrix
    entry: manifest.TableEntry
    means: Means

    def read_block(self, block: int) -> np.ndarray:
        rows = self.entry.block_range(block)
        return self.matrix.read(rows.start, rows.stop)


def compress(
    source: Location,
    out: Location,
    *,
    bits: int | None = None,
    ladder: int | None = None,
    signs: bool = False,
    effort: str = "default",
    tensor: str | Sequence[str] | None = None,
    threads: int | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Pack:
    """Compress the n-gram tables of `source` into the folder `out`, and open the result.

    Called again after any interruption, it resumes and writes the same bytes.

    Args:
        source: a checkpoint folder, a .safetensors or .npy file, or a Hub id.
        bits: per value, 1 to 4; by default 2.
        ladder: in place of `bits`, this many 1-bit levels, which can be read to any depth.
        signs: plain sign codes as a ladder's levels, the baseline for its trellis codes.
        effort: "fast", "default" or "best". It changes time and error, not size.
        tensor: the matrices to compress, in place of the tables that are recognised.
        threads: for encoding; by default, one for each core.
        revision: a branch, tag or commit, for a Hub id.
        overwrite: replace the pack in `out`, once the new one is whole.
        progress: called with the rows done and the rows in all.
    """
    wanted = Format(bits, ladder, signs, effort)
    warn_unused("on sign codes", effort=signs and effort != "default")
    cpu.isa()
    encoders, folder = cpu.thread_count(threads), Path(out)
    checkpoint = Checkpoint(source, revision)
    matrices = source_tables(checkpoint, tensor)
    writer.check_destination(folder, sum(record_bytes(matrix, wanted) for matrix in matrices), overwrite)

    versions = _versions(checkpoint, matrices)
    jobs = [_prepare(index, matrix, wanted) for index, matrix in enumerate(matrices)]
    store = checkpoint.store
    draft = manifest.Manifest(store.location, store.revision, tuple(job.entry for job in jobs))
    pack = writer.PackWriter(folder, draft, str(wanted), versions)
    with pack.resuming(overwrite):
        _encode_missing_blocks(pack, jobs, encoders, progress)
        if _versions(checkpoint, matrices) != versions:
            raise GramletError(f"{checkpoint} changed while it was being compressed")
        pack.finish()
    return Pack(folder, threads)


def source_tables(checkpoint: Checkpoint, tensor: str | Sequence[str] | None) -> list[Matrix]:
    matrices = find_tables(checkpoint, [tensor] if isinstance(tensor, str) else tensor or ())
    for matrix in matrices:
        if not (MIN_WIDTH <= matrix.width <= MAX_WIDTH and 1 <= matrix.rows <= manifest.MAX_ROWS):
            raise GramletError(
                f"{matrix.name} has {matrix.rows:,} rows of width {matrix.width:,}; a table needs "
                f"1 to {manifest.MAX_ROWS:,} rows of width {MIN_WIDTH} to {MAX_WIDTH:,}"
            )
    return matrices


def record_bytes(matrix: Matrix, wanted: Format) -> int:
    program, _ = wanted.code(matrix.width)
    return matrix.rows * program.levels * program.record_bytes(matrix.width)


def _versions(checkpoint: Checkpoint, matrices: list[Matrix]) -> dict[str, str]:
    files = {tensor.file for matrix in matrices for tensor in matrix.tensors}
    return {file: checkpoint.store.version(file) for file in sorted(files)}


def _prepare(index: int, matrix: Matrix, wanted: Format) -> _Job:
    program, search = wanted.code(matrix.width)
    sample = take_sample(matrix)
    means = choose_means(matrix, sample)
    means_file = None
    if means:
        checksum = manifest.crc32(parts.dump_means(means.vectors))
        means_file = manifest.MeansFile(writer.means_name(index), checksum, means.starts)
    block_rows = parts.rows_per_block(matrix.width)
    part_rows = parts.rows_per_part(max(1, program.levels - 1) * program.record_bytes(matrix.width))
    numbers = range(-(-matrix.rows // part_rows))
    entry = manifest.TableEntry(
        name=matrix.name,
        id="",
        rows=matrix.rows,
        width=matrix.width,
        codec=wanted.codec,
        program=program,
        effort=wanted.effort,
        search=search,
        errors=(0.0,) * program.levels,
        means=means_file,
        block_rows=block_rows,
        part_rows=part_rows,
        tiers=tuple(
            tuple(manifest.Part(writer.part_name(index, tier, number), "") for number in numbers)
            for tier in range(min(2, program.levels))
        ),
        origin=manifest.Origin(
            family=matrix.family,
            multipliers=matrix.hash.multipliers if matrix.hash else (),
            head_sizes=matrix.hash.head_sizes if matrix.hash else (),
            stored_bytes=matrix.stored_bytes,
            tensors=tuple(_source_tensor(piece) for piece in matrix.pieces),
        ),
    )
    entry = replace(entry, id=manifest.table_id(entry, sample.rows))
    return _Job(matrix, entry, means or Means.zero(matrix.width))


def _source_tensor(piece: Piece) -> manifest.SourceTensor:
    stored_scale = None
    if scale := piece.scale:
        stored = scale.tensor
        stored_scale = manifest.SourceScale(
            stored.name, stored.dtype, stored.shape, scale.block, scale.single
        )
    return manifest.SourceTensor(piece.name, piece.tensor.dtype, piece.rows, stored_scale)


def _encode_missing_blocks(
    pack: writer.PackWriter, jobs: list[_Job], threads: int, progress: Progress | None
) -> None:
    advance = Odometer(sum(job.entry.rows for job in jobs), progress)
    advance(sum(len(jobs[index].entry.block_range(block)) for index, block in pack.written))
    for index, job in enumerate(jobs):
        entry = job.entry
        if entry.means:
            pack.write_file(entry.means.file, parts.dump_means(job.means.vectors))
        missing = [block for block in range(entry.blocks) if (index, block) not in pack.written]
        blocks = map_ahead(job.read_block, missing, READ_AHEAD, READ_AHEAD)
        for block, rows in zip(missing, blocks, strict=True):
            first_row = entry.block_range(block).start
            encoded = cpu.encode(entry.program, entry.search, job.means, rows, first_row, threads)
            pack.write_block(index, block, encoded)
            advance(len(rows))
