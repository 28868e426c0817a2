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


def test_an_attached_ladder_keeps_its_calibration():
    expected = load_file(FROZEN / "attached-ladder-v1-logits.safetensors")
    model = gramlet.load_model(FROZEN / "attached-ladder-v1", bits_read=expected["bits_read"].item())
    torch.testing.assert_close(model(expected["tokens"]).logits, expected["logits"], atol=1e-3, rtol=0)
