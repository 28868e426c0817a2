"""Training, without importing torch until it is asked for."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from gramlet._arguments import Location, require_extra
from gramlet._progress import Progress
from gramlet._text.texts import TextSource

if TYPE_CHECKING:
    from gramlet._training.run import TrainingProgress


def train(
    texts: TextSource,
    out: Location,
    *,
    memory: str = "engram",
    config: Mapping[str, Any] | Location | None = None,
    seed: int = 0,
    tokenizer: Location | None = None,
    device: str = "cpu",
    checkpoint_seconds: float = 300,
    distributed: bool = False,
    timeout_seconds: float = 300,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Train a small decoder with n-gram memory, and write it to the folder `out` as an ordinary checkpoint.

    Called again after any interruption, it resumes exactly. Returns the steps, tokens and final loss.

    Args:
        texts: plain text or JSONL files.
        memory: "none", "engram", "qwen", "longcat" or "xgram".
        config: settings, as a mapping or a TOML or JSON file.
        tokenizer: a tokenizer.json, a folder or a Hub id; by default, one is trained on the text.
        distributed: train together with the other processes that torchrun started, which all make this call.
        timeout_seconds: how long a rank may stay silent before the run stops.
        progress: called with the steps done and the steps in all; on rank 0 alone.
    """
    require_extra()
    from gramlet._training import run

    options: dict[str, Any] = {"memory": memory, "config": config, "seed": seed, "tokenizer": tokenizer}
    options |= {"device": device, "distributed": distributed, "timeout_seconds": timeout_seconds}
    report = step_reporter(progress)
    return vars(run.train(texts, out, **options, checkpoint_seconds=checkpoint_seconds, progress=report))


def step_reporter(progress: Progress | None) -> Callable[["TrainingProgress"], None]:
    def report(state: "TrainingProgress") -> None:
        if progress and state.total:
            progress(state.done, state.total)

    return report
