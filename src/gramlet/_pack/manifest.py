"""manifest.json: what a pack holds, how to decode it, and where it came from."""

import hashlib
import json
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from gramlet._codecs.program import MAX_WIDTH, MIN_WIDTH, Program, Search
from gramlet._errors import GramletError
from gramlet._schema import Between, Matching, convert

FORMAT, VERSION = "gramlet-pack", 1
MANIFEST = "manifest.json"
PACK_FOLDER = "pack"  # in an attached model
CALIBRATIONS = "calibration-*.safetensors"  # one for each model that the pack was calibrated with
STAGING = "unfinished"  # the subfolder in which a pack is built
MAX_MANIFEST_BYTES = 2**28
MAX_ROWS = 2**40

Rows = Annotated[int, Between(1, MAX_ROWS)]
FLOAT_TYPES = "F64|F32|F16|BF16|F8_E4M3|F8_E5M2|F8_E8M0"
FloatType = Annotated[str, Matching(FLOAT_TYPES)]
StoredType = Annotated[str, Matching(rf"{FLOAT_TYPES}|[IT]?Q\d_[0-9A-Z]+|MXFP4|NVFP4")]  # ggml's too
FileName = Annotated[str, Matching(r"[\w-][\w.-]*\.safetensors")]  # never a path


@dataclass(frozen=True)
class Part:
    file: FileName
    crc32: str  # eight hex digits for each block

    def checksum(self, block: int) -> str:
        return self.crc32[8 * block : 8 * block + 8]


@dataclass(frozen=True)
class MeansFile:
    file: FileName
    crc32: str
    starts: tuple[int, ...]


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
    rows: Annotated[int, Between(0, MAX_ROWS)]
    scale: SourceScale | None


@dataclass(frozen=True)
class Origin:
    """Enough to match a table to a checkpoint, and to write it back in the checkpoint's layout."""

    family: str | None
    multipliers: tuple[int, ...]  # of the hash; empty where the source did not give them
    head_sizes: tuple[int, ...]
    stored_bytes: int
    tensors: tuple[SourceTensor, ...]


@dataclass(frozen=True)
class TableEntry:
    name: str
    id: str  # ties part files to this entry
    rows: Rows
    width: Annotated[int, Between(MIN_WIDTH, MAX_WIDTH)]
    codec: Literal["cp", "ladder", "signs"]
    program: Program
    effort: str
    search: Search
    errors: tuple[float, ...]  # Σ‖x − x̂‖² / Σ‖x‖² over all rows, after each level
    means: MeansFile | None
    block_rows: Rows  # under one checksum
    part_rows: Rows
    tiers: tuple[tuple[Part, ...], ...]  # the parts of the first records; then those of the deeper ones
    origin: Origin

    def __post_init__(self) -> None:
        if self.part_rows.bit_count() != 1 or self.part_rows % self.block_rows:
            raise ValueError("part_rows is not a power of two and a multiple of block_rows")
        if len(self.errors) != self.program.levels or len(self.tiers) != min(2, self.program.levels):
            raise ValueError(f"the errors or the tiers do not suit {self.program.levels} levels")
        if any(len(parts) != -(-self.rows // self.part_rows) for parts in self.tiers):
            raise ValueError(f"the parts do not suit {self.rows:,} rows")
        if sum(tensor.rows for tensor in self.origin.tensors) != self.rows:
            raise ValueError("the source's tensors do not add up to the table")
        if self.program.window_bits > self.program.bits * self.width:
            raise ValueError("the window is longer than a row")
        if self.means and self.means.starts != (
            0,
            *sorted({s for s in self.means.starts if 0 < s < self.rows}),
        ):
            raise ValueError("the starts of the means do not rise from 0")

    @property
    def error(self) -> float:
        return self.errors[-1]

    def row_bytes(self, tier: int) -> int:
        return self.program.record_bytes(self.width) * (self.program.levels - 1 if tier else 1)

    def first_level(self) -> "TableEntry":
        program = replace(self.program, weights=self.program.weights[:1])
        return replace(self, program=program, errors=self.errors[:1], tiers=self.tiers[:1])

    @property
    def packed_bytes(self) -> int:
        records = self.rows * self.program.levels * self.row_bytes(0)
        return records + (4 * self.width * len(self.means.starts) if self.means else 0)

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
        return [part.file for parts in self.tiers for part in parts] + (
            [self.means.file] if self.means else []
        )


@dataclass(frozen=True)
class Manifest:
    source: str  # a Hub id, or the name of a local file or folder
    revision: str | None
    tables: tuple[TableEntry, ...]

    @property
    def files(self) -> list[str]:
        return [file for table in self.tables for file in table.files]


def crc32(data: Any) -> str:
    return f"{zlib.crc32(data):08x}"


def table_id(entry: TableEntry, sampled_rows: np.ndarray) -> str:
    """Attached checkpoints, calibrations and unfinished packs hold ids, so this text must never change."""
    program, search, means = entry.program, entry.search, entry.means
    centring = means and f"MeansFile(file='{means.file}', crc32='{means.crc32}', starts={means.starts})"
    text = (
        f"({entry.name!r}, {entry.rows}, Program(bits={program.bits}, window_bits={program.window_bits}, "
        f"multiplier={program.multiplier}, increment={program.increment}, alphabet={program.alphabet}, "
        f"weights={program.weights}), Search(input_rms={search.input_rms}, seam={search.seam}, "
        f"restore_norm={search.restore_norm}), {centring}, {entry.block_rows})"
    )
    digest = hashlib.sha256(text.encode())
    digest.update(sampled_rows.data)
    return digest.hexdigest()[:16]


def dump_manifest(manifest: Manifest) -> bytes:
    body = {"format": FORMAT, "version": VERSION, **asdict(manifest)}
    return json.dumps(body | {"crc32": _checksum(body)}, indent=1).encode() + b"\n"


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        if (folder / STAGING).is_dir():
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
        return convert(body, Manifest)
    except (ValueError, OverflowError, RecursionError) as error:
        raise GramletError(f"{path} is damaged: {error}") from error


def _checksum(body: dict[str, Any]) -> str:
    """Of a canonical form, so that other line ends or indentation are no damage."""
    return crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
