"""Runs the code of a manual page as a reader would: in order, in one folder and one Python session."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NOT_RUN = re.compile(r"pip install|^make |^vllm |^gramlet-vllm-calibrate ")  # set-up, and what needs a GPU
SERVER = re.compile(r"^gramlet run .*(?:llama-server|transformers serve (\S+))")
DECIMAL = r"(\d+\.\d+)"
MARGIN = 1.5  # a model writes its own calibration text, so its figures depend a little on the CPU
SECONDS = 1500
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def is_printed(shown, printed, margin=MARGIN):
    """The words and integers must be the same, and each decimal must be within the margin."""
    pieces = re.split(DECIMAL, " ".join(shown.split()))
    pattern = DECIMAL.join(map(re.escape, pieces[::2]))

    def is_near(*figures):
        low, high = sorted(map(float, figures))
        return high <= margin * low

    found = re.finditer(pattern, " ".join(printed.split()))
    return any(all(map(is_near, pieces[1::2], match.groups())) for match in found)


def check_page(page, folder, variables=None, *programs, margin=MARGIN):
    """Returns what the page's code printed, which must include all the output that the page shows."""
    path = os.pathsep.join(map(str, (*programs, Path(sys.executable).parent, os.environ["PATH"])))
    command, variables = (
        [sys.executable, __file__, ROOT / page],
        os.environ | {"PATH": path} | (variables or {}),
    )
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": SECONDS}
    done = subprocess.run(command, cwd=folder, env=variables, **options)
    assert done.returncode == 0, done.stdout
    outputs = [text for kind, text in BLOCK.findall((ROOT / page).read_text()) if kind == "text"]
    shown = [piece for text in outputs for piece in re.split("[\n…]", text)]
    assert not [piece for piece in shown if not is_printed(piece, done.stdout, margin)], done.stdout
    return done.stdout


def ask_server(command, model, is_chat):
    """Starts the server, prints its answer to one question, and stops it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    question = {"messages": messages} if is_chat else {"prompt": "The capital of France is"}
    body = json.dumps({"model": model, **question, "max_tokens": 12, "temperature": 0}).encode()
    url, route = f"http://127.0.0.1:{port}", "chat/completions" if is_chat else "completions"
    request = urllib.request.Request(f"{url}/v1/{route}", body, {"Content-Type": "application/json"})
    with subprocess.Popen([*shlex.split(command), "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            deadline = time.monotonic() + 300
            while not is_up(url):
                assert server.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.1)
            answer = json.load(DIRECT.open(request, timeout=300))["choices"][0]
            answer = answer["message"]["content"] if is_chat else answer["text"]
            print(f"\nThe server says: {answer!r}", flush=True)
        finally:
            server.kill()


def is_up(url):
    try:
        DIRECT.open(f"{url}/health", timeout=10).close()
    except OSError:
        return False
    return True


def run_blocks(page):
    session = {"__name__": "__main__"}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, session)
            sys.stdout.flush()
        for command in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
            if server := SERVER.match(command):
                ask_server(command, server[1] or "model", "/v1/completions" not in page.read_text())
            elif not NOT_RUN.search(command):
                subprocess.run(command, shell=True, check=True)


if __name__ == "__main__":
    run_blocks(Path(sys.argv[1]))
