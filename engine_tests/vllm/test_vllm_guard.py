"""Unless the plug-in works, vLLM must not load an attached checkpoint."""

import pytest
from vllm import plugins

from engine_tests.vllm.engine import configure, load
from gramlet._attach.attached import GUARD_FILE

pytestmark = pytest.mark.unplugged


def check_guard(toy):
    with pytest.raises(FileNotFoundError, match=GUARD_FILE):
        load(configure(toy.folder("cp")))


def test_without_the_plug_in(toy):
    check_guard(toy)


def test_with_a_plug_in_that_cannot_hook_in(toy, monkeypatch, caplog):
    def fail():
        raise ImportError("vLLM has moved a module")

    monkeypatch.setattr("gramlet._serving.vllm.hooks.install", fail)
    monkeypatch.setattr(plugins, "plugins_loaded", False)
    monkeypatch.setenv("VLLM_PLUGINS", "gramlet")
    check_guard(toy)
    assert "vLLM has moved a module" in caplog.text
    load(configure(toy.folder("original")))
