"""The README's and the tutorial's code, run as a reader would, by `make test-examples`."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SET_UP = re.compile(r"pip install|^make ", re.MULTILINE)
SECONDS = 1500

pytestmark = pytest.mark.hub


def shape_of(text):
    """Figures depend a little on the CPU."""
    return " ".join(re.sub(r"\d+", "0", text).split())


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_code_runs_and_prints_what_the_page_shows(page, tmp_path):
    blocks = BLOCK.findall((ROOT / page).read_text())
    script = "".join(
        code if language == "sh" else f"python - <<'END'\n{code}END\n"
        for language, code in blocks
        if language in ("sh", "python") and not SET_UP.search(code)
    )
    model = re.search(r"^model=(\S+)", script, re.MULTILINE)[1]
    try:
        hf_hub_download(model, "config.json")
    except OSError as error:
        pytest.skip(f"the Hub does not serve {model}: {error}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        script = script.replace("8000", str(free.getsockname()[1]))

    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with (log := tmp_path / "log").open("w") as file:
        options = {"stdout": file, "stderr": file, "start_new_session": True}
        shell = subprocess.Popen(["bash", "-ec", script], cwd=tmp_path, env=variables, **options)
    try:
        assert shell.wait(SECONDS) == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    shown = [piece for language, text in blocks if language == "text" for piece in re.split("[\n…]", text)]
    printed = shape_of(log.read_text())
    assert shown and not [piece for piece in shown if shape_of(piece) not in printed], log.read_text()
