import functools

import pytest

import gramlet


@pytest.fixture(scope="session")
def compressed(tmp_path_factory):
    """`compressed(kind)` gives a checkpoint's folder and its pack. Tests share them: edit copies."""
    from stock_models import KINDS, save_model

    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        checkpoint = save_model(folder / "checkpoint", kind)
        return checkpoint, gramlet.compress(checkpoint, folder / "pack", tensor=KINDS[kind][2], effort="fast")

    return make
