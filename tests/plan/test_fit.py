"""`plan` on a given machine."""

import json
import re
import shlex
from pathlib import Path

import layouts
import numpy as np
import pytest
from ggufs import TABLE, outline, save_gguf

import gramlet
from gramlet import GramletError
from gramlet._plan import plan

ROWS = 420 + 508  # of the small DeepSeek checkpoint's two tables
ROOMY = {"gpu_memory": 80, "host_memory": 80}


@pytest.fixture(autouse=True)
def quick_trials(monkeypatch):
    monkeypatch.setattr(plan, "TRIAL_VALUES", 1)
    monkeypatch.setattr(plan, "ROWS_PER_THREAD", 4)


@pytest.fixture(autouse=True)
def separate_memories(monkeypatch):
    """Whatever runs the tests."""
    monkeypatch.setattr("gramlet._plan.machine.own_unified_bytes", lambda: None)


@pytest.fixture
def model(tmp_path, rng):
    layouts.deepseek(tmp_path / "model", rng)
    return tmp_path / "model"


@pytest.fixture
def gguf(tmp_path, rng):
    """The backbone has 1.01 MB, and a pack of 2 bits 0.21."""
    keys, tensors = outline("qwen", rng)
    tensors |= {TABLE: rng.standard_normal((5000, 160), np.float32), "experts": np.zeros(250_000, np.float32)}
    return save_gguf(tmp_path / "repo/m-Q8_0.gguf", keys, tensors)


def options_of(source, **arguments):
    options = gramlet.plan(source, threads=1, **arguments)["fit"]["options"]
    return {(option["flags"], option["placement"]): option for option in options}


def suggestions(options):
    return [key for key, option in options.items() if option["suggested"]]


