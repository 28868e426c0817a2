"""`system` on Linux and macOS. windows.py has the same names."""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

assert sys.platform != "win32"  # for mypy

HAS_SYMLINKS = True  # whether any user may make symbolic links, if the file system supports them
HOLDS_OPEN_FILES = False  # whether an open file is protected from being replaced or deleted
LIBRARY_SUFFIX = ".so"  # the suffix of a module that CMake builds, on macOS too
LONGEST_WAIT: float | None = None  # the longest single wait for a lock in seconds, so that Ctrl-C is noticed
PROBE_BYTES = 2**26  # a file system may fill a small hole


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "darwin":  # on macOS, fsync leaves the data in the drive's cache
            with suppress(OSError):  # the file system may support only fsync
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def set_size(path: Path, size: int) -> None:
    """Set a file's size, without writing the zeros that it gains."""
    os.truncate(path, size)


def add_hole(path: Path, size: int) -> bool:
    """Like `set_size`, but the zeros take no space. Returns False if the file system cannot do that."""
    if size > (probed := path.stat().st_size + PROBE_BYTES):
        set_size(path, probed)
        if bytes_on_disk(path.stat()) >= probed:
            return False
    set_size(path, size)
    return True


def bytes_on_disk(status: os.stat_result) -> int:
    return status.st_blocks * 512


def changed_at(path: Path, status: os.stat_result) -> int:
    """The time of its last change of any kind, even one that sets its other times back."""
    return status.st_ctime_ns


def is_held(path: Path) -> bool:
    """Whether a file could not be replaced or deleted at once."""
    return False


def is_pinned(path: Path) -> bool:
    """Whether a file could not even be moved."""
    return False


def plain_path(path: Path) -> Path:
    """A path to the same file, for a program that may not accept every character of its folder's name."""
    return path


def usable_ram() -> int:
    """The free RAM without /proc. This is all that is installed, since macOS compresses memory as needed."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def shell_name() -> str:
    """The kind of the user's shell, which decides how a command is quoted."""
    return "sh"


def preloading(library: Path) -> dict[str, str]:
    """The environment variables that make a program load `library` at startup. It may be empty."""
    if sys.platform == "darwin":
        entries = {"DYLD_INSERT_LIBRARIES": str(library)}
    else:  # LD_PRELOAD cannot hold a path with a space in it
        entries = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    return {name: ":".join(filter(None, (os.environ.get(name), own))) for name, own in entries.items()}


def become(words: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    # Python ignores these, and the program would inherit that
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(words[0], list(words), environment)


class InheritedPipe:
    """A pipe to or from a program, which opens `name` as a file. Put `inherited` in its `pass_fds`."""

    def __init__(self, mode: str) -> None:
        """`mode` is that of this process's end: "rb" or "wb"."""
        reading, writing = (os.fdopen(*end) for end in zip(os.pipe(), ("rb", "wb"), strict=True))
        self._ours, self._theirs = (reading, writing) if mode == "rb" else (writing, reading)
        self.name, self.inherited = f"/dev/fd/{self._theirs.fileno()}", [self._theirs.fileno()]

    def connect(self, program: subprocess.Popen) -> IO[bytes]:
        """Open this process's end. If the program exits without opening its own, the pipe acts as closed."""
        self._theirs.close()
        return self._ours

    def close(self) -> None:
        self._theirs.close()
        with suppress(OSError):  # what is left to write has no reader
            self._ours.close()


Pipe = InheritedPipe
