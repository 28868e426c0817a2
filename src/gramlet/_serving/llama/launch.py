"""The command line that makes one of llama.cpp's programs load the plug-in and a completed model."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gramlet._attach.gguf import servable_tables
from gramlet._errors import GramletError
from gramlet._llama.program import LlamaProgram, program_name
from gramlet._serving.llama import arguments as flags
from gramlet._serving.llama.arguments import CommandLine, Flag
from gramlet._serving.llama.models import hub_model, hub_settings, on_pack
from gramlet._serving.llama.stand_in import Completed, attached_model, complete
from gramlet._serving.options import Options
from gramlet._sources.gguf.splits import TABLE
from gramlet._sources.tensors import Checkpoint
from gramlet._util import system
from gramlet._util.arguments import Location
from gramlet._util.progress import Progress

PROGRAM = re.compile(r"llama(-.*)?")
SIZES_VARIABLE = "GRAMLET_ROW_BYTES"  # as in plugin.cpp
FIRST_LINE_BYTES = 4096


def is_llama_cpp(command: Sequence[str]) -> bool:
    """Whether it is named like llama.cpp's programs, or is a compiled program with an attached GGUF."""
    name = program_name(command[0])
    with Path(command[0]).open("rb") as program:
        interpreter = program.readline(FIRST_LINE_BYTES) if program.read(2) == b"#!" else b""
    # On Windows, a Python script is installed as a launcher with an archive at its end.
    if name.startswith("python") or b"python" in interpreter or zipfile.is_zipfile(command[0]):
        return False
    models = map(attached_model, CommandLine(command).values(flags.MODEL))
    return bool(PROGRAM.fullmatch(name)) or (not interpreter and any(models))


def prepare(
    command: Sequence[str], options: Options, pack: Location | None, progress: Progress | None
) -> CommandLine:
    """Build the command line. All checks that can fail run before a backbone is downloaded."""
    line = CommandLine(command)
    _refuse_conflicts(line, pack)
    program = LlamaProgram(line.program)
    loading, models = program.plugged_in(), _Models(line, program, options, pack, progress)
    with hub_settings(line):
        if repo := line.take(flags.HUB_REPO):
            model = hub_model(repo, line.take(flags.HUB_FILE), has_pack=bool(pack))
            line.take(flags.MODEL)
            line.words += "-m", models.main(model)
            _add(line, program, flags.ALIAS, repo)
        else:
            line.change(flags.MODEL, models.main_paths)
    line.change(flags.DRAFT, models.draft)
    if not models.completed:
        given = line.values(flags.MODEL)[-1:]
        found = "".join(
            f": {path} {'is not one' if Path(path).exists() else 'does not exist'}" for path in given
        )
        raise GramletError(f"pass -m or -hf a GGUF from `gramlet shrink`{found}")
    if not line.has(flags.HUB_DRAFT):  # remove the token, so that no printed command shows it
        line.take(flags.HUB_TOKEN)
    for projector in models.projectors[:1]:
        _add(line, program, flags.PROJECTOR, projector)
    for overrides in (flags.OVERRIDES, flags.DRAFT_OVERRIDES):  # the first pattern that matches wins
        line.change(overrides, lambda value: _with_table_kept(value, program))
    line.words += loading.flags
    _add(line, program, flags.LAZY_MODE, "on")
    line.variables |= loading.variables | {SIZES_VARIABLE: ",".join(c.row_bytes for c in models.completed)}
    return line


@dataclass
class _Models:
    """Prepares each model that a command line names, and returns the path to use instead."""

    line: CommandLine
    program: LlamaProgram
    options: Options
    pack: Location | None
    progress: Progress | None
    completed: list[Completed] = field(default_factory=list)
    projectors: list[Path] = field(default_factory=list)

    def main_paths(self, value: str) -> str:
        paths = [value] if Path(value).exists() else value.split(",")  # llama-bench takes a list
        models = [Checkpoint(Path(path)) if self.pack else attached_model(path) for path in paths]
        return ",".join(
            self.main(model) if model else path for model, path in zip(models, paths, strict=True)
        )

    def main(self, model: Checkpoint) -> str:
        self._require_known(model)
        name, served = None, model
        if self.pack:
            name, served = Path(str(model)).stem, on_pack(model, self.pack, self.options, self.progress)
        self.completed.append(complete(served, self.options, name))
        if model.projector and self.program.knows("--mmproj") and self.line.takes_projector:
            self.projectors.append(system.plain_path(model.store.fetch(model.projector).absolute()))
        return str(self.completed[-1].model)

    def draft(self, path: str) -> str:
        if not (model := attached_model(path)):
            return path
        self._require_known(model)
        self.completed.append(complete(model, self.options))
        return str(self.completed[-1].model)

    def _require_known(self, model: Checkpoint) -> None:
        servable_tables(model)
        if fault := self.program.fault_with(model):
            raise GramletError(fault)


def _add(line: CommandLine, program: LlamaProgram, flag: Flag, value: object) -> None:
    if program.knows(flag.spellings[0]) and not line.has(flag):
        line.words += flag.spellings[0], str(value)


def _with_table_kept(overrides: str, program: LlamaProgram) -> str:
    kept = f"{TABLE}=CPU"
    if (name := program_name(str(program))).endswith("-bench") and not name.endswith("batched-bench"):
        return ",".join(f"{kept};{group}" for group in overrides.split(","))  # each group is one test
    return f"{kept},{overrides}"


def _refuse_conflicts(line: CommandLine, pack: Location | None) -> None:
    if "--pack" in line.words:
        raise GramletError("--pack is gramlet's own flag, so put it before the program's name")
    if pack and not (line.has(flags.MODEL) or line.has(flags.HUB_REPO)):
        raise GramletError("--pack is for the model that -m or -hf names, and there is none")
    if line.has(flags.OTHER_TABLE):
        raise GramletError("--ple and --shard would replace the pack's table: leave them out")
    if line.values(flags.LAZY_MODE)[-1:] not in ([], ["on"]):
        raise GramletError(
            "--lazy-mode must be on, or llama.cpp reads an empty placeholder of the table's full size. To "
            "hold the pack in memory, use `gramlet run --placement ram`"
        )
