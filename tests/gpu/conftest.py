"""These tests run on a GPU where there is one, and otherwise on the CPU in Triton's interpreter."""

import numpy as np
import pytest
import torch

import gramlet


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """Where tables in "cuda" and "pinned" take their ids."""
    monkeypatch.setenv("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
    pytest.importorskip("triton")
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def ladder(tmp_path, rng, small_parts):
    """600 x 64 on disk: centred, with a zero row, in several parts."""
    rows = rng.normal(1, 1, (600, 64))
    rows[7] = 0
    np.save(tmp_path / "t.npy", rows)
    return gramlet.compress(tmp_path / "t.npy", tmp_path / "pack", ladder=4, effort="fast")["t"]
