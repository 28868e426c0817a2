"""The command line that makes one of llama.cpp's programs load the plug-in and a completed model."""

import itertools
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from gramlet._errors import GramletError
from gramlet._serving.llama.stand_in import PLUGIN, attached_model, complete
from gramlet._serving.options import Options

PROGRAM = re.compile(r"llama(-.*)?")
MODEL_FLAGS, MODEL_VARIABLE = ("-m", "--model"), "LLAMA_ARG_MODEL"
PLUGIN_VARIABLE = "GGML_BACKEND_PATH"
LAZY_FLAGS = ("-lzm", "--lazy-mode")
# A build without GGML_BACKEND_DL reads PLUGIN_VARIABLE only when a flag asks for its devices. These do, and
# their pattern matches no tensor. The first concerns draft models alone; the second turns off --fit.
LOADING_FLAGS, NO_TENSOR = ("--override-tensor-draft", "--override-tensor"), "^$=CPU"
LOADED, FAILED = "gramlet: the plug-in is loaded", re.compile(r"gramlet: error: (.*)")  # as in plugin.cpp
FIRST_LINE_BYTES = 4096
PROBE_SECONDS = 120  # a GPU's driver can take long to start


def is_llama_cpp(command: Sequence[str]) -> bool:
    """By its name; or, under any name, a compiled program that is given an attached GGUF as its model."""
    name = Path(command[0]).name
    with Path(command[0]).open("rb") as program:
        interpreter = program.readline(FIRST_LINE_BYTES) if program.read(2) == b"#!" else b""
    if name.startswith("python") or b"python" in interpreter:
        return False
    models = (attached_model(command[at]) for at in _values_of(MODEL_FLAGS, command))
    return bool(PROGRAM.fullmatch(name)) or (not interpreter and any(models))


def prepare(command: Sequence[str], options: Options) -> tuple[dict[str, str], list[str]]:
    """The variables to set, and the command to run."""
    _refuse_conflicts(command)
    variables, words = {PLUGIN_VARIABLE: str(PLUGIN)}, list(command)
    places = _values_of(MODEL_FLAGS, command)
    given = [command[at] for at in places] or [os.environ.get(MODEL_VARIABLE, "")]
    completed = [_completed(value, options) for value in given]
    if completed == given:
        found = f"{given[0]} is not one" if Path(given[0]).exists() else f"{given[0]} does not exist"
        raise GramletError(f"give -m a GGUF from `gramlet attach`{f': {found}' if given[0] else ''}")
    for at, value in zip(places, completed, strict=False):
        words[at] = value
    if not places:
        variables[MODEL_VARIABLE] = completed[0]
    return variables, words + _flags_for(command, variables)


def _values_of(flags: Sequence[str], command: Sequence[str]) -> list[int]:
    return [at + 1 for at, word in enumerate(command[:-1]) if word.replace("_", "-") in flags]


def _completed(value: str, options: Options) -> str:
    paths = [value] if Path(value).exists() else value.split(",")  # llama-bench takes a list
    models = [attached_model(path) if path else None for path in paths]
    return ",".join(
        str(complete(model, options).model) if model else path
        for model, path in zip(models, paths, strict=True)
    )


def _refuse_conflicts(command: Sequence[str]) -> None:
    if os.environ.get(PLUGIN_VARIABLE, str(PLUGIN)) not in ("", str(PLUGIN)):
        raise GramletError(
            f"{PLUGIN_VARIABLE} is set, and llama.cpp takes one library from it: put yours beside the program"
        )
    if _values_of(("--ple", "--shard"), command) or os.environ.get("LLAMA_ARG_SHARD"):
        raise GramletError("--ple and --shard would replace the pack's table: leave them out")
    if any(command[at] != "on" for at in _values_of(LAZY_FLAGS, command)):
        raise GramletError(
            "--lazy-mode must be on, or llama.cpp reads the whole empty stand-in. "
            "To hold the pack in memory, use `gramlet run --placement ram`"
        )


def _flags_for(command: Sequence[str], variables: dict[str, str]) -> list[str]:
    """Those that this build needs, found by asking it for its help until the plug-in answers."""
    program = list(itertools.takewhile(lambda word: not word.startswith("-"), command))  # with any subcommand

    def ask(*flags: str) -> str:
        try:
            output = subprocess.run(
                [*program, *flags, "--help"],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=PROBE_SECONDS,
            ).stdout.decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise GramletError(f"{command[0]} did not answer --help in {PROBE_SECONDS} seconds") from None
        if failure := FAILED.search(output):
            raise GramletError(f"{command[0]}: {failure[1]}")
        return output

    usage = ask()
    known = set(re.findall(r"--[\w-]+", usage))
    lazy = [LAZY_FLAGS[1], "on"] if LAZY_FLAGS[1] in known and not _values_of(LAZY_FLAGS, command) else []
    if LOADED in usage:
        return lazy
    flag = next((flag for flag in LOADING_FLAGS if flag in known), None)
    if not flag or LOADED not in (usage := ask(flag, NO_TENSOR)):
        causes = [line for line in usage.splitlines() if PLUGIN.name in line or "error while" in line]
        cause = causes[0] if causes else f"it takes no ggml backend from {PLUGIN_VARIABLE}"
        raise GramletError(f"{command[0]} does not load the plug-in: {cause}")
    return [flag, NO_TENSOR, *lazy]
