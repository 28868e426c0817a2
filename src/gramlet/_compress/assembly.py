"""Large files that are written step by step, so that a run that was killed can be taken up again.

The scratch folder holds a journal, with the checksums of each step, and the files under draft/. That is
renamed whole/ once they are on the disk, and they then move into place.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gramlet._errors import GramletError
from gramlet._files import (
    UNFINISHED,
    add_to_journal,
    explain_full_disk,
    locked,
    read_at,
    read_journal,
    require_space,
    sync,
    write_at,
)
from gramlet._hub.outages import OutageError
from gramlet._pack.manifest import crc32
from gramlet._progress import Odometer, Progress
from gramlet._sources.stores import Store, copy_spans

COPY_STEP = 2**28  # bytes

Pieces = Iterable[tuple[int, bytes]]  # each with its offset in the file


class Step(NamedTuple):
    work: int  # in the unit of `progress`
    pieces: Callable[[], Pieces]


class Contents(NamedTuple):
    header: bytes
    size: int  # what no step writes is zero
    steps: Sequence[Step]


class Output(NamedTuple):
    files: Mapping[str, Contents]  # without the last, no loader takes the others
    sources: object  # its repr differs whenever the steps' bytes could
    add_others: Callable[[Path], None] = lambda folder: None  # small files and links, made anew by each run


def copying(store: Store, file: str, offset: int, length: int, place: int) -> list[Step]:
    """The steps that bring so many bytes of `file` to `place`. Their work is in bytes."""

    def pieces(start: int, size: int) -> Pieces:
        for data in copy_spans(store, file, [(offset + start, size)]):
            yield place + start, data
            start += len(data)

    sizes = {start: min(COPY_STEP, length - start) for start in range(0, length, COPY_STEP)}
    return [Step(size, partial(pieces, start, size)) for start, size in sizes.items()]


def assemble(output: Output, target: Path, overwrite: bool, progress: Progress | None) -> None:
    """`target` is the output's only file, or else its folder, which may be a disk of its own."""
    is_lone = len(output.files) == 1
    folder = target.parent if is_lone else target
    if folder.exists() and not folder.is_dir():
        raise GramletError(f"{folder} is a file, and should be a folder")
    scratch = folder / (f"{target.name}.{UNFINISHED}" if is_lone else UNFINISHED)
    with (
        explain_full_disk(target, "free some space, then run the same command to resume"),
        locked(scratch, f"another process is writing {target}"),
    ):
        run = _Run(output, folder, scratch, overwrite)
        try:
            run.finish(progress)
        finally:
            if not run.is_worth_keeping():
                shutil.rmtree(scratch, ignore_errors=True)  # NFS keeps the open lock's file for a moment


class _Run:
    def __init__(self, output: Output, folder: Path, scratch: Path, overwrite: bool) -> None:
        self.output, self.folder, self.overwrite = output, folder, overwrite
        self.draft, self.whole, self.journal = scratch / "draft", scratch / "whole", scratch / "journal.jsonl"
        layouts = [(name, file.header, file.size, len(file.steps)) for name, file in output.files.items()]
        self.job = hashlib.sha256(repr((output.sources, layouts)).encode()).hexdigest()

    def finish(self, progress: Progress | None) -> None:
        is_begun = next(read_journal(self.journal), None) == self.job
        if not (is_begun and self.whole.is_dir()):
            self._require_new(self.output.files)
            self._clear(keep=self.output.files if is_begun else ())
            if not is_begun:
                add_to_journal(self.job, self.journal)
            self.output.add_others(self.draft)
            self._require_new(_files_in(self.draft))
            self._fill(progress)
            self.draft.rename(self.whole)
        self._move()
        self.journal.unlink()

    def is_worth_keeping(self) -> bool:
        return len(list(read_journal(self.journal))) > 1

    def _require_new(self, files: Iterable[str]) -> None:
        for file in files:
            if (self.folder / file).exists() and not self.overwrite:
                raise GramletError(f"{self.folder / file} exists: pass --overwrite to replace it")

    def _clear(self, keep: Iterable[str]) -> None:
        if not keep:
            self.journal.unlink(missing_ok=True)
        shutil.rmtree(self.whole, ignore_errors=True)
        self.draft.mkdir(exist_ok=True)
        for file in set(_files_in(self.draft)).difference(keep):
            (self.draft / file).unlink()

    def _fill(self, progress: Progress | None) -> None:
        files = self.output.files
        begun = [path.stat().st_blocks * 512 for name in files if (path := self.draft / name).exists()]
        require_space(self.folder, sum(file.size for file in files.values()) - sum(begun))
        for name, file in files.items():
            write_at(self.draft / name, 0, file.header)
            os.truncate(self.draft / name, file.size)
        steps = {(name, n): step for name, file in files.items() for n, step in enumerate(file.steps)}
        done, advance = set(self._done()), Odometer(sum(step.work for step in steps.values()), progress)
        advance(sum(steps[key].work for key in done))
        for (name, number), step in steps.items():
            if (name, number) not in done:
                add_to_journal((name, number, list(self._write(name, step))), self.journal)
                advance(step.work)
        for name in _files_in(self.draft):
            sync(self.draft / name)

    def _write(self, name: str, step: Step) -> Iterator[tuple[int, int, str]]:
        try:
            for offset, data in step.pieces():
                write_at(self.draft / name, offset, data)
                yield offset, len(data), crc32(data)
        except GramletError as error:
            if not isinstance(error, OutageError):  # the same command would only fail again
                self.journal.unlink()
            raise

    def _done(self) -> Iterator[tuple[str, int]]:
        """After a power cut the journal may be ahead of the data, so trust only what reads back."""
        for name, number, spans in list(read_journal(self.journal))[1:]:
            if all(crc32(read_at(self.draft / name, at, size)) == checksum for at, size, checksum in spans):
                yield name, number

    def _move(self) -> None:
        files, last = _files_in(self.whole), list(self.output.files)[-1]
        if len(files) > 1:  # so that old files and new are never loaded together
            (self.folder / last).unlink(missing_ok=True)
        for file in sorted(files, key=lambda file: file == last):
            (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
            (self.whole / file).replace(self.folder / file)


def _files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
