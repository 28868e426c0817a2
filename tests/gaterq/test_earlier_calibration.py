"""Release 0.2 counted every weight file of a folder in the fingerprint that names a calibration."""

import shutil

import torch
from safetensors.torch import save_file

import gramlet


def test_a_calibration_that_counted_an_unrelated_file_still_opens(world, tmp_path, monkeypatch):
    model = shutil.copytree(world("engram").model, tmp_path / "model")
    save_file({"probe": torch.ones(4, 4)}, model / "probe.safetensors")
    ladder = gramlet.compress(model, tmp_path / "ladder", ladder=2, effort="fast")
    with monkeypatch.context() as earlier:
        earlier.setattr("gramlet._attach.backbone.foreign_files", lambda checkpoint: set())
        gramlet.calibrate(model, ladder.path, text=world("engram").text, context=16)
    loaded = gramlet.load_model(model, ladder.path, bits_read=1.5)
    loaded(torch.randint(2, 16, (8, 16), generator=torch.Generator().manual_seed(0)))
    assert all(1 < table.counters()["bits_read"] < 2 for table in loaded.pack_tables.values())
