"""A real llama-server on loopback."""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

GRAMLET = [sys.executable, "-m", "gramlet"]
START_SECONDS = 300
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Stopped(Exception):
    """The server ended without ever being healthy. The argument is its log."""


class Server:
    def __init__(self, *command, **process_options):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self._url, self._log = f"http://127.0.0.1:{port}", tempfile.TemporaryFile("a+")  # noqa: SIM115
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self.process = subprocess.Popen(words, stdout=self._log, stderr=subprocess.STDOUT, **process_options)

    def __enter__(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                DIRECT.open(f"{self._url}/health", timeout=10).close()
                return self
            except OSError:
                time.sleep(0.02)
        log = self.log
        self.__exit__()
        raise Stopped(log)

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def post(self, path, **body):
        request = urllib.request.Request(
            self._url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with DIRECT.open(request, timeout=600) as response:
            return json.load(response)

    def complete(self, prompt, tokens=16, **options):
        """Greedy, and from nothing that an earlier request left."""
        greedy = {"temperature": 0, "ignore_eos": True, "cache_prompt": False, "return_tokens": True}
        return self.post("/completion", prompt=prompt, n_predict=tokens, **greedy | options)

    def memory(self, field):
        """Bytes, of a field of /proc/PID/status."""
        status = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(f"{field}:"))
