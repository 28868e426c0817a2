"""Read the files of a repository on the Hub, completely or by byte range."""

import io
import json
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

from gramlet._errors import GramletError
from gramlet._hub.cache import COMMIT, HubCache, cached_commit
from gramlet._hub.downloads import begun, download
from gramlet._hub.read_ahead import CHUNKS_AHEAD, ReadAhead, Span
from gramlet._hub.retries import Answer, describe, hub_failures, with_retries
from gramlet._util.files import read_at, require_space
from gramlet._util.threads import Workers, map_ahead

WEIGHTS = (".safetensors", ".gguf", ".npy")
DOWNLOADS = 8  # small files at once, as in the Hub's own client
SMALL_FILE = 2**25  # bytes; the download of a larger file can resume
SIBLINGS = 1000  # a model's summary may not list more files than this
HUB_ORIGINS = ("https://huggingface.co", "https://hf.co")  # a mirror may send a request on to these
EXPIRED = (400, 401, 404, 410)  # what some stores answer in place of 403, once a signature is too old


@dataclass
class Address:
    url: str  # for a large file, a signed one on another host, good for about an hour
    size: int | None
    etag: str | None
    has_served: bool = False


class Repository:
    """A repository pinned to one commit, so that a push during a long job cannot mix two tables.

    Each request is retried through an outage, and none is made for what the cache already has.
    """

    def __init__(self, repo: str, revision: str | None = None) -> None:
        self.location = repo
        self._cache, self.files = with_retries(
            f"{repo} is neither a local path nor a Hub model that can be reached",
            lambda: _open(repo, revision or "main"),
            first_contact=True,
        )
        self.revision: str | None = self._cache.commit
        self._sizes: dict[str, int] = {}
        self._addresses: dict[str, Address] = {}
        self._resolving: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._ahead: ReadAhead | None = None

    def size(self, file: str) -> int:
        if self.has_whole(file):
            return (self._cache.snapshot / file).stat().st_size
        if file not in self._sizes:
            noted = self._cache.recall("size", file) or self._cache.note(
                b"%d" % self._ask("read", file, lambda: self._request_size(file)), "size", file
            )
            self._sizes[file] = int(noted)
        return self._sizes[file]

    def read(self, file: str, offset: int, length: int) -> bytes:
        """Read a header or a sample and cache it, or read from the spans of `reading_through`."""
        if length == 0 or self.has_whole(file):
            return self.read_once(file, offset, length)
        return (
            (self._ahead and self._ahead.read(Span(file, offset, length)))
            or self._cache.recall(file, offset, length)
            or self._cache.note(self.read_once(file, offset, length), file, offset, length)
        )

    def read_once(self, file: str, offset: int, length: int) -> bytes:
        """Read bytes without caching them."""
        if length == 0:
            return b""
        if (end := offset + length) > self.size(file):
            raise GramletError(f"{file} of {self.location} is truncated: it ends before byte {end:,}")
        if self.has_whole(file):
            return read_at(self._cache.snapshot / file, offset, length)
        return self._ask("read", file, lambda: self._request(file, offset, length)[0])

    @contextmanager
    def reading_through(self, spans: Sequence[Span]) -> Iterator[None]:
        with Workers(CHUNKS_AHEAD) as workers:
            self._ahead = ReadAhead(self.read_once, spans, workers)
            try:
                yield
            finally:
                self._ahead = None

    def fetch(self, file: str) -> Path:
        """Download the entire file to the Hub's cache, and return its path in the commit's snapshot."""
        from huggingface_hub import hf_hub_download

        if blob := self._large_blob(file):
            download(partial(self.read_once, file), self.size(file), blob, self._cache.snapshot / file)
        return Path(
            self._ask("fetch", file, lambda: hf_hub_download(self.location, file, revision=self.revision))
        )

    def fetch_all(self, files: Iterable[str]) -> None:
        files = list(files)
        blobs = dict(zip(files, map_ahead(self._large_blob, files, DOWNLOADS, len(files)), strict=True))
        large = {file: blob for file, blob in blobs.items() if blob}
        held = sum(begun(blob).stat().st_size for blob in large.values() if begun(blob).exists())
        require_space(self._cache.snapshot, sum(map(self.size, large)) - held)
        list(map_ahead(self.fetch, (file for file in files if file not in large), DOWNLOADS, DOWNLOADS))
        for file in large:
            self.fetch(file)

    def version(self, file: str) -> str:
        return self._cache.commit

    def etag(self, file: str) -> str:
        """Identifies the file's contents, so it stays the same when a commit changes other files."""
        if not (noted := self._cache.recall("etag", file)):
            etag = self._ask("read", file, lambda: self._address(file).etag) or ""
            if not re.fullmatch(r"[\w-]+", etag):
                raise GramletError(f"the Hub gives {file} of {self.location} the unusable ETag {etag!r}")
            noted = self._cache.note(etag.encode(), "etag", file)
        return noted.decode()

    def has_whole(self, file: str) -> bool:
        return (self._cache.snapshot / file).is_file()

    def _large_blob(self, file: str) -> Path | None:
        """Where a large file of weights belongs, if it is still to be downloaded."""
        if not file.endswith(WEIGHTS) or self.has_whole(file) or self.size(file) <= SMALL_FILE:
            return None
        return None if (blob := self._cache.blob(self.etag(file))).exists() else blob

    def _ask(self, verb: str, file: str, request: Callable[[], Answer]) -> Answer:
        return with_retries(f"could not {verb} {file} of {self.location} from the Hub", request)

    def _address(self, file: str) -> Address:
        """Resolve a file's address once. Unlike a read, this counts against the Hub's rate limit."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        with self._resolving[file]:
            if not (address := self._addresses.get(file)):
                url = hf_hub_url(self.location, file, revision=self.revision)
                # Ask like a client without Xet, because Xet's own protocol serves only entire files.
                found = get_hf_file_metadata(url, headers={"Accept": "*/*"})
                address = self._addresses[file] = Address(
                    urljoin(url, found.location), found.size, found.etag
                )
            return address

    def _forget(self, file: str, address: Address) -> None:
        with self._resolving[file]:
            if self._addresses.get(file) is address:  # or another thread has its successor already
                del self._addresses[file]

    def _request_size(self, file: str) -> int:
        size = self._address(file).size
        return self._request(file, 0, 1)[1] if size is None else size

    def _request(self, file: str, offset: int, length: int) -> tuple[bytes, int]:
        """The bytes, and the size of their file."""
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers

        address = self._address(file)
        is_hub = urlsplit(address.url)[:2] in [
            urlsplit(url)[:2] for url in (constants.ENDPOINT, *HUB_ORIGINS)
        ]
        headers = build_hf_headers(token=None if is_hub else False, library_name="gramlet")
        headers |= {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", address.url, headers=headers, timeout=timeout) as response:
            # A 403 from the storage host may only mean an expired address. Only the Hub's own 403 is final.
            status = response.status_code
            has_expired = not is_hub and (status == 403 or (status in EXPIRED and address.has_served))
            if has_expired or status == 403:
                self._forget(file, address)
            if has_expired:
                raise ConnectionError(f"the signed address has expired, or was refused ({status})")
            response.raise_for_status()
            address.has_served = True
            return _read_range(response, offset, length)


def _read_range(response: Any, offset: int, length: int) -> tuple[bytes, int]:
    """Read the response. Its headers are checked first, because the body may be an entire file of 100 GB."""
    wanted, headers = f"{offset}-{offset + length - 1}", response.headers
    if served := re.fullmatch(rf"bytes {wanted}/(\d+)", headers.get("Content-Range", "")):
        size = int(served[1])
    elif (response.status_code, offset, headers.get("Content-Length")) == (200, 0, str(length)):
        size = length
    else:
        raise ValueError(
            f"{response.url.host} ignores byte ranges, and offered other bytes than {wanted}. "
            "Download the model with `hf download`, and run this again"
        )
    body, received = io.BytesIO(), 0
    for chunk in response.iter_bytes():
        if (received := received + body.write(chunk)) > length:
            raise ValueError(f"{response.url.host} sent more than the bytes {wanted}")
    if received < length:
        raise ConnectionError(f"the answer ended after {received:,} bytes of {length:,}")
    return body.getvalue(), size


def _open(repo: str, revision: str) -> tuple[HubCache, list[str]]:
    """The revision's commit and its files; as last seen on this machine, if the Hub cannot be asked."""
    from huggingface_hub import constants, list_repo_files, model_info
    from huggingface_hub.errors import HfHubHTTPError

    try:
        info = model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except hub_failures() as error:
        is_verdict = isinstance(error, HfHubHTTPError) and error.response.status_code in (400, 401, 403, 404)
        if is_verdict or not (commit := cached_commit(repo, revision)):
            raise
        if not (files := _known_files(cache := HubCache(repo, commit), constants.is_offline_mode())):
            raise
        if not constants.is_offline_mode():
            notice = (
                f"could not ask the Hub about {repo}: {describe(error)}. Using the cached commit {commit}."
            )
            logging.getLogger("gramlet").warning(notice)
        return cache, files
    if not (info.sha and COMMIT.fullmatch(info.sha)):
        raise ValueError(f"{constants.ENDPOINT} names no commit, so it is not a Hub")
    cache, files = HubCache(repo, info.sha), sorted(sibling.rfilename for sibling in info.siblings or ())
    if len(files) > SIBLINGS:
        files = json.loads(cache.recall("files") or b"[]") or sorted(list_repo_files(repo, revision=info.sha))
    cache.name_as(revision)
    if not cache.recall("files"):
        cache.note(json.dumps(files).encode(), "files")
    return cache, files


def _known_files(cache: HubCache, offline: bool) -> list[str]:
    """Offline, the cached files. In an outage, all files, or none if it is better to wait for the Hub."""
    listed, whole = json.loads(cache.recall("files") or b"[]"), cache.whole_files()
    if offline:
        return sorted({*whole, *(file for file in listed if cache.recall("size", file))})
    return listed or (whole if any(file.endswith(WEIGHTS) for file in whole) else [])
