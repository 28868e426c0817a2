"""A table's entry before any row is encoded, and the file from which a resumed run takes its fitted basis."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from gramlet._codecs.basis import Basis
from gramlet._codecs.catalogue import Format
from gramlet._codecs.coding import Coding
from gramlet._compress.choice import Choice
from gramlet._errors import GramletError
from gramlet._pack import manifest, parts, writer
from gramlet._pack.manifest import TableEntry, arrays_crc32, crc32
from gramlet._pack.side_files import arrays_of, coding_of, dump_side_files, exact_type
from gramlet._schema import convert
from gramlet._sources.matrix import Matrix
from gramlet._sources.sampling import Sample


class Draft(NamedTuple):
    entry: TableEntry  # lacks only the checksums of its records, and its errors
    coding: Coding


def draft_table(index: int, matrix: Matrix, sample: Sample, wanted: Format, choice: Choice) -> Draft:
    coding, code = choice.coding, choice.coding.code
    means = basis = exact = None
    if coding.means.vectors.any():
        means = manifest.MeansFile(writer.side_name(index, "means"), "", coding.means.starts)
    if isinstance(code, Basis):
        basis = manifest.BasisFile(
            writer.side_name(index, "basis"), "", code.starts, code.allocation, choice.reading
        )
    if coding.exact:
        ids, rows = coding.exact
        exact = manifest.ExactFile(writer.side_name(index, "exact"), "", len(ids), exact_type(rows))
    part_rows = parts.rows_per_part(max(1, code.levels - 1) * coding.record_bytes)
    numbers = range(-(-matrix.rows // part_rows))
    entry = TableEntry(
        name=matrix.name,
        id="",
        rows=matrix.rows,
        width=matrix.width,
        codec=wanted.codec,
        program=None if isinstance(code, Basis) else code,
        effort=wanted.effort,
        search=coding.search,
        errors=(0.0,) * code.levels,
        means=means,
        block_rows=parts.rows_per_block(matrix.width),
        part_rows=part_rows,
        tiers=tuple(
            tuple(manifest.Part(writer.part_name(index, tier, number), "") for number in numbers)
            for tier in range(min(2, code.levels))
        ),
        origin=manifest.Origin(
            family=matrix.family,
            multipliers=matrix.hash.multipliers if matrix.hash else (),
            head_sizes=matrix.hash.head_sizes if matrix.hash else (),
            stored_bytes=matrix.stored_bytes,
            tensors=matrix.origin,
        ),
        slices=coding.slices,
        basis=basis,
        exact=exact,
    )
    files = dump_side_files(entry, coding)
    sides: dict[str, Any] = {"means": means, "basis": basis, "exact": exact}
    entry = replace(
        entry, **{key: replace(side, crc32=crc32(files[side.file])) for key, side in sides.items() if side}
    )
    return Draft(replace(entry, id=manifest.table_id(entry, sample.rows)), coding)


def dump_fit(draft: Draft) -> bytes:
    """Eigenvectors and inverses differ in their last bits from one machine to another."""
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays_of(draft.coding).items()}
    return save(arrays, {"entry": json.dumps(asdict(draft.entry)), "crc32": arrays_crc32(arrays)})


def read_fit(path: Path) -> Choice:
    try:
        with safe_open(path, framework="numpy") as file:
            arrays, metadata = (
                {name: file.get_tensor(name) for name in file.offset_keys()},
                file.metadata() or {},
            )
        if metadata["crc32"] != arrays_crc32(arrays):
            raise ValueError("its checksum does not match")
        entry = convert(json.loads(metadata["entry"]), TableEntry)
        return Choice(coding_of(entry, arrays), entry.basis and entry.basis.reading)
    except (SafetensorError, KeyError, ValueError) as error:
        raise GramletError(f"{path} is damaged ({error}): delete {path.parent} to start anew") from error
