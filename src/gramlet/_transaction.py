"""The one way in which gramlet writes: atomically, resumably, and never over files that it did not write.

Work is done in a scratch folder, inside the output folder or beside a single output file. A commit moves the
files into place. If several files replace others, no single rename is enough, so each first becomes a
symbolic link:

    NAME -> gramlet-unfinished/current/NAME
    current -> old, which holds hard links to the old files

One rename then points `current` at the new files, for every reader at once, and they replace their links one
by one. The next transaction undoes a commit that stopped before that rename, and finishes any other.
"""

import errno
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from gramlet._errors import GramletError
from gramlet._util import system
from gramlet._util.files import (
    add_to_journal,
    explain_full_disk,
    locked,
    move_file,
    read_journal,
    remove_file,
    remove_tree,
    sync,
    user_cache,
)

SCRATCH = "gramlet-unfinished"  # it may be large, so it is not hidden
JOURNAL, NEW, OLD, CURRENT = "journal.jsonl", "new", "old", "current"
# The file that lists a commit's files: PLAN if the commit uses links, and DIRECT_PLAN if it does not.
PLAN, DIRECT_PLAN = "plan.json", "direct-plan.json"
NO_LINKS = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EMLINK)
WEIGHTS = ("*.safetensors", "*.gguf", "*.index.json", "pytorch_model*.bin")


class Earlier(NamedTuple):
    """The files of an earlier result. A transaction touches no others."""

    outdated: Collection[str] = ()  # these are replaced or removed
    replaceable: Collection[str] = ()  # these are replaced or kept


