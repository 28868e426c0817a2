from pathlib import Path

import torch
from safetensors.torch import load_file
from stock_models import logits

import gramlet

FROZEN = Path(__file__).parents[1] / "frozen"


def test_the_first_attached_layout_still_runs():
    expected = load_file(FROZEN / "attached-v1-logits.safetensors")
    model = gramlet.load_model(FROZEN / "attached-v1")
    torch.testing.assert_close(logits(model, expected["tokens"]), expected["logits"], atol=1e-4, rtol=0)
