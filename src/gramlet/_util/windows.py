"""`system` on Windows. posix.py says what each name means."""

import _winapi
import ctypes
import msvcrt
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_int64, sizeof
from ctypes.wintypes import DWORD, HANDLE
from pathlib import Path
from typing import IO, Any, NoReturn

assert sys.platform == "win32"  # for mypy, which then checks the rest only for Windows

HAS_SYMLINKS = False  # they need an administrator, or Developer Mode
HOLDS_OPEN_FILES = True
LIBRARY_SUFFIX = ".dll"
LONGEST_WAIT: float | None = 0.1
SCANNER_SECONDS = 2  # how long a virus scanner or an indexer may hold a file

# Microsoft's names and values.
DELETE, FILE_READ_ATTRIBUTES, FILE_SHARE_ALL = 0x10000, 0x80, 7
FILE_FLAG_BACKUP_SEMANTICS = 0x02000000
FILE_BASIC_INFO, FILE_END_OF_FILE_INFO, FSCTL_SET_SPARSE = 0, 6, 0x900C4
ERROR_INVALID_FUNCTION, ERROR_SHARING_VIOLATION, ERROR_NOT_SUPPORTED = 1, 32, 50
JOB_OBJECT_EXTENDED_LIMIT_INFORMATION, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = 9, 0x2000
PIPE_ACCESS_OUTBOUND, PIPE_REJECT_REMOTE_CLIENTS = 2, 8

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = _kernel.CreateJobObjectW.restype = ctypes.c_ssize_t


def _call(function: str, *arguments: Any) -> int:
    if (result := getattr(_kernel, function)(*arguments)) in (0, -1):
        raise ctypes.WinError(ctypes.get_last_error())
    return result


@contextmanager
def _opened(path: Path, access: int, sharing: int = FILE_SHARE_ALL) -> Iterator[HANDLE]:
    how = _winapi.OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS
    try:
        handle = _call("CreateFileW", str(path), access, sharing, None, *how, None)
        try:
            yield HANDLE(handle)
        finally:
            _winapi.CloseHandle(handle)
    except OSError as error:
        error.filename = str(path)
        raise


def sync(path: Path) -> None:
    """NTFS logs a folder's changes in order. A file can be flushed only by one who may write to it."""
    if path.is_dir():
        return
    try:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    except PermissionError:
        if path.stat().st_nlink == 1:  # otherwise it is a link to a finished file, which may be in use
            raise


def set_size(path: Path, size: int) -> None:
    """Set the size through the Windows API, because os.truncate would write the zeros."""
    with _opened(path, _winapi.GENERIC_WRITE) as file:
        _call("SetFileInformationByHandle", file, FILE_END_OF_FILE_INFO, byref(c_int64(size)), 8)


def add_hole(path: Path, size: int) -> bool:
    try:
        with _opened(path, _winapi.GENERIC_WRITE) as file:
            _call("DeviceIoControl", file, FSCTL_SET_SPARSE, None, 0, None, 0, byref(DWORD()), None)
    except OSError as error:
        if error.winerror in (ERROR_INVALID_FUNCTION, ERROR_NOT_SUPPORTED):
            return False
        raise
    set_size(path, size)
    return True


def bytes_on_disk(status: os.stat_result) -> int:
    """Windows reserves space for an entire file, unless it was made by `add_hole`."""
    return status.st_size


def changed_at(path: Path, status: os.stat_result) -> int:
    """Ask for the change time, because st_ctime is the creation time on Windows."""
    times = (c_int64 * 5)()  # created, read, written, changed; then its attributes
    with _opened(path, FILE_READ_ATTRIBUTES) as file:
        _call("GetFileInformationByHandleEx", file, FILE_BASIC_INFO, times, sizeof(times))
    return times[3]


def is_held(path: Path) -> bool:
    """Whether the file is open somewhere, under any of its names, or is read-only."""
    return path.is_file() and (_conflicts(path, sharing=0) or not os.access(path, os.W_OK))


def is_pinned(path: Path) -> bool:
    """Most programs open files so that they cannot be moved. gramlet does not open a pack that way."""
    deadline = time.monotonic() + SCANNER_SECONDS
    while (pinned := _conflicts(path, FILE_SHARE_ALL)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return pinned


def _conflicts(path: Path, sharing: int) -> bool:
    try:
        with _opened(path, DELETE, sharing):
            return False
    except OSError as error:
        return error.winerror == ERROR_SHARING_VIOLATION


def plain_path(path: Path) -> Path:
    """Use the folder's short name if it has one, because many programs read arguments in a code page."""
    short = ctypes.create_unicode_buffer(2**15)
    if str(path.parent).isascii() or not _kernel.GetShortPathNameW(str(path.parent), short, len(short)):
        return path
    return Path(short.value, path.name)


def usable_ram() -> int:
    status = (c_int64 * 8)(64)  # MEMORYSTATUSEX, which begins with its size
    _call("GlobalMemoryStatusEx", status)
    return status[2]  # ullAvailPhys, which counts the file cache as free


def shell_name() -> str:
    from shellingham import ShellDetectionFailure, detect_shell

    try:
        name, _ = detect_shell()
    except (ShellDetectionFailure, OSError):
        return "powershell"  # which Windows Terminal opens
    return {"cmd": "cmd", "powershell": "powershell", "pwsh": "powershell"}.get(name, "sh")


def preloading(library: Path) -> dict[str, str]:
    return {}


def become(words: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Windows cannot replace a process. So wait for the program, and end it if this process is killed."""
    job = HANDLE(_call("CreateJobObjectW", None, None))
    limits = (c_int64 * 18)(0, 0, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE)
    _call("SetInformationJobObject", job, JOB_OBJECT_EXTENDED_LIMIT_INFORMATION, limits, sizeof(limits))
    _call("AssignProcessToJobObject", job, HANDLE(_winapi.GetCurrentProcess()))
    program = subprocess.Popen(words, env=environment)
    for interrupt in (signal.SIGINT, signal.SIGBREAK):  # the console sends them to the program too
        signal.signal(interrupt, signal.SIG_IGN)
    os._exit(ctypes.c_int(program.wait()).value)


class NamedPipe:
    def __init__(self, mode: str) -> None:
        self.name, self._their_mode = rf"\\.\pipe\gramlet-{uuid.uuid4().hex}", "wb" if mode == "rb" else "rb"
        self.inherited: list[int] = []
        direction = _winapi.PIPE_ACCESS_INBOUND if mode == "rb" else PIPE_ACCESS_OUTBOUND
        self._handle = _winapi.CreateNamedPipe(
            self.name,
            direction | _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE,
            PIPE_REJECT_REMOTE_CLIENTS,
            *(1, 2**16, 2**16, 0, _winapi.NULL),  # one client, the buffers, and the usual timeout and rights
        )
        self._ours: IO[bytes] = os.fdopen(msvcrt.open_osfhandle(self._handle, os.O_NOINHERIT), mode)

    def connect(self, program: subprocess.Popen) -> IO[bytes]:
        def end_the_wait() -> None:
            program.wait()
            with suppress(OSError):  # it has had its one client
                Path(self.name).open(self._their_mode).close()

        threading.Thread(target=end_the_wait, daemon=True).start()
        _kernel.ConnectNamedPipe(HANDLE(self._handle), None)  # which fails if the client has come already
        return self._ours

    def close(self) -> None:
        with suppress(OSError):
            self._ours.close()


Pipe = NamedPipe