class Transaction:
    """Write the files of `folder` into `draft`, then `commit`. With a `file`, the output is only that file.

    `inputs` are the files and folders that the job reads.
    """

    def __init__(self, folder: Path, file: str | None = None, inputs: Iterable[Path] = ()) -> None:
        self.folder, self.target = folder, folder / file if file else folder
        self.scratch = folder / (f"{file}.{SCRATCH}" if file else SCRATCH)
        self.draft, self._journal = self.scratch / NEW, self.scratch / JOURNAL
        self._is_lone, self._inputs = file is not None, list(inputs)
        # whether to keep the scratch folder after a failure, even with an empty journal
        self.is_resumable = False

    @classmethod
    def of_file(cls, path: Path, inputs: Iterable[Path] = ()) -> Self:
        if not path.name or path.is_dir():
            raise GramletError(f"{path} is a folder, but the output must be a file")
        return cls(path.parent, path.name, inputs)

    def __enter__(self) -> Self:
        if self.folder.exists() and not self.folder.is_dir():
            raise GramletError(f"{self.folder} is a file, but the output must be a folder")
        refuse_input(self.target, self._inputs)
        self._made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        with ExitStack() as stack:
            stack.enter_context(
                explain_full_disk(self.target, "free some space, then run the job again to resume")
            )
            stack.callback(self._remove_empty_folders)
            stack.enter_context(locked(self.scratch, f"another process is writing {self.target}"))
            stack.push(self._tidy)
            self._recover()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @property
    def job(self) -> Any:
        """The job that an earlier run began, if any."""
        return next(read_journal(self._journal), None)

    def begin(self, job: Any = None) -> list[Any]:
        """Start or resume `job`. Returns the notes of an earlier run of it; any other draft is dropped."""
        if job is not None and job == self.job and self.draft.is_dir():
            return list(read_journal(self._journal))[1:]
        self._journal.unlink(missing_ok=True)
        remove_tree(self.draft)
        self.draft.mkdir()
        if job is not None:
            self.note(job)
        return []

    def note(self, entry: Any) -> None:
        """Record work that a later run need not repeat. A power cut may lose the work and keep the note."""
        add_to_journal(entry, self._journal)

    def abandon(self) -> None:
        self._journal.unlink(missing_ok=True)

    def is_done(self, job: object) -> bool:
        """Whether the folder holds what `commit` put there for this job, untouched."""
        with suppress(OSError, RuntimeError, ValueError):  # no receipt, no home or no such files
            names, digest = json.loads(self._receipt().read_bytes())
            return digest == _digest(job, self.folder, names)
        return False

    def check(self, names: Iterable[str], earlier: Earlier) -> None:
        """Raise if `names` would overwrite an input or someone else's file, or sit beside other weights."""
        ours, names = {*earlier.outdated, *earlier.replaceable}, list(names)
        read = {path.resolve() for path in self._inputs}
        for name in {*names, *earlier.outdated}:
            if (place := self.folder.resolve() / name) in read:
                raise GramletError(f"{place} is an input of this job, so it cannot be an output too")
        if not self._is_lone:
            for name in foreign_weights(self.folder, earlier):
                raise GramletError(
                    f"{self.folder} holds {name}, which belongs to another model: name a new folder"
                )
        for name in names:
            if name not in ours and os.path.lexists(self.folder / name):
                raise GramletError(f"{self.folder / name} is in the way, and gramlet did not write it")
        for name in {*names, *earlier.outdated}:
            _refuse_pinned(self.folder / name)

    def commit(self, last: str, earlier: Earlier, job: object = None) -> None:
        """Move the draft into place, and record `job` as done. `last` is the file that loaders require."""
        names = sorted(files_in(self.draft), key=lambda name: name == last)
        self.check(names, earlier)
        for path in (*(self.draft / name for name in names), self.draft):
            sync(path)
        if job is not None:
            self._write_receipt(json.dumps([names, _digest(job, self.draft, names)]))
        gone = [name for name in earlier.outdated if name not in names]
        names, gone = (list(dict.fromkeys(map(self._entry, own))) for own in (names, gone))
        gone = [name for name in gone if name not in names and os.path.lexists(self.folder / name)]
        replaces = gone or any(os.path.lexists(self.folder / name) for name in names)
        needs_links = replaces and len(names + gone) > 1
        if not (needs_links and system.HAS_SYMLINKS and self._switch_by_links(names, gone)):
            for name in names:  # a new file, or a link to an input
                _refuse_pinned(self.draft / name)
            self._write_plan(DIRECT_PLAN, names, gone)
        self._recover()

    def _entry(self, name: str) -> str:
        """The entry to replace for `name`. A link to a folder is replaced, and never written through."""
        above = reversed(Path(name).parents[:-1])
        return next((path.as_posix() for path in above if (self.folder / path).is_symlink()), name)

    def _switch_by_links(self, names: list[str], gone: list[str]) -> bool:
        """Switch to the new files atomically. Returns False, with nothing changed, if there are no links."""
        remove_tree(self.scratch / OLD)
        try:
            for name in names + gone:
                path, kept = self.folder / name, self.scratch / OLD / name
                kept.parent.mkdir(parents=True, exist_ok=True)
                if path.is_symlink():
                    kept.symlink_to(path.resolve())
                elif path.exists():
                    os.link(path, kept)
            self._point(self.scratch / CURRENT, OLD)
        except OSError as error:
            if error.errno in NO_LINKS:
                return False
            raise
        self._write_plan(PLAN, names, gone)
        for name in names + gone:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._point(self.folder / name, self._way_to_current(name))
        sync(self.folder)
        self._point(self.scratch / CURRENT, NEW)
        sync(self.scratch)
        return True

    def _point(self, link: Path, target: str) -> None:
        (fresh := self.scratch / "link").unlink(missing_ok=True)
        fresh.symlink_to(target)
        fresh.replace(link)

    def _way_to_current(self, name: str) -> str:
        return "../" * name.count("/") + f"{self.scratch.name}/{CURRENT}/{name}"

    def _write_plan(self, file: str, names: list[str], gone: list[str]) -> None:
        (fresh := self.scratch / "plan").write_text(json.dumps([names, gone]))
        sync(fresh)
        fresh.replace(self.scratch / file)
        sync(self.scratch)

    def _recover(self) -> None:
        """Finish a commit that has switched to the new files, and undo one that has not."""
        if not (plan := next(filter(Path.exists, (self.scratch / PLAN, self.scratch / DIRECT_PLAN)), None)):
            return
        names, gone = _read_plan(plan)
        if plan.name == PLAN and (self.scratch / CURRENT).readlink() == Path(OLD):
            for name in names + gone:
                path, kept = self.folder / name, self.scratch / OLD / name
                if path.is_symlink() and path.readlink() == Path(self._way_to_current(name)):
                    kept.replace(path) if os.path.lexists(kept) else self._unlink(name)
        else:
            self.is_resumable = False
            self.abandon()
            if plan.name == DIRECT_PLAN and (names[1:] or gone) and (self.draft / names[-1]).exists():
                self._unlink(names[-1])  # so that no reader takes a mixture
            for name in gone:
                self._unlink(name)
            for name in (name for name in names if (self.draft / name).exists()):
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                if (self.draft / name).is_dir():
                    (self.folder / name).unlink(missing_ok=True)
                move_file(self.draft / name, self.folder / name)
        sync(self.folder)
        plan.unlink()

    def _unlink(self, name: str) -> None:
        remove_file(self.folder / name)
        with suppress(OSError):  # not empty
            for parent in Path(name).parents[:-1]:
                (self.folder / parent).rmdir()

    def _tidy(self, failure: type[BaseException] | None, *details: object) -> None:
        self._recover()
        if failure and (self.is_resumable or len(list(read_journal(self._journal))) > 1):
            return
        remove_tree(self.scratch, ignore_errors=True)  # Windows and NFS keep the lock's file while it is open

    def _remove_empty_folders(self) -> None:
        for folder in (self.scratch, *self._made):
            with suppress(OSError):  # not empty, or gone
                folder.rmdir()

    def _write_receipt(self, text: str) -> None:
        """Record a finished job. If that fails, a second run asks whether to overwrite the output."""
        with suppress(RuntimeError):
            try:
                self._receipt().parent.mkdir(parents=True, exist_ok=True)
                self._receipt().write_text(text)
            except OSError as error:
                cache = next(filter(os.path.exists, self._receipt().parents))
                if error.errno == errno.ENOSPC and cache.stat().st_dev == self.folder.stat().st_dev:
                    raise

    def _receipt(self) -> Path:
        """The receipt's path. It is in the cache, so that an output's bytes do not depend on the job."""
        return user_cache() / "finished" / hashlib.sha256(os.fsencode(self.target.resolve())).hexdigest()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a draft path, which then replaces `target`. Only gramlet may use that name."""
    with Transaction(target.parent, target.name) as transaction:
        transaction.begin()
        yield (draft := transaction.draft / target.name)
        sync(draft)
        for path in (draft, target):
            _refuse_pinned(path)
        move_file(draft, target)


def write_text(text: str, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_bytes(text.encode())


def write_json(contents: Mapping[str, Any], path: Path) -> None:
    write_text(json_bytes(contents).decode(), path)


def json_bytes(contents: Mapping[str, Any]) -> bytes:
    return json.dumps(contents, indent=2).encode() + b"\n"


def refuse_input(target: Path, inputs: Iterable[Path]) -> None:
    for path in inputs if target.exists() else ():
        if path.exists() and target.samefile(path):
            raise GramletError(
                f"{target} is an input of this job, or a link to one, so it cannot be its output"
            )


def foreign_weights(folder: Path, earlier: Earlier) -> list[str]:
    """Weights that are not gramlet's. Beside an earlier result, only those that a loader prefers count."""
    ours = {*earlier.outdated, *earlier.replaceable}
    patterns = (
        ("model.safetensors",) if any(Path(name).match(p) for name in ours for p in WEIGHTS) else WEIGHTS
    )
    found = {path.name for pattern in patterns for path in folder.glob(pattern)}
    return sorted(found - ours - {"adapter_model.safetensors"})


