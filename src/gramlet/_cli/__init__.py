"""The gramlet command: arguments, progress and messages."""

import io
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

import gramlet
from gramlet._cli import (
    attach,
    calibrate,
    compress,
    decompress,
    demo,
    evaluate,
    inspect,
    plan,
    run,
    shrink,
    train,
    verify,
)
from gramlet._cli.display import COLUMNS

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": COLUMNS},
    epilog="To see gramlet at work, run `gramlet demo`. For a command's options and examples, run `gramlet "
    "COMMAND -h`.",
)
# Each command, and the arguments of its examples.
COMMANDS: dict[str, tuple[Callable[..., None], list[str]]] = {
    "shrink": (shrink.shrink, ["HuggingFaceTB/SmolLM2-135M-Instruct small", "OWNER/REPO:Q4_K_M small"]),
    "plan": (
        plan.plan,
        ["OWNER/REPO:Q4_K_M --host-memory 64GB", "MODEL --gpus 4 --gpu-memory 141GB --host-memory 512GiB"],
    ),
    "compress": (
        compress.compress,
        ["model.gguf pack", "HuggingFaceTB/SmolLM2-135M pack --max-kl 0.05"],
    ),
    "inspect": (inspect.inspect, ["pack"]),
    "verify": (verify.verify, ["pack"]),
    "decompress": (decompress.decompress, ["pack tables.safetensors", "attached plain --dtype BF16"]),
    "attach": (attach.attach, ["MODEL pack attached"]),
    "run": (
        run.run,
        [
            "llama-server -m attached/model.gguf",
            "--pack OWNER/PACK llama-server -hf OWNER/REPO:Q4_K_M",
            "--placement disk transformers serve attached",
        ],
    ),
    "calibrate": (calibrate.calibrate, ["MODEL ladder --text sample.txt"]),
    "train": (train.train, ["corpus/ --out model --memory xgram --held-out valid.txt --control plain"]),
    "eval": (
        evaluate.evaluate,
        [
            "MODEL --pack pack --text held_out.txt --report report.html",
            "model.gguf --text held_out.txt",
            "model --against plain --text valid.txt",
        ],
    ),
    "demo": (demo.demo, ["--out demo"]),
}
for name, (command, examples) in COMMANDS.items():
    app.command(
        name,
        # click keeps the lines of a paragraph that starts with a backspace.
        epilog="\b\nExample:" + "".join(f"\ngramlet {name} {example}" for example in examples),
        # The options after the program that `run` is given are that program's.
        context_settings={"allow_interspersed_args": command is not run.run},
    )(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gramlet {gramlet.__version__}, {gramlet.isa()} kernels")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, help="Show the version and the kernels in use."),
    ] = False,
) -> None:
    """Train, compress and serve the n-gram memory tables of language models."""


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # for letters that its encoding lacks
    is_run = sys.argv[1:2] == ["run"]
    if not is_run and "OMP_WAIT_POLICY" not in os.environ:
        # torch's idle threads would spin 100 times as long, and starve each other on a busy machine.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        own = [] if is_run else sys.argv[1:]
        if any(word == "" or re.fullmatch(r"--[\w-]+=", word) for word in own):  # as a path it would be "."
            raise gramlet.GramletError("an argument is empty: check for an unset shell variable")
        # On Windows, click expands * and ~ unless it is handed the arguments. Those of `run` are not ours.
        app(sys.argv[1:] if is_run else None, prog_name="gramlet")
    except (gramlet.GramletError, OSError) as error:
        sys.exit(f"error: {error}")
