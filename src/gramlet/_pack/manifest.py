"""manifest.json: what a pack holds, how to decode it, and where it came from."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np

from gramlet._codecs.basis import Allocation
from gramlet._codecs.coding import MAX_EXACT_ROWS
from gramlet._codecs.program import GAIN_BYTES, MAX_WIDTH, MIN_WIDTH, Program, Search
from gramlet._errors import GramletError
from gramlet._kernels import cpu
from gramlet._pack.cost import Cost
from gramlet._transaction import refuse_unfinished
from gramlet._util.files import TensorSpec
from gramlet._util.schema import between, convert, matching

FORMAT, VERSION = "gramlet-pack", 3
MANIFEST = "manifest.json"
PACK_FOLDER = "pack"  # in an attached model
CALIBRATIONS = "calibration-*.safetensors"  # one file for each model that the pack was calibrated with
OLD_SCRATCH = "unfinished"  # the subfolder in which releases up to 0.2 built a pack
MAX_MANIFEST_BYTES = 2**28
MAX_ROWS = 2**40

Rows = Annotated[int, between(1, MAX_ROWS)]
FLOAT_TYPES = "F64|F32|F16|BF16|F8_E4M3|F8_E5M2|F8_E8M0"
FloatType = Annotated[str, matching(FLOAT_TYPES)]
StoredType = Annotated[str, matching(rf"{FLOAT_TYPES}|[IT]?Q\d_[0-9A-Z]+|MXFP4|NVFP4")]  # ggml's too
FileName = Annotated[str, matching(r"[\w-][\w.-]*\.safetensors")]  # never a path


@dataclass(frozen=True)
class Part:
    file: FileName
    crc32: Annotated[str, matching("([0-9a-f]{8})*")]  # eight digits for each block

    def checksum(self, block: int) -> str:
        return self.crc32[8 * block : 8 * block + 8]

    @property
    def page_checksums(self) -> str:
        """The name of the file with this part's page checksums. Packs of release 0.1 do not have it."""
        return f"{self.file.removesuffix('.safetensors')}.crc32"


@dataclass(frozen=True)
class MeansFile:
    file: FileName
    crc32: str
    starts: tuple[int, ...]


@dataclass(frozen=True)
class Reading:
    """The error of a basis in the model's metric, on sampled rows that it was not fitted to."""

    metric: Literal["weights", "text"]
    errors: tuple[float, ...]  # after each level
    limit: float  # the least error of any code of this size, for Gaussian rows of this spectrum


@dataclass(frozen=True)
class BasisFile:
    file: FileName
    crc32: str
    starts: tuple[int, ...]
    allocation: Allocation
    reading: Reading | None


@dataclass(frozen=True)
class ExactFile:
    file: FileName
    crc32: str
    rows: Annotated[int, between(1, MAX_EXACT_ROWS)]
    dtype: Annotated[str, matching("F32|F16|BF16")]


@dataclass(frozen=True)
class SourceScale:
    name: str
    dtype: FloatType
    shape: tuple[int, ...]
    block: tuple[Rows, Rows]
    single: float | None


@dataclass(frozen=True)
class SourceTensor:
    name: str
    dtype: StoredType
    rows: Annotated[int, between(0, MAX_ROWS)]
    scale: SourceScale | None


@dataclass(frozen=True)
class Origin:
    """What is needed to match a table to a checkpoint, and to write it back in the checkpoint's layout."""

    family: str | None
    multipliers: tuple[int, ...]  # the hash's multipliers; empty if the source did not give them
    head_sizes: tuple[int, ...]
    stored_bytes: int
    tensors: tuple[SourceTensor, ...]


