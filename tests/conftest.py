import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mock_hub import MockHub

from gramlet._kernels import _native
from gramlet._pack import parts

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=_native.supported_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("GRAMLET_ISA", request.param)
    return request.param


@pytest.fixture
def small_parts(monkeypatch):
    """At width 64 and 2 bits: blocks of 64 rows and parts of 256, so small tables have several of each."""
    monkeypatch.setattr(parts, "BLOCK_VALUES", 4096)
    monkeypatch.setattr(parts, "MAX_PART_BYTES", 9000)


@pytest.fixture
def real_data():
    """Reads a file of real DeepSeek or Qwen data, which the repository does not carry."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"{SHARED_DATA} is absent")

    def read(name, parse=json.loads):
        return parse((SHARED_DATA / "checkpoints" / name).read_bytes())

    return read


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on this machine: `hub.publish("org/name", folder)`, then look at `hub.requests`."""
    from huggingface_hub import constants, hf_api

    with MockHub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "hub-assets"))
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        yield server


@pytest.fixture
def cli(tmp_path):
    """Runs the command in a fresh process, and checks its exit status."""

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "gramlet", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == status, result.stderr
        return result

    return run
