"""The first format of an Engram adapter. It pins the hash, the token map and every tensor's meaning."""

from pathlib import Path

import torch
from safetensors.torch import load_file

import gramlet

FROZEN = Path(__file__).parents[1] / "frozen"


def test_the_first_format_still_runs():
    expected = load_file(FROZEN / "engram-adapter-v1-logits.safetensors")
    logits = gramlet.load_model(FROZEN / "engram-adapter-v1")(expected["tokens"]).logits
    torch.testing.assert_close(logits, expected["logits"], atol=1e-3, rtol=0)
