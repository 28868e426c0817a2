"""Whether a folder already holds the pack that a call asks for."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from gramlet._compress.drafts import Draft
from gramlet._errors import GramletError
from gramlet._pack.manifest import MANIFEST, STAGING
from gramlet._pack.pack import Pack
from gramlet._sources.matrix import Matrix
from gramlet._sources.stores import LocalStore, Store


class FinishedError(GramletError):
    """The job was done by an earlier run. To the command, that is success."""


def check_unfinished(
    out: Path, store: Store, matrices: Sequence[Matrix], effort: str, drafts: Iterator[Draft]
) -> None:
    """Raises a FinishedError if `out` holds these tables with these settings. In any doubt, it does not."""
    if not (out / MANIFEST).exists() or (out / STAGING).exists():
        return
    try:
        held = Pack(out)._manifest
    except GramletError:
        return
    if (
        (held.source, held.revision) == (store.location, store.revision)
        and [(t.name, t.effort) for t in held.tables] == [(matrix.name, effort) for matrix in matrices]
        and _is_older(store, matrices, out / MANIFEST)
        # An id digests the settings and a sample of the rows. It comes last, since it may take a fit.
        and all(table.id == wanted.entry.id for table, wanted in zip(held.tables, drafts, strict=True))
    ):
        raise FinishedError(
            f"{out} already holds a pack of this source with these settings, so the job is done: "
            "--overwrite would write it anew"
        )


def _is_older(store: Store, matrices: Sequence[Matrix], than: Path) -> bool:
    if not isinstance(store, LocalStore):
        return store.revision is not None  # a commit never changes; a matrix in memory may have
    files = {tensor.file for matrix in matrices for tensor in matrix.tensors}
    return max(map(store.stamp, files)) < than.stat().st_mtime_ns
