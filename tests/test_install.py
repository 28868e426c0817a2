"""The package as a user gets it: outside the checkout, and without torch."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_wheel_built_from_the_git_url_compresses_without_torch(tmp_path, rng):
    def run(*command, status=0):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "wheel", "--no-deps", f"git+{ROOT.as_uri()}")
    run("env/bin/pip", "install", *tmp_path.glob("gramlet-*.whl"))
    assert "No module named 'torch'" in run("env/bin/python", "-c", "import torch", status=1).stderr

    np.save(tmp_path / "t.npy", rng.normal(size=(500, 256)))
    run("env/bin/gramlet", "compress", "t.npy", "pack")
    assert (
        json.loads(run("env/bin/gramlet", "inspect", "pack", "--json").stdout)["tables"][0]["error"] < 0.072
    )
