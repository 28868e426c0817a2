"""Whether a folder already holds the pack that a call asks for.

Two sources may differ in a few rows, so only a receipt of the run that wrote the pack can tell. It lies in
the user's cache, since a pack's bytes depend on nothing but its rows.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gramlet._errors import GramletError
from gramlet._files import user_cache
from gramlet._pack.manifest import MANIFEST, STAGING
from gramlet._sources.matrix import Matrix
from gramlet._sources.stores import LocalStore, stamp_of


class FinishedError(GramletError):
    """The job was done by an earlier run. To the command, that is success."""


class Receipt:
    def __init__(self, out: Path, matrices: Sequence[Matrix], settings: object) -> None:
        store = matrices[0].tensors[0].store
        place = store.folder.resolve() if isinstance(store, LocalStore) else store.location
        self._stamp = stamp_of(store, {tensor.file for matrix in matrices for tensor in matrix.tensors})
        self._out, self._job = out, (place, [matrix.origin for matrix in matrices], settings)

    def refuse_if_finished(self) -> None:
        with suppress(OSError, RuntimeError):  # no pack, no receipt or no home
            if self._file().read_text() == self._text() and not (self._out / STAGING).exists():
                raise FinishedError(
                    f"{self._out} already holds a pack of this source with these settings, so the job is "
                    "done: --overwrite would write it anew"
                )

    def write(self) -> None:
        if self._stamp:  # a matrix in memory has none
            with suppress(OSError, RuntimeError):  # a second run is then refused, like any other
                self._file().parent.mkdir(parents=True, exist_ok=True)
                self._file().write_text(self._text())

    def _file(self) -> Path:
        return user_cache() / "finished" / _digest(self._out.resolve())

    def _text(self) -> str:
        return _digest((self._job, self._stamp, (self._out / MANIFEST).read_bytes()))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
