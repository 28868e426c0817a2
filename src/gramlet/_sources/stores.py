"""Byte ranges of the files in a local folder or in a Hub repository at one commit."""

import os
import re
from pathlib import Path
from typing import Protocol

from gramlet._errors import GramletError
from gramlet._hub import hub_errors, is_hub_id

HUB_RETRIES = 8  # with back-off, about a minute


class Store(Protocol):
    location: str
    revision: str | None
    files: list[str]

    def size(self, file: str) -> int: ...

    def read(self, file: str, offset: int, length: int) -> bytes: ...

    def fetch(self, file: str) -> Path:
        """Where the whole file lies on this machine, after a download if it takes one."""

    def version(self, file: str) -> str:
        """Changes whenever the file may have."""


class LocalStore:
    """Reads rather than maps, so that a table's pages never count against the process."""

    revision: str | None = None

    def __init__(self, path: Path) -> None:
        self.location = path.resolve().name  # packs get shared, so not the whole path
        self.folder = path if path.is_dir() else path.parent
        has_company = path.is_dir() or path.suffix.lower() == ".gguf"  # which may be one of several splits
        self.files = sorted(entry.name for entry in self.folder.iterdir()) if has_company else [path.name]

    def size(self, file: str) -> int:
        return (self.folder / file).stat().st_size

    def read(self, file: str, offset: int, length: int) -> bytes:
        with (self.folder / file).open("rb") as stream:
            stream.seek(offset)
            data = stream.read(length)
        if len(data) != length:
            raise GramletError(f"{self.folder / file} is truncated: it ends before byte {offset + length:,}")
        return data

    def fetch(self, file: str) -> Path:
        return self.folder / file

    def version(self, file: str) -> str:
        status = (self.folder / file).stat()
        return f"{status.st_size}:{status.st_mtime_ns}"


class HubStore:
    """Range requests against one commit, so that a push during a long job cannot mix two tables."""

    def __init__(self, repo: str, revision: str | None) -> None:
        from huggingface_hub import model_info

        self.location = repo
        with hub_errors(f"{repo} is neither a local path nor a Hub model that can be reached"):
            info = model_info(repo, revision=revision)
        self.revision: str | None = info.sha
        self.files = sorted(sibling.rfilename for sibling in info.siblings or ())
        self._sizes: dict[str, int] = {}

    def size(self, file: str) -> int:
        if file not in self._sizes:
            self.read(file, 0, 1)
        return self._sizes[file]

    def read(self, file: str, offset: int, length: int) -> bytes:
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

        if length == 0:
            return b""
        wanted = f"{offset}-{offset + length - 1}"
        with hub_errors(f"could not read {file} of {self.location} from the Hub"):
            response = http_backoff(
                "GET",
                hf_hub_url(self.location, file, revision=self.revision),
                headers={**build_hf_headers(), "Range": f"bytes={wanted}", "Accept-Encoding": "identity"},
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
                max_retries=HUB_RETRIES,
            )
            hf_raise_for_status(response)
        served = re.fullmatch(rf"bytes {wanted}/(\d+)", response.headers.get("Content-Range", ""))
        if not served or len(response.content) != length:
            raise GramletError(f"the Hub answered with other bytes than {wanted} of {file}")
        self._sizes[file] = int(served[1])
        return response.content

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        with hub_errors(f"could not fetch {file} of {self.location} from the Hub"):
            return Path(hf_hub_download(self.location, file, revision=self.revision))

    def version(self, file: str) -> str:
        return str(self.revision)


def open_store(source: str | os.PathLike[str], revision: str | None = None) -> Store:
    if is_hub_id(source, revision):
        return HubStore(str(source), revision)
    if not Path(source).exists():
        raise GramletError(f"{source} does not exist")
    return LocalStore(Path(source))
