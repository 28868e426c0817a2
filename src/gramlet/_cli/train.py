"""`gramlet train`: its arguments and its progress bar."""

import os
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from gramlet._cli.display import command_line, meter, print_next
from gramlet._cli.options import TextField
from gramlet._errors import GramletError
from gramlet._text.files import TOKEN_FILES
from gramlet._text.passages import TEXT_FIELD
from gramlet._util.arguments import require_extra
from gramlet._util.files import read_json

if TYPE_CHECKING:
    from gramlet._training.progress import TrainingProgress
    from gramlet._training.run import TrainingResult

SETTINGS = ("text_field", "steps", "precision", "accumulation", "weight_decay", "warmup_steps", "keep_every")


def train(
    texts: Annotated[
        list[Path],
        Argument(
            metavar="TEXT...",
            help="The training text: folders, or text, JSON, CSV or parquet files. Token ids in .bin or "
            ".npy files also work.",
        ),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The checkpoint folder to write.")],
    memory: Annotated[
        str | None,
        Option(
            metavar="FAMILY",
            help="The kind of n-gram memory: none, engram, qwen, longcat or xgram.  [default: engram]",
        ),
    ] = None,
    held_out: Annotated[
        list[Path] | None,
        Option(
            metavar="TEXT", help="Validation text, on which the loss is measured during training. Repeatable."
        ),
    ] = None,
    control: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Also train the same backbone without memory, and write it to this folder."
        ),
    ] = None,
    start_from: Annotated[
        str | None,
        Option(metavar="MODEL", help="Start from the weights and the tokenizer of this checkpoint."),
    ] = None,
    text_field: TextField = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="A TOML or JSON file of settings.")] = None,
    steps: Annotated[int | None, Option(help="The number of training steps.  [default: one epoch]")] = None,
    precision: Annotated[
        str | None,
        Option(help="The precision of training: float32 or bfloat16.  [default: bfloat16 on a GPU]"),
    ] = None,
    accumulation: Annotated[
        int | None, Option(help="The number of batches per optimizer step.  [default: 1]")
    ] = None,
    weight_decay: Annotated[
        float | None,
        Option(help="The weight decay. It does not apply to the embedding or the tables.  [default: 0.01]"),
    ] = None,
    warmup_steps: Annotated[
        int | None, Option(help="The number of steps of learning rate warmup.  [default: 3% of the steps]")
    ] = None,
    keep_every: Annotated[
        int | None, Option(help="The number of steps between the checkpoints that are kept.")
    ] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Set any other setting. Repeatable.")
    ] = None,
    seed: Annotated[int, Option(help="The seed for the initial weights and the order of the text.")] = 0,
    tokenizer: Annotated[
        str | None,
        Option(help="The tokenizer: a tokenizer.json, a folder or a Hub id.  [default: train a new one]"),
    ] = None,
    device: Annotated[
        str | None, Option(help="The device: cpu, cuda or cuda:N.  [default: a GPU if there is one]")
    ] = None,
    host_tables: Annotated[
        bool | None,
        Option(
            help="Keep the tables in host memory.  [default: if they exceed a quarter of the GPU's memory]"
        ),
    ] = None,
    compile: Annotated[
        bool | None, Option(help="Compile the model with torch.compile.  [default: only on a GPU]")
    ] = None,
    checkpoint_seconds: Annotated[
        float, Option(min=0, help="The number of seconds between checkpoints.")
    ] = 300,
    timeout_seconds: Annotated[
        float, Option(help="With torchrun, the number of seconds to wait for a rank that does not respond.")
    ] = 300,
) -> None:
    """Train a small language model with n-gram memory.

    Run the same command again to resume an interrupted run. With `torchrun -m gramlet train`, each batch and
    each table is split across the ranks.
    """
    arguments = dict(locals())
    require_extra()
    from gramlet._decoder.checkpoint import RECORD  # these load torch
    from gramlet._training import ranks, run
    from gramlet._training.settings import merged

    flags = {name: arguments.pop(name) for name in SETTINGS}
    changes: dict[str, Any] = {}
    for assignment in arguments.pop("assignments") or ():
        changes = merged(changes, _parsed(assignment))
    changes |= {name: value for name, value in flags.items() if value is not None}

    distributed = ranks.started_by_torchrun()
    with meter("training") as progress:
        errors = progress.bar.console
        errors.quiet = distributed and os.environ["RANK"] != "0"

        def show(state: "TrainingProgress") -> None:
            progress(state.done, state.total, _status(state))
            if state.held_out_loss is not None or state.done == state.total:
                errors.out(_status(state))

        result = run.train(
            **arguments, distributed=distributed, progress=show, say=errors.out, changes=changes
        )
    if errors.quiet:
        return
    typer.echo(_outcome(out, result))
    used = read_json(out / RECORD)["inputs"]
    shrinking = command_line("shrink", out, f"{out.resolve().name}-small")
    next_steps = [("shrink it", shrinking)] if used["memory"] != "none" else []
    if result.control and control:
        typer.echo(_outcome(control, result.control))
        words: list[object] = [out, "--against", control]
        for text in [t for t in held_out or () if t.suffix.lower() not in TOKEN_FILES] or [Path("YOUR_TEXT")]:
            words += ["--text", text]
        if used["text_field"] != TEXT_FIELD:
            words += ["--text-field", used["text_field"]]
        next_steps.insert(0, ("compare", command_line("eval", *words)))
    print_next(*next_steps, ("load it", f"gramlet.load_model({str(out)!r})"))


def _parsed(assignment: str) -> dict[str, Any]:
    """Parse NAME=VALUE as a line of TOML, in which a string needs no quotes."""
    name, _, value = assignment.partition("=")
    for line in (assignment, f"{name} = '{value.strip()}'") if value else ():
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(line)
    raise GramletError(f"--set takes NAME=VALUE, such as layers=2, not {assignment!r}")


def _status(progress: "TrainingProgress") -> str:
    if progress.total is None:
        return f"tokenizing: {progress.done:,} tokens"
    held_out = "" if progress.held_out_loss is None else f", held-out loss {progress.held_out_loss:.3f}"
    return (
        f"step {progress.done:,} of {progress.total:,}: loss {progress.loss:.3f}{held_out}, "
        f"{progress.tokens_per_second:,.0f} tokens/s"
    )


def _outcome(folder: Path, result: "TrainingResult") -> str:
    held_out = "" if result.held_out_loss is None else f", held-out loss {result.held_out_loss:.3f}"
    length = f"{result.steps:,} steps, {result.tokens:,} tokens"
    return f"{folder}: {length}, final training loss {result.loss:.3f}{held_out}"
