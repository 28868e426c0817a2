"""The gramlet command: arguments, progress and messages."""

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
    train,
    verify,
)

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
COMMANDS: dict[str, Callable[..., None]] = {
    "plan": plan.plan,
    "compress": compress.compress,
    "inspect": inspect.inspect,
    "verify": verify.verify,
    "decompress": decompress.decompress,
    "attach": attach.attach,
    "run": run.run,
    "calibrate": calibrate.calibrate,
    "train": train.train,
    "eval": evaluate.evaluate,
    "demo": demo.demo,
}
for name, command in COMMANDS.items():
    # The options after the program that `run` is given are that program's.
    app.command(name, context_settings={"allow_interspersed_args": command is not run.run})(command)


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
    try:
        app(prog_name="gramlet")
    except (gramlet.GramletError, OSError) as error:
        sys.exit(f"error: {error}")
