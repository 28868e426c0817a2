"""The shell commands that lead from a source to a served pack, and what they cost."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from gramlet._sources.config import DECODER_TYPE
from gramlet._sources.matrix import Matrix
from gramlet._sources.tensors import Checkpoint

DOWNLOAD_SPEED = 5 * 10**7  # bytes per second, for a good home connection


class Recipe(ABC):
    """A `row` is one of `plan`'s formats."""

    reads_on_cpu = True  # if so, the host also holds the part of the backbone that does not fit on the GPUs
    splits_tables = False  # between the GPUs
    note: str | None = None

    def __init__(self, checkpoint: Checkpoint, matrices: Sequence[Matrix], revision: str | None) -> None:
        self._checkpoint, self._source = checkpoint, str(checkpoint)
        self._table_bytes = sum(matrix.stored_bytes for matrix in matrices)
        self._revision = ("--revision", revision) if revision else ()

    @abstractmethod
    def commands(self, row: dict[str, Any], placement: str, fits_host: bool) -> list[str]:
        """The commands, or none if the format cannot be served. With `fits_host`, it can all be pinned."""

    def _shrink(self, size: Sequence[str]) -> tuple[str, ...]:
        return "gramlet", "shrink", self._source, "attached", *size, *self._revision

    @staticmethod
    def _run(placement: str, *program: str) -> tuple[str, ...]:
        """The command for a program that maps the pack by default."""
        return "gramlet", "run", *(("--placement", "ram") if placement == "ram" else ()), *program

    def costs(self, row: dict[str, Any], backbone: int) -> dict[str, float]:
        """The costs of making the attached model. Its tables are encoded first, while they download."""
        is_remote = bool(self._checkpoint.store.revision)
        tables, rest = self._table_bytes * is_remote, backbone * is_remote
        return {
            "download_bytes": tables + rest,
            "disk_bytes": backbone + row["bytes"],
            "seconds": max(row["seconds"], tables / DOWNLOAD_SPEED) + rest / DOWNLOAD_SPEED,
        }


def flags_of(row: dict[str, Any]) -> str:
    return row["flags"].replace(" --effort default", "")


def is_release(checkpoint: Checkpoint) -> bool:
    """Whether it is a model in transformers' layout that `train` did not make."""
    return bool(checkpoint.config) and checkpoint.config.get("model_type") != DECODER_TYPE