@dataclass(frozen=True)
class TableEntry:
    name: str
    id: str  # ties part files to this entry
    rows: Rows
    width: Annotated[int, between(MIN_WIDTH, MAX_WIDTH)]
    codec: Literal["cp", "ladder", "signs"]
    program: Program | None  # None with a basis, like `search`
    effort: str
    search: Search | None
    errors: tuple[float, ...]  # Σ‖x − x̂‖² / Σ‖x‖² over all rows, after each level
    means: MeansFile | None
    block_rows: Rows  # the rows under one checksum
    part_rows: Rows
    tiers: tuple[tuple[Part, ...], ...]  # the files of level 1, and then the files of the deeper levels
    origin: Origin
    # From version 2 on.
    slices: Annotated[int, between(1, MAX_WIDTH // MIN_WIDTH)] = 1
    basis: BasisFile | None = None
    exact: ExactFile | None = None
    # From version 3 on.
    worst_error: float | None = None  # the largest error of any row, with every level read

    def __post_init__(self) -> None:
        if self.part_rows.bit_count() != 1 or self.part_rows % self.block_rows:
            raise ValueError("part_rows is not a power of two and a multiple of block_rows")
        if not (self.program is None) == (self.search is None) == (self.basis is not None):
            raise ValueError("a table has either a program and a search, or a basis")
        if self.width % self.slices or self.slice_width < MIN_WIDTH:
            raise ValueError("the slices do not match the width")
        if self.basis and self.basis.allocation.edges[-1] != self.slice_width:
            raise ValueError("the basis does not match the width")
        if len(self.errors) != self.levels or len(self.tiers) != min(2, self.levels):
            raise ValueError(f"the errors or the files do not match {self.levels} levels")
        if any(len(parts) != -(-self.rows // self.part_rows) for parts in self.tiers):
            raise ValueError(f"the parts do not match {self.rows:,} rows")
        if sum(tensor.rows for tensor in self.origin.tensors) != self.rows:
            raise ValueError("the source's tensors do not add up to the table")
        if self.program and self.program.window_bits > self.program.bits * self.slice_width:
            raise ValueError("the window is longer than a row")
        for runs in (self.means, self.basis):
            if runs and runs.starts != (
                0,
                *sorted({start for start in runs.starts if 0 < start < self.rows}),
            ):
                raise ValueError(f"the starts in {runs.file} do not rise from 0")

    @property
    def version(self) -> int:
        """The first format version that can hold this table."""
        was_quantized = any(tensor.dtype not in FLOAT_TYPES.split("|") for tensor in self.origin.tensors)
        return 2 if self.slices > 1 or self.basis or self.exact or was_quantized else 1

    @property
    def slice_width(self) -> int:
        return self.width // self.slices

    @property
    def _code(self) -> Program | Allocation:
        return self.basis.allocation if self.basis else cast(Program, self.program)

    @property
    def levels(self) -> int:
        return self._code.levels

    @property
    def level_bits(self) -> float:
        """The bits per value of one level, without the gains."""
        return (
            self.program.bits
            if self.program
            else 8 * (self.row_bytes(0) // self.slices - GAIN_BYTES) / self.slice_width
        )

    @property
    def error(self) -> float:
        return self.errors[-1]

    def row_bytes(self, tier: int) -> int:
        return self.slices * self._code.record_bytes(self.slice_width) * (self.levels - 1 if tier else 1)

    def first_level(self) -> "TableEntry":
        program = self.program and replace(self.program, weights=self.program.weights[:1])
        basis = self.basis and replace(self.basis, allocation=self.basis.allocation.first_level())
        first = replace(self, program=program, basis=basis, errors=self.errors[:1], tiers=self.tiers[:1])
        return replace(first, worst_error=None) if self.levels > 1 else first

    @property
    def packed_bytes(self) -> int:
        beside = (
            math.prod(shape) * size for specs in self.side_files.values() for _, shape, size in specs.values()
        )
        return self.rows * self.levels * self.row_bytes(0) + sum(beside)

    @property
    def stored_bits(self) -> float:
        """Per value, with all overhead."""
        return 8 * self.packed_bytes / (self.rows * self.width)

    @property
    def side_files(self) -> dict[str, dict[str, TensorSpec]]:
        """The tensors of each file that holds no records."""
        files, width = {}, self.slice_width
        if self.means:
            files[self.means.file] = {"means": TensorSpec("F32", (len(self.means.starts), self.width), 4)}
        if self.basis:
            matrices, stretches = (len(self.basis.starts), self.slices), len(self.basis.allocation.edges) - 1
            files[self.basis.file] = {
                "scales": TensorSpec("F32", (*matrices, stretches, width), 4),
                "entries": TensorSpec("I8", (*matrices, width, width), 1),
            }
        if exact := self.exact:
            files[exact.file] = {
                "ids": TensorSpec("I64", (exact.rows,), 8),
                "rows": TensorSpec(exact.dtype, (exact.rows, self.width), 4 if exact.dtype == "F32" else 2),
            }
        return files

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.block_rows)

    def block_range(self, block: int) -> range:
        return range(self.rows)[block * self.block_rows : (block + 1) * self.block_rows]

    def part_range(self, part: int) -> range:
        return range(self.rows)[part * self.part_rows : (part + 1) * self.part_rows]

    def locate(self, block: int) -> tuple[int, int]:
        """The part that holds a block, and the block's place in it."""
        return divmod(block, self.part_rows // self.block_rows)

    @property
    def files(self) -> list[str]:
        return [*(part.file for parts in self.tiers for part in parts), *self.side_files]


@dataclass(frozen=True)
class WeightSample:
    name: str
    values: Annotated[str, matching("([0-9a-f]{8})+")]  # the tensor's first few values, as float32 in hex


@dataclass(frozen=True)
class Fit:
    """What the tables were fitted to, and the loss that was measured."""

    backbone: tuple[WeightSample, ...] = ()
    texts: tuple[str, ...] = ()  # digests of the user's files
    # measured for the token embedding and head, or for all tables if there is neither
    cost: Cost | None = None
    notes: tuple[str, ...] = ()  # why a table was not fitted or not measured


@dataclass(frozen=True)
class Manifest:
    source: str  # a Hub id, or the name of a local file or folder
    revision: str | None
    tables: tuple[TableEntry, ...]
    fit: Fit = Fit()  # from version 3 on

    def first_level(self) -> "Manifest":
        fit = replace(self.fit, cost=None) if any(table.levels > 1 for table in self.tables) else self.fit
        return replace(self, tables=tuple(table.first_level() for table in self.tables), fit=fit)

    @property
    def files(self) -> list[str]:
        return [file for table in self.tables for file in table.files]

    @property
    def page_checksums(self) -> list[str]:
        return [part.page_checksums for table in self.tables for parts in table.tiers for part in parts]

    def files_among(self, stored: Iterable[str]) -> list[str]:
        """Returns `files`, plus the optional files of a pack that are in `stored`."""
        pages = set(self.page_checksums)
        return [*self.files, *(file for file in stored if file in pages or fnmatchcase(file, CALIBRATIONS))]


def crc32(data: Any) -> str:
    return f"{cpu.crc32(data):08x}"


def arrays_crc32(arrays: Mapping[str, np.ndarray]) -> str:
    return crc32(b"".join(arrays[name].tobytes() for name in sorted(arrays)))


def table_id(entry: TableEntry, sampled_rows: np.ndarray) -> str:
    """Attached checkpoints, calibrations and unfinished packs hold ids, so this text must never change."""
    program, search, means = entry.program, entry.search, entry.means
    if entry.version == 1 and program and search:
        centering = means and f"MeansFile(file='{means.file}', crc32='{means.crc32}', starts={means.starts})"
        text = (
            f"({entry.name!r}, {entry.rows}, Program(bits={program.bits}, window_bits={program.window_bits}, "
            f"multiplier={program.multiplier}, increment={program.increment}, alphabet={program.alphabet}, "
            f"weights={program.weights}), Search(input_rms={search.input_rms}, seam={search.seam}, "
            f"restore_norm={search.restore_norm}), {centering}, {entry.block_rows})"
        )
    else:
        keys = "name", "rows", "slices", "program", "search", "means", "basis", "exact", "block_rows"
        text = _canonical({key: value for key, value in asdict(entry).items() if key in keys})
    digest = hashlib.sha256(text.encode())
    digest.update(sampled_rows.data)
    return digest.hexdigest()[:16]


def dump_manifest(manifest: Manifest) -> bytes:
    body = {"format": FORMAT, "version": VERSION, **asdict(manifest)}
    return json.dumps(body | {"crc32": _checksum(body)}, indent=1).encode() + b"\n"


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        refuse_unfinished(folder)
        if (folder / OLD_SCRATCH).is_dir():
            raise GramletError(f"{folder} is an unfinished pack: run the same compress command to finish it")
        raise GramletError(f"{folder} is not a pack: it has no {MANIFEST}")
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise GramletError(f"{path} is damaged: it is larger than the limit of {MAX_MANIFEST_BYTES:,} bytes")
    try:
        body = json.loads(path.read_bytes())
        match body:
            case {"format": str(name), "version": int(version)} if name == FORMAT and version >= 1:
                if version > VERSION:
                    raise GramletError(
                        f"{folder} has the newer format version {version}, and this gramlet reads "
                        f"up to {VERSION}: upgrade gramlet"
                    )
            case _:
                raise GramletError(f"{path} is not the manifest of a gramlet pack")
        if body.pop("crc32", None) != _checksum(body):
            raise ValueError("its checksum does not match")
        del body["format"], body["version"]
        manifest = convert(body, Manifest)
        if any(table.version > version for table in manifest.tables):
            raise ValueError(f"it uses features that format version {version} does not have")
        return manifest
    except (ValueError, OverflowError, RecursionError) as error:
        raise GramletError(f"{path} is damaged: {error}") from error


def _checksum(body: dict[str, Any]) -> str:
    """The checksum of a canonical form, so that other line endings or indentation do not count as damage."""
    return crc32(_canonical(body).encode())


def _canonical(body: dict[str, Any]) -> str:
    return json.dumps(body, sort_keys=True, separators=(",", ":"))
