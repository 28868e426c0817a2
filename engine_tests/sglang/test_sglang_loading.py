"""What the plug-in refuses, and what it leaves alone."""

import pkgutil
import shutil
import subprocess
import sys

import pytest
from sglang.srt.arg_groups.engram_config import EngramConfig

from engine_tests.sglang.engine import embedding, flags, load
from engine_tests.toys import TOYS, edited_copy
from gramlet import GramletError
from gramlet._serving.sglang import seams

DEEPSEEK, QWEN = TOYS["deepseek"], TOYS["qwen"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"enable_memory_saver": True}, "--enable-memory-saver"),
        ({"enable_nvidia_megakernel": True}, "--enable-nvidia-megakernel"),
        ({"enable_amd_monokernel": True}, "--enable-amd-monokernel"),
        ({"enable_hi_engram": True}, "--enable-hi-engram"),
        ({"ple_offload_backend": "file"}, "--ple-offload-backend file"),
        ({"weight_cache_mode": "daemon"}, "--weight-cache-mode"),
        ({"startup_weight_load_mode": "overlap"}, "--startup-weight-load-mode"),
        ({"engram_config": EngramConfig(placement="cpu", replication="per_node")}, "replication"),
        ({"engram_config": EngramConfig(lookup="peer_read")}, "peer_read"),
    ],
)
def test_a_setting_is_refused(given, cause):
    with flags(**given), pytest.raises(GramletError, match=cause):
        load(DEEPSEEK.folder("cp"))


def test_another_loader_is_refused():
    with pytest.raises(GramletError, match="--load-format dummy"):
        load(QWEN.folder("cp"), load_format="dummy")


def test_a_ladder_is_refused(toy):
    with pytest.raises(GramletError, match="is a ladder"):
        load(toy.folder("ladder"))


def test_a_config_that_hashes_to_other_rows_is_refused(tmp_path):
    folder = edited_copy(
        QWEN.folder("cp"), tmp_path / "edited", lambda c: c["text_config"].update(ngram_vocab_size_base=300)
    )
    with pytest.raises(GramletError, match="but the engine's config describes"):
        load(folder)


def test_a_moved_seam_is_named_and_troubles_no_other_model(toy, monkeypatch):
    owner, _, name = list(seams.MODELS[toy.family])[-1].rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    with pytest.raises(GramletError, match=rf"sglang 1.0.1: .*{name} cannot be imported"):
        load(toy.folder("cp"))
    assert embedding(toy, load(toy.folder("original")), 1).weight.numel() > 0


def test_weights_cannot_be_updated():
    from sglang.srt.model_executor.model_runner_components import weight_updater

    refusal = weight_updater._unsupported_derived_weight_cache_error
    assert "on a pack" in refusal(load(QWEN.folder("cp")))
    assert refusal(load(QWEN.folder("original"))) is None


def test_weights_cannot_be_exported(tmp_path):
    from sglang.srt.model_executor.model_runner_components.weight_exporter import WeightExporter

    model = load(QWEN.folder("cp"))
    exporter = WeightExporter(tp_rank=0, tp_size=1, gpu_id=0, get_model_path=str, get_model=lambda: model)
    with pytest.raises(RuntimeError, match="cannot export"):
        exporter.save_sharded_model(str(tmp_path))


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_the_plug_in_hooks_the_loader_without_importing_it(is_imported_first):
    program = f"""
import sys
from sglang.srt.plugins import load_plugins
if {is_imported_first}:
    import sglang.srt.weight_cache.ipc_loader
load_plugins()
assert "gramlet" in sys.modules and ("{seams.LOADER}" in sys.modules) == {is_imported_first}
from sglang.srt.weight_cache.ipc_loader import _initialize_model
assert _initialize_model is sys.modules["{seams.LOADER}"]._initialize_model
assert hasattr(_initialize_model, "__wrapped__")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_scheduler_stages_no_rows():
    from sglang.srt.layers.engram_staging import EngramRowStager

    assert EngramRowStager.from_model(load(DEEPSEEK.folder("cp")), None, "cpu") is None


def test_a_draft_model_loads_from_the_same_folder(tmp_path):
    folder = shutil.copytree(QWEN.folder("cp"), tmp_path / "copy")
    load(folder)
    assert type(load(folder, is_draft_model=True)).__name__ == "Qwen4ExpForCausalLMMTP"
