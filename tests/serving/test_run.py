"""`gramlet run` and `register`, with scripts in the place of llama.cpp and its bindings."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import gguf
import pytest
from ggufs import TABLE, outline, save_gguf

import gramlet
from gramlet import GramletError
from gramlet._llama.program import LOADED, UNKNOWN_MODEL
from gramlet._util import system

DRAFT, ANY, LAZY = "--override-tensor-draft", "--override-tensor", "--lazy-mode"


@pytest.fixture
def model(tmp_path, rng, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = save_gguf(tmp_path / "m.gguf", *outline("deepseek", rng), per_split=3)
    pack = gramlet.compress(source, tmp_path / "pack", ladder=2, effort="fast")
    return gramlet.attach(source, pack, tmp_path / "attached") / "model.gguf"


@pytest.fixture
def server(tmp_path):
    def make(*known, loads_with="--help"):
        path = tmp_path / "llama-server"
        script = (
            f'echo {" ".join(known)}; case " $* $LD_PRELOAD " in *" {loads_with} "*) echo "{LOADED}";; esac'
        )
        path.write_text(f'#!/bin/sh\n{script}\necho "$PPID $*"; exit 7\n')
        path.chmod(0o755)
        return path

    return make


def words(*command, **options):
    """From the program on."""
    printed = shlex.split(gramlet.run(command, dry_run=True, **options))
    return printed[printed.index(str(command[0])) :]


@pytest.mark.parametrize(
    ("known", "loads_with", "added"),
    [
        ([DRAFT, ANY, LAZY], "--help", [LAZY, "on"]),
        ([DRAFT, ANY, LAZY], DRAFT, [DRAFT, "^$=CPU", LAZY, "on"]),
        ([ANY], "libgramlet-ggml.so", []),  # preloaded, since an override would turn off --fit
    ],
)
def test_only_the_flags_that_a_build_needs_are_added(model, server, known, loads_with, added):
    assert words(server(*known, loads_with=loads_with), "--model", model, "-c", "9")[3:] == [
        "-c",
        "9",
        *added,
    ]


def test_the_users_overrides_cannot_move_the_table(model, server, monkeypatch):
    assert words(server(), "-m", model, "-ot", ".*=CUDA0")[3:] == ["-ot", f"{TABLE}=CPU,.*=CUDA0"]
    monkeypatch.setenv("LLAMA_ARG_OVERRIDE_TENSOR", "a=CUDA0")
    assert f"OVERRIDE_TENSOR={TABLE}=CPU,a=CUDA0 " in gramlet.run([server(), "-m", model], dry_run=True)


@pytest.fixture
def published(model, hub, tmp_path):
    """The ordinary GGUF with an image encoder, its pack, and the two attached."""
    (tmp_path / "plain").mkdir()
    for split in tmp_path.glob("m-*.gguf"):
        shutil.copy(split, tmp_path / "plain" / split.name.replace("m-", "m-Q4_0-"))
    (tmp_path / "plain/mmproj-F16.gguf").write_text("an encoder")
    hub.publish("org/plain", tmp_path / "plain")
    hub.publish("org/pack", tmp_path / "pack")
    hub.publish("org/attached", gramlet.attach(tmp_path / "plain", tmp_path / "pack", tmp_path / "shared"))


@pytest.mark.parametrize(("repo", "pack"), [("org/attached", None), ("org/plain:Q4_0", "org/pack")])
def test_a_model_on_the_hub_is_fetched_once_with_its_image_encoder(repo, pack, published, hub, server):
    program = server("--alias", "--mmproj")
    _, flag, first, *others, projector = given = words(program, "-hf", repo, pack=pack)
    assert (flag, others) == ("-m", ["--alias", repo, "--mmproj"]) and Path(
        projector
    ).read_text() == "an encoder"
    assert len(list(Path(first).parent.glob("*.gguf"))) == 3
    hub.visits.clear()
    assert [
        word for word in words(program, "--offline", "-hf", repo, pack=pack) if word != "--offline"
    ] == given
    assert not hub.visits
    assert "--mmproj" not in words(program, "-hf", repo, "--no-mmproj", pack=pack)


def test_a_new_card_does_not_make_the_backbone_come_again(published, hub, server, tmp_path):
    before = words(server(), "-hf", "org/plain", pack="org/pack")
    (tmp_path / "plain/README.md").write_text("news")
    hub.publish("org/plain", tmp_path / "plain")
    assert words(server(), "-hf", "org/plain", pack="org/pack", progress=lambda *_: 1 / 0) == before


def test_another_pack_reuses_the_backbone_and_an_unwanted_encoder_stays_away(
    published, hub, server, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org").mkdir()  # as people name the folders of their models
    monkeypatch.setenv("LLAMA_ARG_MMPROJ_AUTO", "0")
    assert "--mmproj" not in words(server("--mmproj"), "-hf", "org/plain", pack="org/attached")
    assert not [request for request in hub.requests if "mmproj" in request.file]
    hub.requests.clear()
    words(server(), "-hf", "org/plain", pack=tmp_path / "pack", level=1)
    assert not hub.requests


def test_a_local_gguf_runs_on_a_pack_too(published, server, tmp_path):
    (first,) = tmp_path.glob("m-00001*")
    assert gguf.GGUFReader(words(server(), "-m", first, pack=tmp_path / "pack")[2]).tensors[0].name == TABLE


def test_llama_cpps_token_is_used(published, hub, server):
    hub.token = "secret"
    with pytest.raises(GramletError, match="401"):
        words(server(), "-hf", "org/attached")
    assert "secret" not in words(server(), "-hf", "org/attached", "-hft", "secret")


def test_nothing_large_is_fetched_for_a_command_that_cannot_work(published, hub, server, tmp_path):
    with pytest.raises(GramletError, match=r"ordinary GGUF.*--pack.*gramlet shrink org/plain OUT"):
        words(server(), "-hf", "org/plain")
    with pytest.raises(
        GramletError, match=r"too old for deepseek41 models: install llama.cpp version 1\.0\.0"
    ):
        words(server(UNKNOWN_MODEL), "-hf", "org/plain", pack="org/pack")
    with pytest.raises(GramletError, match="has levels 1 to 2"):
        words(server(), "-hf", "org/plain", pack=tmp_path / "pack", level=9)
    with pytest.raises(GramletError, match="before the program's name"):
        words(server(), "--pack", "org/pack", "-hf", "org/plain")
    with pytest.raises(GramletError, match="works only with llama"):
        words(sys.executable, pack="org/pack")
    assert not [request for request in hub.requests if request.bytes > 2**16 or "table" in request.file]


def test_it_becomes_the_program_whose_options_are_its_own(model, server, cli):
    parent, *arguments = (
        cli("run", server(), "-m", model, "--level", "9", status=7).stdout.split("\n")[-2].split()
    )
    assert int(parent) == os.getpid() and arguments[2:] == ["--level", "9"]


def test_the_splits_are_completed_outside_the_attached_folder(model, server):
    before = sorted(model.parent.rglob("*"))
    first = Path(words(server(), "-m", model)[2])
    stand_in, *links = sorted(first.parent.glob("*.gguf"))
    assert [link.readlink().name for link in links] == ["backbone-00002.gguf", "model.gguf"]
    (tensor,) = gguf.GGUFReader(stand_in).tensors
    assert (tensor.name, tensor.tensor_type.name, tensor.data.shape) == (TABLE, "I8", (928, 256))
    assert sorted(model.parent.rglob("*")) == before

    stand_in.write_bytes(b"damaged")
    links[1].unlink()
    assert Path(words(server(), "-m", model.parent)[2]) == first
    assert links[1].exists() and gguf.GGUFReader(stand_in).tensors
    assert Path(words(server(), "-m", model, level=1)[2]) != first


def test_without_symbolic_links_the_cache_does_not_keep_a_deleted_model(model, server, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "HAS_SYMLINKS", False)
    other = shutil.copytree(model.parent, tmp_path / "modèle")
    first, second = (Path(words(server(), "-m", own)[2]) for own in (model, other))
    assert second.name.isascii() and sorted(first.parent.glob("*.gguf"))[-1].samefile(model)
    shutil.rmtree(other)
    words(server(), "-m", model, level=1)
    assert first.exists() and not second.parent.exists()


def test_a_file_system_without_holes_is_found_out_early(model, server, monkeypatch):
    monkeypatch.setattr(system, "PROBE_BYTES", 2**16)
    monkeypatch.setattr(system, "bytes_on_disk", lambda status: status.st_size)
    with pytest.raises(GramletError, match="has no sparse files"):
        words(server(), "-m", model)


@pytest.mark.parametrize(
    ("arguments", "options", "variables", "message"),
    [
        (["-lzm", "off"], {}, {}, "--placement ram"),
        (["--ple", "table.gguf"], {}, {}, "would replace the pack's table"),
        ([], {}, {"LLAMA_ARG_SHARD": "table.gguf"}, "would replace the pack's table"),
        ([], {}, {"GGML_BACKEND_PATH": "/other.so"}, "takes one library"),
        ([], {}, {"XDG_CACHE_HOME": os.devnull}, "cannot write a placeholder"),
        ([], {"level": 3}, {}, "has levels 1 to 2"),
        ([], {"bits_read": 1.5}, {}, "does not expose its gates"),
        ([], {"bits_read": 1.5, "level": 2}, {}, "not both"),
        ([], {"level": 0}, {}, "level must be an integer"),
        ([], {"placement": "cuda"}, {}, "must be disk or ram"),
    ],
)
def test_bad_options_are_refused(model, server, monkeypatch, arguments, options, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(GramletError, match=message):
        words(server(), "-m", model, *arguments, **options)


def test_bad_programs_and_models_are_refused(model, server, tmp_path):
    with pytest.raises(GramletError, match="does not load the plug-in"):
        words(server(ANY, loads_with="nothing"), "-m", model)
    for command, message in (
        (["no-such-program"], "there is no program no-such-program on the PATH"),
        ([server()], "pass -m or -hf a GGUF from `gramlet shrink`$"),
        ([server(), "-m", tmp_path / "m-00001-of-00002.gguf"], "is not one"),
        ([server(), "-m", "absent.gguf"], "absent.gguf does not exist"),
    ):
        with pytest.raises(GramletError, match=message):
            words(*command)


def test_transformers_serve_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    program = shutil.which("transformers", path=Path(sys.executable).parent)
    with pytest.raises(GramletError, match="needs uvicorn: install gramlet with its serve extra"):
        gramlet.run([program, "serve", "attached"], dry_run=True)


@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        ("pack", shutil.rmtree, "is not a pack"),
        ("pack/table-001.deeper-000.safetensors", os.unlink, "is missing"),
        ("pack/table-000.part-000.safetensors", lambda path: os.truncate(path, 999), "is truncated"),
        ("backbone-00002.gguf", os.unlink, "lacks its split backbone-00002.gguf"),
        (
            "pack",
            lambda path: gramlet.compress(path.parents[1], path, overwrite=True),
            "is not the pack that was attached",
        ),
    ],
)
def test_an_incomplete_folder_is_refused(model, server, file, harm, message):
    harm(model.parent / file)
    with pytest.raises(GramletError, match=message):
        words(server(), "-m", model)


def test_python_registers_once_it_imports_the_bindings_and_keeps_its_own_startup(tmp_path, cli, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['CUSTOMISED'] = 'yes'")
    (tmp_path / "llama_cpp.py").write_text(
        "import sys\nllama_cpp = sys.modules[__name__]\nllama_model_load_from_file = lambda path, _: path"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    script = """
import importlib.util, os, sys
assert importlib.util.find_spec("llama_cpp") and "gramlet" not in sys.modules
from llama_cpp import llama_model_load_from_file as load
is_wrapped = hasattr(load, "__wrapped__")
print(os.environ["CUSTOMISED"], is_wrapped, load(b"plain.gguf", None), "torch" in sys.modules)
print(sys.modules["gramlet._hf.loading"].registered)
"""
    printed = cli("run", "--placement", "ram", sys.executable, "-c", script).stdout
    assert printed == "yes True b'plain.gguf' False\n{'placement': 'ram', 'level': None, 'bits_read': None}\n"


@pytest.mark.parametrize(("given", "kept"), [(":lib", ["", "lib"]), ("", [])])
def test_an_empty_entry_of_pythonpath_still_means_the_current_folder(given, kept, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", given)
    (path,) = (
        word for word in shlex.split(gramlet.run([sys.executable], dry_run=True)) if "PYTHONPATH=" in word
    )
    assert path.split(":")[1:] == kept
