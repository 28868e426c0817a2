"""The gramlet command: arguments, progress and messages."""

import sys
from typing import Annotated

import typer

import gramlet
from gramlet._cli import attach, demo, packs

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    packs.plan,
    packs.compress,
    packs.inspect,
    packs.verify,
    packs.decompress,
    attach.attach,
    demo.demo,
):
    app.command()(command)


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
    try:
        app(prog_name="gramlet")
    except (gramlet.GramletError, OSError) as error:
        sys.exit(f"error: {error}")
