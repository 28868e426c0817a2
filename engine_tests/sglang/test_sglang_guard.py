"""Unless the plug-in works, SGLang must not load an attached checkpoint. It only logs a plug-in's failure."""

import pytest
from sglang.srt import plugins
from sglang.srt.plugins.hook_registry import HookRegistry

from engine_tests.sglang.engine import load, start
from gramlet._attach.attached import GUARD_FILE

pytestmark = pytest.mark.unplugged


def check_guard(toy):
    with pytest.raises(RuntimeError, match=GUARD_FILE):
        load(toy.folder("cp"))


def test_without_the_plug_in(toy):
    check_guard(toy)


@pytest.mark.parametrize(
    ("name", "broken", "logged"),
    [
        ("hooks.install", lambda: 1 / 0, "Failed to execute general plugin: gramlet"),
        ("seams.BUILD_MODEL", "sglang.srt.model_loader.loader:moved", "Failed to apply hooks"),
    ],
)
def test_with_a_plug_in_that_failed(toy, name, broken, logged, monkeypatch, caplog):
    start()
    monkeypatch.setattr(f"gramlet._serving.sglang.{name}", broken)
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setenv("SGLANG_PLUGINS", "gramlet")
    HookRegistry.reset()
    plugins.load_plugins()
    assert logged in caplog.text
    check_guard(toy)
    load(toy.folder("original"))
