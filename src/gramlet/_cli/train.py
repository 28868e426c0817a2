"""`gramlet train`: its arguments and its progress bar."""

import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from gramlet._arguments import require_extra


def train(
    texts: Annotated[
        list[Path], typer.Argument(metavar="TEXT...", help="Plain text or JSONL files, in UTF-8.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The checkpoint folder to write.")],
    memory: Annotated[
        str, typer.Option(metavar="FAMILY", help="none, engram, qwen, longcat or xgram.")
    ] = "engram",
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Settings, as TOML or JSON.")] = None,
    seed: Annotated[int, typer.Option(help="Sets the initial weights and the order of the text.")] = 0,
    tokenizer: Annotated[
        str | None, typer.Option(help="A tokenizer.json, a folder or a Hub id. By default one is trained.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    checkpoint_seconds: Annotated[float, typer.Option(min=0, help="Time between saved steps.")] = 300,
    timeout_seconds: Annotated[
        float, typer.Option(help="Under torchrun: how long a rank may stay silent.")
    ] = 300,
) -> None:
    """Train a small decoder with n-gram memory. Run the same command again to resume it.

    Under `torchrun -m gramlet train`, the ranks share each batch and each table.
    """
    require_extra()
    from gramlet._training import ranks, run  # loads torch

    distributed = ranks.started_by_torchrun()
    speaks = not distributed or os.environ["RANK"] == "0"
    console = Console(stderr=True, quiet=not speaks)
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True
    ) as bar:
        task = bar.add_task("preparing", total=None)

        def show(progress: run.TrainingProgress) -> None:
            label = progress.stage if progress.loss is None else f"loss {progress.loss:.3f}"
            bar.update(task, description=label, completed=progress.done, total=progress.total)
            # A log file shows no bar, so it gets about twenty lines instead.
            if (
                not console.is_terminal
                and progress.total
                and progress.done % max(1, progress.total // 20) == 0
            ):
                console.out(f"step {progress.done:,} of {progress.total:,}: {label}", highlight=False)

        result = run.train(
            texts,
            out,
            memory=memory,
            config=config,
            seed=seed,
            tokenizer=tokenizer,
            device=device,
            checkpoint_seconds=checkpoint_seconds,
            distributed=distributed,
            timeout_seconds=timeout_seconds,
            progress=show,
        )
    if speaks:
        typer.echo(
            f"{out}: {result.steps:,} steps, {result.tokens:,} tokens, final training loss {result.loss:.3f}"
        )
