"""`gramlet compress`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument

import gramlet
from gramlet._cli import options
from gramlet._cli.display import command_line, describe_kernels, meter, print_next, print_paragraph
from gramlet._cli.inspect import inspect
from gramlet._kernels.cpu import thread_count
from gramlet._sources.gguf.splits import is_gguf

FITTING = "preparing; a token embedding takes a few minutes"


def compress(
    source: options.Source,
    out: Annotated[Path, Argument(help="The folder to write the pack to.")],
    bits: options.Bits = None,
    max_kl: options.MaxKl = None,
    ladder: options.Ladder = None,
    signs: options.Signs = False,
    effort: options.Effort = "default",
    basis: options.Basis = None,
    for_model: options.ForModel = False,
    text: options.FittingText = None,
    text_field: options.TextField = None,
    exact_rows: options.ExactRows = None,
    tensor: options.Tensors = None,
    threads: options.Threads = None,
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Compress a checkpoint's n-gram tables into a pack. If it has none, compress its token embedding.

    If the command is interrupted, run it again to resume.
    """
    arguments = dict(locals())
    with meter(f"compressing ({gramlet.isa()})", first=FITTING) as progress:
        gramlet.compress(**arguments, progress=progress)
    if progress.resumed_at is None:
        outcome = (
            f"{out} is already complete. Run `gramlet verify` to check it, or pass --overwrite to redo it."
        )
    else:
        resumed = f", resuming after {progress.resumed_at:,} rows" if progress.resumed_at else ""
        kernels = describe_kernels(thread_count(threads))
        outcome = f"Wrote {out} at {progress.rate:,.0f} rows/s with {kernels}{resumed}."
    inspect(str(out.absolute()))
    print_paragraph(outcome)
    print_next(*_next_steps(source, out))


def _next_steps(source: str, out: Path) -> Iterator[tuple[str, str]]:
    yield "read rows", f"gramlet.open({str(out)!r})"
    if not is_gguf(source):
        if Path(source).exists() and not Path(source, "config.json").exists():  # the source has no model
            return
        if all(
            table["codec"] != "cp" and table["family"] for table in gramlet.inspect(out.absolute())["tables"]
        ):
            yield "calibrate", command_line("calibrate", source, out, "--text", "sample.txt")
        yield "measure it", command_line("eval", source, "--pack", out, "--text", "YOUR_TEXT")
    yield "attach it", command_line("attach", source, out, "attached")
