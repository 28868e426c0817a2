"""Tables and progress for a terminal, or for a log."""

import math
import textwrap
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from gramlet._kernels.cpu import isa
from gramlet._sources.rounding import COARSE, rounding_error
from gramlet._util.files import format_bytes
from gramlet._util.programs import shell

if TYPE_CHECKING:  # rich is imported where it is used, so that --help starts faster
    from rich.console import Console
    from rich.progress import Progress

LOG_SECONDS = 30  # between progress lines when the output is not a terminal
COLUMNS = 100
COLUMN_GAP, STEP_INDENT = 3, 14


def console(stderr: bool = False) -> "Console":
    """Prints text as it is: names from a user's files are never markup."""
    from rich.console import Console

    plain = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = COLUMNS
    return plain


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. Columns that do not fit continue in another table, which repeats the first column."""
    from rich import box
    from rich.cells import cell_len
    from rich.table import Table

    screen, (names, *others) = console(), zip(headings, *rows, strict=True)
    screen.width = min(screen.width, COLUMNS)
    panels = [[names]]
    for column in others:
        width = sum(max(map(cell_len, cells)) + COLUMN_GAP for cells in (*panels[-1], column)) - COLUMN_GAP
        if width > screen.width and len(panels[-1]) > 1:
            panels.append([names])
        panels[-1].append(column)
    for number, panel in enumerate(panels):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        titles, *cells = zip(*panel, strict=True)
        for index, title in enumerate(titles):
            table.add_column(title, justify="right" if index else "left", overflow="fold")
        for row in cells:
            table.add_row(*row)
        screen.line(bool(number))
        screen.print(table)


def print_paragraph(text: str) -> None:
    for line in text.split("\n"):
        print(textwrap.fill(line, COLUMNS, break_long_words=False, break_on_hyphens=False))


def print_next(*steps: tuple[str, str]) -> None:
    """Each step is a purpose, and what to type for it."""
    print("\nNext:", *(f"  {purpose}".ljust(STEP_INDENT) + line for purpose, line in steps), sep="\n")


def command_line(*words: object, program: str = "gramlet") -> str:
    """Format a command for `print_next`. A long one continues on further lines, as a shell reads them."""
    lines = [program]
    for word in (shell().quote(str(word)) for word in words):
        if STEP_INDENT + len(f"{lines[-1]} {word} \\") > COLUMNS:
            lines.append(word)
        else:
            lines[-1] += f" {word}"
    return f" {shell().continuation}\n{'':{STEP_INDENT}}".join(lines)


def format_duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.1f} s"


class Meter:
    """A progress callback. The first report starts the clock, so an earlier run's work is not timed."""

    def __init__(self, bar: "Progress", label: str, unit: str, first: str) -> None:
        self.bar, self._label, self._unit = bar, label, unit
        bar.add_task(label, total=None, status=first)
        self.resumed_at: int | None = None
        self.rate = 0.0  # per second

    def __call__(self, done: int, total: int | None, status: str | None = None) -> None:
        (task,) = self.bar.tasks
        if self.resumed_at is None or total != task.total or done < task.completed:  # or a stage has begun
            self.resumed_at = done
            self.bar.reset(task.id, total=total, completed=done)
        self.rate = (done - self.resumed_at) / (task.elapsed or math.inf)
        if self._unit == "bytes":
            status = status or f"{format_bytes(done)} of {format_bytes(total or 0)}"
        status = status or f"{done:,} of {total:,} {self._unit}"
        self.bar.update(task.id, completed=done, status=status)

    def log_until(self, finished: threading.Event) -> None:
        """Print the status at regular times, even while the job reports nothing."""
        (task,) = self.bar.tasks
        while not finished.wait(LOG_SECONDS):
            left = f", {format_duration(seconds)} left" if (seconds := task.time_remaining) else ""
            self.bar.console.out(f"{self._label}: {task.fields['status']}{left}")


@contextmanager
def meter(label: str, unit: str = "rows", first: str = "preparing") -> Iterator[Meter]:
    """`first` names the work before the first report, which can take minutes."""
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    errors = console(stderr=True)
    # If nobody reads the progress any more, rich would exit and discard stdout, which has the results.
    errors.on_broken_pipe = lambda: setattr(errors, "quiet", True)  # type: ignore[method-assign]
    title, status = (
        TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}")
    )
    columns = title, BarColumn(20), TimeRemainingColumn(), status
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        progress, finished = Meter(bar, label, unit, first), threading.Event()
        if bar.disable:
            threading.Thread(target=progress.log_until, args=[finished], daemon=True).start()
        try:
            yield progress
        finally:
            finished.set()


def shape_cells(table: dict[str, Any]) -> tuple[str, str, str]:
    return table["name"], f"{table['rows']:,}", str(table["width"])


def describe_kernels(threads: int) -> str:
    return f"{isa()} kernels on {threads} thread{'s' if threads > 1 else ''}"


def explain_error(tables: list[dict[str, Any]]) -> None:
    print("The error is the relative squared error: 0 is exact, and a table of zeros would give 1.")
    for dtype in sorted({table["source_dtype"] for table in tables}):
        if (error := rounding_error(dtype)) >= COARSE:
            print_paragraph(
                f"The errors are measured against the source, which is already quantized to {dtype}. That "
                f"adds about {np.format_float_positional(error)}, which you can avoid by compressing the "
                "original checkpoint."
            )
