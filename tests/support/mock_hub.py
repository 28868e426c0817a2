"""Enough of the Hub's HTTP interface to serve folders on the loopback address."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    revision: str
    file: str
    bytes: int


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repo, revision) -> (commit, folder)
        self.requests = []
        self.faults = []  # used up by the next downloads: a status, "drop" or "whole"

    def publish(self, repo, folder):
        """Make `folder` the new head of main, and return its commit."""
        commit = hashlib.sha1(f"{repo}{len(self.commits)}".encode()).hexdigest()
        self.commits[repo, "main"] = self.commits[repo, commit] = commit, folder
        return commit

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?", path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        match = api or download
        if not match or (match[1], match[3] or "main") not in self.server.commits:
            return self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        commit, folder = self.server.commits[match[1], match[3] or "main"]
        files = {p.relative_to(folder).as_posix(): p for p in sorted(folder.rglob("*")) if p.is_file()}
        if download:
            return self._download(commit, match[3], match[4], files)
        listing = {"id": match[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if match[2] == "tree":
            listing = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": _etag(file.read_bytes())}
                for name, file in files.items()
            ]
        return self._send(200, json.dumps(listing).encode())

    do_HEAD = do_GET

    def _download(self, commit, revision, name, files):
        headers = {"X-Repo-Commit": commit}
        if name not in files:
            return self._send(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            return self._send(fault)
        data, status = files[name].read_bytes(), 200
        headers["ETag"] = _etag(data)
        if (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))) and fault != "whole":
            first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            data, status = data[first : last + 1], 206
        if self.command == "GET":
            self.server.requests.append(Request(revision, name, len(data)))
        return self._send(status, data, headers, drop=fault == "drop")

    def _send(self, status, body=b"", headers=None, drop=False):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if drop else body)

    def log_message(self, *arguments):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()