def test_sizes_are_those_of_the_files_and_of_real_packs(model, tmp_path):
    backbone = sum(path.stat().st_size for path in model.glob("*.safetensors")) - ROWS * 264
    options = options_of(model, gpus=2, gpu_memory="1GiB", host_memory="2 MB")
    assert options[None, "pinned"]["host_bytes"] == ROWS * 264
    assert options["--bits 2", "pinned"]["gpu_bytes"] == -(-backbone // 2)

    ladder = options["--ladder 3", "cuda"]
    (pack := tmp_path / "pack").mkdir()
    tables = gramlet.inspect(gramlet.compress(model, pack, ladder=3, effort="fast").path)["tables"]
    first_level = sum(table["first_level_bytes"] for table in tables)
    assert ladder["gpu_bytes"] == -(-(backbone + first_level) // 2) == 2**30 - ladder["gpu_free_bytes"]
    assert (ladder["host_bytes"], ladder["freed_bytes"]) == (ROWS * 2 * 34, ROWS * 264 - first_level)


@pytest.mark.parametrize(
    ("gpu", "host", "suggested"),
    [
        # The backbone is 136 kB. Level 1 is 40 kB, 2-bit CP 69 kB, and each deeper level 32 kB.
        ("0.25MB", "0.11MB", [("--bits 2", "cuda"), ("--ladder 4", "cuda")]),
        ("0.23MB", "0.10MB", [("--bits 2", "pinned"), ("--ladder 3", "cuda")]),
        ("0.23MB", 0, [("--bits 1", "cuda")]),
        ("0.15MB", 80, []),
    ],
)
def test_suggestions_follow_the_memory(gpu, host, suggested, model):
    options = options_of(model, gpu_memory=gpu, host_memory=host)
    assert suggestions(options) == suggested
    assert not options[None, "cuda"]["fits"]


def test_a_ladder_too_large_to_pin_whole_is_calibrated_on_the_gpus(model):
    options = options_of(model, gpu_memory=80, host_memory="0.11MB")
    assert "cpu_offload" in options["--ladder 4", "cuda"]["commands"][2]
    assert "cpu_offload" not in options["--ladder 2", "cuda"]["commands"][2]


@pytest.mark.parametrize("write", [layouts.deepseek, layouts.qwen])
def test_the_engines_commands_are_the_documented_ones(write, tmp_path, rng):
    manual = re.sub(r" \\\n +", " ", (Path(__file__).parents[2] / "docs/how-to/engines.md").read_text())
    write(tmp_path / "MODEL", rng)
    options = options_of(tmp_path / "MODEL", gpus=4, **ROOMY)
    for command in options["--ladder 4", "cuda"]["commands"][2:]:
        assert command.replace(f"{tmp_path}/", "") in manual
    for placement in ("cuda", "pinned"):
        *_, vllm, sglang = options["--bits 2", placement]["commands"]
        assert vllm in manual and ("cpu_offload" in vllm) == (placement == "cuda")
        start, flags = sglang.removeprefix("# or: ").split(" 4")
        assert start in manual and flags.strip() in manual
        assert bool(re.search(r"cpu| --ple", flags)) == (placement == "pinned")


def test_the_printed_commands_make_a_checkpoint(model, cli, tmp_path):
    source = model.rename(tmp_path / "my model")
    printed = cli("plan", source, "--gpus", 2, "--gpu-memory", "80GB", "--host-memory", 128).stdout
    assert re.search(r"--ladder 4 +cuda \+ pinned +yes", printed)
    title = "Recommended: --bits 2, with the placement cuda\n"
    compress, attach, serve = printed.split(title)[1].splitlines()[:3]
    for command in (compress, attach):
        cli(*shlex.split(command)[1:])
    assert (tmp_path / shlex.split(serve)[2] / "pack" / "manifest.json").is_file()


def test_heads_that_vllm_cannot_split_leave_sglang(model):
    fit = gramlet.plan(model, gpus=3, **ROOMY)["fit"]
    assert "4 hash heads among 3 GPUs" in fit["note"]
    (suggested,) = (option for option in fit["options"] if option["suggested"])
    assert suggested["commands"][-1].startswith("sglang serve")
    assert not any("vllm " in command for option in fit["options"] for command in option["commands"])


def test_a_table_that_no_engine_serves_lies_on_one_gpu(tmp_path, rng):
    np.save(tmp_path / "t.npy", rng.normal(size=(1000, 256)))
    option = options_of(tmp_path / "t.npy", tensor="t", gpus=4, **ROOMY)["--bits 2", "cuda"]
    assert option["gpu_bytes"] == 66_000
    assert option["commands"][0].endswith("--bits 2 --tensor t")
    assert option["commands"][1].endswith('.to("cuda")')


def test_an_absent_backbone_is_sized_from_the_index_or_not_at_all(model):
    (model / "model-00001-of-00003.safetensors").unlink()
    assert "fit" not in gramlet.plan(model)
    with pytest.raises(GramletError, match=r"lacks model-00001.*no total_size"):
        gramlet.plan(model, **ROOMY)
    index = model / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"metadata": {"total_size": 10**9}}))
    assert gramlet.plan(model, **ROOMY)["fit"]["backbone_bytes"] == 10**9 - ROWS * 264


@pytest.mark.parametrize(
    ("gpu", "host", "on_gpu", "suggested"),
    [
        (None, 2.0, 0, [("--bits 2", "ram")]),
        (None, 1.2, 0, [("--bits 2", "disk")]),
        (None, 1.0, 0, []),
        (1, 0.6, 850_000, [("--bits 2", "ram")]),
        (2, 0.1, None, [("--bits 2", "disk")]),
    ],
)
def test_llama_cpp_splits_a_backbone_between_gpu_and_host(gpu, host, on_gpu, suggested, gguf, hub):
    """Sizes are in MB."""
    size = gguf.stat().st_size
    backbone = size - 5000 * 160 * 4
    hub.publish("org/model", gguf.parent)
    options = options_of("org/model:Q8_0", gpu_memory=gpu and f"{gpu}MB", host_memory=f"{host}MB")
    assert suggestions(options) == suggested
    held = options["--bits 2", "ram"]
    assert held["gpu_bytes"] == (backbone if on_gpu is None else on_gpu)
    assert held["gpu_bytes"] + held["host_bytes"] == held["costs"]["disk_bytes"]
    assert held["costs"]["disk_bytes"] == pytest.approx(backbone + 5000 * 42, rel=0.01)
    assert held["costs"]["download_bytes"] == size and held["costs"]["seconds"] >= size / 5e7 - 1e-9
    assert held["commands"][0] == "gramlet shrink org/model:Q8_0 attached --bits 2"


