"""`run` and `register`, which let unmodified programs and libraries load attached models."""

import dataclasses
import importlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from gramlet import _startup
from gramlet._errors import GramletError
from gramlet._hf import loading, static
from gramlet._serving.llama import bindings
from gramlet._serving.llama import launch as llama
from gramlet._serving.mlx import hooks as mlx
from gramlet._serving.mlx.attached import check_options
from gramlet._serving.options import Options
from gramlet._util.arguments import Location, require_packages
from gramlet._util.programs import become, command_line
from gramlet._util.progress import Progress
from gramlet._util.seams import wrap_classmethod

VARIABLE = (
    "GRAMLET_REGISTER"  # JSON: the `hooks` that sitecustomize installs, and the `options` of `register`
)
ENGINES = ("vllm", "sglang")  # their plug-ins have their own settings
STARTUP = Path(_startup.__file__).parent


def _define_operators(torch: object) -> None:
    """Define the operators that saved graphs name. Their modules may be half imported, so use no name."""
    for module in ("operators", "projection"):
        importlib.import_module(f"gramlet._pack.{module}")


def _auto(step: str) -> Callable[[ModuleType], None]:
    return lambda module: getattr(importlib.import_module("gramlet._hf.auto"), step)(module)


def _options() -> Options:
    return Options(**loading.registered)


# Maps a module to the function to call once it is imported.
LIBRARIES: dict[str, Callable[[Any], None]] = {
    "llama_cpp": lambda package: bindings.install(package, _options),
    "mlx_vlm": lambda package: mlx.install(_options),
    "torch": _define_operators,
    "transformers.modeling_utils": lambda m: wrap_classmethod(
        m.PreTrainedModel, "from_pretrained", loading.route
    ),
    "transformers.models.auto.configuration_auto": _auto("register_configs"),
    "transformers.models.auto.modeling_auto": _auto("register_models"),
    "transformers.models.auto.tokenization_auto": _auto("register_tokenizers"),
    "sentence_transformers.sentence_transformer.modules.static_embedding": lambda m: wrap_classmethod(
        m.StaticEmbedding, "load", static.load
    ),
}
_served: set[str] = set()  # the libraries that are already hooked


def register(
    *, placement: str | None = None, level: int | None = None, bits_read: float | None = None
) -> None:
    """Let transformers, mlx-vlm and llama-cpp-python load gramlet's models in this process.

    You can call this before or after you import those libraries, and it imports none of them. Call it before
    `torch.export.load` too, if the exported model reads a pack.

    The arguments are the same as for `run`. A later call changes them for the models that are loaded after
    it.
    """
    from wrapt import register_post_import_hook

    loading.registered.update(dataclasses.asdict(Options.of(placement, level, bits_read)))
    for name in LIBRARIES.keys() - _served:
        register_post_import_hook(serve, name)


def serve(library: ModuleType) -> None:
    """Hook a library once it is imported. Under `run`, a program's own `register` overrides the options."""
    if not loading.registered:
        loading.registered.update(json.loads(os.environ[VARIABLE])["options"])
    if library.__name__ not in _served:
        _served.add(library.__name__)
        LIBRARIES[library.__name__](library)


def run(
    command: Sequence[Location],
    *,
    pack: Location | None = None,
    placement: str | None = None,
    level: int | None = None,
    bits_read: float | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> str:
    """Replace this process with `command`, set up so that it can load attached models.

    Args:
        command: The program and its arguments, as a list. It can be one of llama.cpp's programs, or any
            program that starts Python, where `register` is then called. A model that llama.cpp's `-hf` names
            is downloaded first.
        pack: The folder or Hub id of a pack to use with an ordinary GGUF. Give the GGUF with llama.cpp's
            `-hf` or `-m`. The GGUF's own table is not downloaded.
        placement: Where to keep the tables. With "disk", they are memory-mapped, and the system caches as
            much as fits. With "ram", they are loaded. The default is "disk" for llama.cpp and mlx-vlm, and
            "ram" for transformers, which also accepts GPU placements.
        level: The number of ladder levels to read. The default is all of them.
        bits_read: The budget for a calibrated ladder: the mean number of bits to read per value. This
            replaces `level`, and the deeper levels stay on disk. llama.cpp and mlx-vlm do not support it.
        dry_run: Whether to prepare and check everything, and then return the command instead of running it.
        progress: A function that is called with the number of backbone bytes done and the total, while `pack`
            is attached.
    """
    launch = prepare(command, pack, Options.of(placement, level, bits_read), progress)
    return command_line(*launch) if dry_run else become(*launch)


class Prepared(NamedTuple):
    words: list[str]
    variables: dict[str, str]


def prepare(
    command: Sequence[Location], pack: Location | None, options: Options, progress: Progress | None
) -> Prepared:
    if isinstance(command, str | os.PathLike) or not command:
        raise GramletError("the command must be a list: a program, then its arguments")
    name, *arguments = (os.fspath(word) for word in command)
    if not (program := shutil.which(name)):
        raise GramletError(f"there is no program {name}" + ("" if os.sep in name else " on the PATH"))
    words = [str(Path(program).absolute()), *arguments]
    if llama.is_llama_cpp(words):
        line = llama.prepare(words, options, pack, progress)
        return Prepared(line.words, line.variables)
    if pack is not None:
        raise GramletError(
            f"--pack works only with llama.cpp's programs, and {name} is not one: use `gramlet attach`"
        )
    if options.bits_read and Path(name).name in ENGINES:
        raise GramletError(
            f"`gramlet run` cannot pass a budget to {name}. For vLLM, set it as the manual's page on "
            "engines shows"
        )
    if Path(name).stem == "transformers" and arguments[:1] == ["serve"]:
        require_packages("`transformers serve`", "fastapi", "openai", "uvicorn", extra="serve")
    if Path(name).name.startswith("mlx_vlm."):  # otherwise a server would fail only at its first request
        check_options(options)
    return Prepared(words, _for_python(options))


def _for_python(options: Options) -> dict[str, str]:
    given = os.environ.get("PYTHONPATH")  # an empty entry in it means the current folder
    others = [path for path in (given.split(os.pathsep) if given else ()) if path != str(STARTUP)]
    request = {"hooks": dict.fromkeys(LIBRARIES, f"{__name__}:serve"), "options": dataclasses.asdict(options)}
    return {"PYTHONPATH": os.pathsep.join([str(STARTUP), *others]), VARIABLE: json.dumps(request)}