def listing(folder: Path) -> list[str]:
    """The names in a folder as a reader should see them: during a commit, those of one result."""
    names = sorted(entry.name for entry in folder.iterdir() if not entry.name.endswith(SCRATCH))
    is_committing = (folder / SCRATCH / PLAN).exists() or (folder.parent / SCRATCH / PLAN).exists()
    return [name for name in names if (folder / name).exists()] if is_committing else names


def visible_files(folder: Path) -> list[str]:
    """The files that are not hidden. A folder without any counts as empty, like a new volume or clone."""
    return [name for name in listing(folder) if not name.startswith(".") and name != "lost+found"]


def refuse_unfinished(folder: Path) -> None:
    """Raise if the folder holds an unfinished job and no result yet."""
    if (scratch := folder / SCRATCH).is_dir():
        plan = scratch / DIRECT_PLAN
        is_moving = plan.exists() and not (folder / _read_plan(plan)[0][-1]).exists()
        if is_moving or not visible_files(folder):
            raise GramletError(f"{folder} is unfinished: run the job that writes it again")


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _read_plan(path: Path) -> tuple[list[str], list[str]]:
    """Read a commit's plan. The folder may come from anyone, so the plan must not point outside it."""
    try:
        names, gone = json.loads(path.read_bytes())
        folder = path.parents[1].resolve()
        if not names or not all(
            (folder / name).parent.resolve().is_relative_to(folder) for name in names + gone
        ):
            raise ValueError("it names a file elsewhere")
    except (TypeError, ValueError) as error:
        raise GramletError(f"{path} is damaged: {error}") from error
    return names, gone


def _refuse_pinned(path: Path) -> None:
    if system.is_pinned(path):
        raise GramletError(f"{path} is in use: close the program that has it open, then run the job again")


def _digest(job: object, folder: Path, names: Iterable[str]) -> str:
    files = [(name, (status := (folder / name).stat()).st_size, status.st_mtime_ns) for name in names]
    return hashlib.sha256(repr((job, files)).encode()).hexdigest()
