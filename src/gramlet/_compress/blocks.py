"""Encoding a source's rows block by block, and keeping only blocks that are of the source as it is now.

A file can be changed and put back, with its size and time. So each block is journalled with the source's
stamp and a checksum of its rows, and a later run reads it again if the stamp has moved.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gramlet._codecs.coding import Coding
from gramlet._compress.drafts import Draft
from gramlet._hub.read_ahead import Span
from gramlet._kernels import cpu
from gramlet._pack.manifest import crc32
from gramlet._pack.writer import PackWriter, Provenance
from gramlet._progress import Odometer, Progress
from gramlet._sources.matrix import Matrix
from gramlet._sources.stores import reading_through, stamp_of
from gramlet._threads import Workers, map_ahead

READ_AHEAD = 3  # blocks that are widened while one is encoded


class Block(NamedTuple):
    ids: range
    rows: np.ndarray  # float32 [len(ids), width]
    provenance: Provenance


def encode_tables(
    pack: PackWriter,
    matrices: Sequence[Matrix],
    drafts: Sequence[Draft],
    threads: int,
    progress: Progress | None,
) -> None:
    """Raises a TouchedError unless every row comes from the files as they were when they were opened."""
    stamps = [_stamp(matrix) for matrix in matrices]
    settled = {key for key, line in pack.written.items() if line.stamp and line.stamp == stamps[line.table]}
    advance = Odometer(sum(matrix.rows for matrix in matrices), progress)
    advance(sum(len(drafts[index].entry.block_range(number)) for index, number in settled))
    for index, (matrix, (entry, coding)) in enumerate(zip(matrices, drafts, strict=True)):
        left = [number for number in range(entry.blocks) if (index, number) not in settled]
        # Of a matrix in memory, which has no stamp, only a second reading shows that it kept still.
        for reading in range(1 if stamps[index] else 2):
            for number, block in zip(left, source_blocks(matrix, map(entry.block_range, left)), strict=True):
                if not pack.confirm_block(index, number, block.provenance):
                    pack.write_block(index, number, _encode(block, coding, threads), block.provenance)
                if not reading:
                    advance(len(block.ids))


def source_blocks(matrix: Matrix, ranges: Iterable[range]) -> Iterator[Block]:
    store = matrix.tensors[0].store

    def read(ids: range) -> Block:
        rows = np.ascontiguousarray(matrix.read(ids.start, ids.stop))
        checksum = "" if store.revision else crc32(rows)  # a commit on the Hub is never read twice
        return Block(ids, rows, Provenance(_stamp(matrix), checksum))

    spans = [Span(t.file, t.offset, t.size) for t in matrix.tensors if not t.column_major]
    with reading_through(store, spans):
        yield from map_ahead(read, ranges, READ_AHEAD, READ_AHEAD)


def _stamp(matrix: Matrix) -> str:
    tensors = matrix.tensors
    return stamp_of(tensors[0].store, {tensor.file for tensor in tensors})


def _encode(block: Block, coding: Coding, threads: int) -> cpu.Encoded:
    """On another thread, since a block can take seconds and the kernel does not notice Ctrl-C."""
    with Workers(1) as worker:
        return worker.submit(partial(cpu.encode, coding, block.rows, block.ids.start, threads)).result()