def test_unified_memory_is_counted_once(model):
    """The backbone is 136 kB. The pack has 69 kB at 2 bits and 40 at 1, and either memory could hold it."""
    sizes = {"gpu_memory": "0.22MB", "host_memory": "0.22MB"}
    assert suggestions(options_of(model, **sizes)) == [("--bits 2", "pinned"), ("--ladder 4", "cuda")]
    options = options_of(model, **sizes, unified_memory=True)
    assert suggestions(options) == [("--bits 1", "cuda")]
    for flags in (None, "--bits 1", "--bits 2"):
        on_gpu, pinned = options[flags, "cuda"], options[flags, "pinned"]
        assert on_gpu["gpu_bytes"] == on_gpu["host_bytes"] == 220_000 - on_gpu["gpu_free_bytes"]
        for key in ("host_bytes", "gpu_free_bytes", "freed_bytes", "fits"):
            assert pinned[key] == on_gpu[key]
    ladder = options["--ladder 3", "cuda"]
    assert ladder["host_bytes"] == ladder["costs"]["disk_bytes"] == ladder["gpu_bytes"] + ROWS * 2 * 34
    assert ladder["host_bytes"] + ladder["freed_bytes"] == options[None, "cuda"]["host_bytes"]


def test_machines_with_unified_memory_share_a_model(model):
    one, two = (options_of(model, gpus=gpus, host_memory="0.13MB", unified_memory=True) for gpus in (1, 2))
    assert suggestions(one) == [] and suggestions(two) == [("--bits 2", "cuda"), ("--ladder 2", "cuda")]
    assert two["--bits 2", "pinned"]["host_bytes"] == -(-one["--bits 2", "pinned"]["host_bytes"] // 2)


def test_a_limit_on_the_gpus_part_of_unified_memory_holds(model):
    options = options_of(model, gpu_memory="0.17MB", host_memory=1, unified_memory=True)
    assert suggestions(options) == [("--bits 2", "pinned")]


@pytest.mark.parametrize(("size", "placement"), [("1.5MB", "ram"), ("1.3MB", "disk"), ("1.1MB", None)])
def test_on_unified_memory_only_the_disk_relieves_llama_cpp(size, placement, gguf):
    options = options_of(gguf, gpu_memory=size, host_memory=size, unified_memory=True)
    assert suggestions(options) == [("--bits 2", placement)] * bool(placement)


def test_the_command_says_that_the_host_frees_nothing(model, cli):
    printed = cli("plan", model, "--gpus", 2, "--host-memory", "128GB", "--unified-memory").stdout
    words = " ".join(printed.split())
    assert "has 2 x 128.0 GB of unified memory" in words and "weights take 85% of it." in words
    assert "moving a table to the host frees nothing" in words and "of host" not in words


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"gpus": 4, "host_memory": 80}, "the memory of each GPU"),
        ({"gpu_memory": 80}, "pass the host memory"),
        ({"unified_memory": True}, "pass the host memory"),
        (ROOMY | {"gpus": -1}, "gpus must be an integer"),
        (ROOMY | {"gpu_memory": "lots"}, "the GPU memory must be a size"),
        (ROOMY | {"host_memory": -1}, "the host memory must be a size"),
        (ROOMY | {"host_memory": float("nan")}, "the host memory must be a size"),
    ],
)
def test_a_bad_machine_is_refused_before_the_source_is_opened(machine, message):
    with pytest.raises(GramletError, match=message):
        gramlet.plan("none.npy", **machine)
