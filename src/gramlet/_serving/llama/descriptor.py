"""Describe a pack to the plug-in. `csrc/ggml/descriptor.cpp` reads the same fields in the same order."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gramlet._pack import parts
from gramlet._pack.manifest import TableEntry
from gramlet._pack.pack import Pack

VERSION = 1  # of a file that is made again for each run, so the plug-in reads no other


def describe(pack: Pack, resident: bool, level: int | None) -> bytes:
    """`level` is how many of a ladder's levels to read; by default, all."""
    tables = [_table(pack.path, entry, level or entry.program.levels) for entry in pack._manifest.tables]
    body = _numbers(VERSION, resident) + _list(tables)
    return body + zlib.crc32(body).to_bytes(4, "little")


def _table(folder: Path, entry: TableEntry, level: int) -> bytes:
    program, means = entry.program, parts.read_means(folder, entry)
    tiers = [
        _list([_part(folder, entry, tier, part) for part in range(len(files))])
        for tier, files in enumerate(entry.tiers)
    ]
    return b"".join(
        [
            _numbers(entry.rows, entry.block_rows),
            _numbers(entry.width, program.bits, program.window_bits, program.multiplier, program.increment),
            _array(program.alphabet, "i1") + _array(program.weights, "<i4"),
            _array(means.starts, "<i8") + _array(means.vectors, "<f4"),
            _numbers(level),
            _list(tiers),
        ]
    )


def _part(folder: Path, entry: TableEntry, tier: int, number: int) -> bytes:
    part = entry.tiers[tier][number]
    return b"".join(
        [
            _text(os.fsencode(folder / part.file)),
            _text(parts.part_layout(entry, tier, number).header),
            _numbers(len(entry.part_range(number))),
            _array(np.frombuffer(bytes.fromhex(part.crc32), ">u4"), "<u4"),
        ]
    )


def _numbers(*values: int) -> bytes:
    return np.array(values, "<i8").tobytes()


def _array(values: Any, dtype: str) -> bytes:
    return _numbers(np.size(values)) + np.asarray(values, dtype).tobytes()


def _text(data: bytes) -> bytes:
    return _numbers(len(data)) + data


def _list(items: Sequence[bytes]) -> bytes:
    return _numbers(len(items)) + b"".join(items)
