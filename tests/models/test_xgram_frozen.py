"""Files of the first format that had X-GRAM. They pin the routing, the folding and every tensor's meaning."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gramlet

FROZEN = Path(__file__).parents[1] / "frozen" / "xgram-v1"
LOADERS = {
    "model": lambda: gramlet.load_model(FROZEN / "model"),
    "pack": lambda: gramlet.load_model(FROZEN / "model", FROZEN / "pack"),
    "adapter": lambda: gramlet.load_model(FROZEN / "adapter", base=gramlet.load_model(FROZEN / "base")),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_first_format_still_runs(kind):
    expected = load_file(FROZEN / "logits.safetensors")
    logits = LOADERS[kind]()(expected["tokens"]).logits
    torch.testing.assert_close(logits, expected[kind], atol=1e-3, rtol=0)
