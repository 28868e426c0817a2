"""A training run, from text to a checkpoint.

When it is started again, it resumes from its last saved step.
"""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from gramlet._decoder.checkpoint import RECORD
from gramlet._errors import GramletError
from gramlet._text.texts import TextSource
from gramlet._training.batches import Batches, TrainingBatch
from gramlet._training.devices import choose_device, default_precision, new_model, place
from gramlet._training.folder import LOGS, claim, finished_result, recorded_inputs, tidy
from gramlet._training.inputs import Inputs, read_inputs
from gramlet._training.interrupt import delayed_interrupt
from gramlet._training.progress import Report, TrainingProgress, introduction, tensorboard_log
from gramlet._training.ranks import ALONE, Ranks, join_ranks
from gramlet._training.saves import Record, Saves
from gramlet._training.settings import SettingsSource, read_settings
from gramlet._training.state import start_from
from gramlet._training.trainer import Trainer
from gramlet._util.arguments import Location, path_of

MEASUREMENTS = 20  # the default maximum number of held-out measurements per run


@dataclass(frozen=True)
class TrainingResult:
    steps: int
    tokens: int
    loss: float  # nats per token, the mean over the last twentieth of the steps
    held_out_loss: float | None = None
    control: "TrainingResult | None" = None

    def as_dict(self) -> Record:
        return asdict(self, dict_factory=lambda items: {k: v for k, v in items if v is not None})


@dataclass(frozen=True)
class _Setup:
    """The options that do not change a run's result, apart from rounding."""

    ranks: Ranks
    device: torch.device
    host_tables: bool | None
    compiled: bool
    checkpoint_seconds: float
    report: Report
    say: Callable[[str], object]


def train(
    texts: TextSource,
    out: Location,
    *,
    memory: str | None = None,
    config: SettingsSource = None,
    held_out: TextSource | None = None,
    control: Location | None = None,
    start_from: Location | None = None,
    seed: int = 0,
    tokenizer: Location | None = None,
    device: str | None = None,
    host_tables: bool | None = None,
    compile: bool | None = None,
    checkpoint_seconds: float = 300,
    distributed: bool = False,
    timeout_seconds: float = 300,
    progress: Report | None = None,
    say: Callable[[str], object] | None = None,
    changes: dict[str, Any] | None = None,
) -> TrainingResult:
    """Implement `gramlet.train`. `changes` override `config`, and `say` prints messages.

    `out` must be new, empty, or the folder of this same run. An interrupted run resumes from its last saved
    step, and a finished run returns its result. Nothing else is ever overwritten.
    """
    folders, settings = _folders(out, control), read_settings(config, changes)
    chosen = choose_device(device, distributed)
    on_gpu = chosen.type == "cuda"
    try:
        with ExitStack() as stack:
            ranks = stack.enter_context(join_ranks(on_gpu, timeout_seconds)) if distributed else ALONE
            if settings.batch_size < ranks.size:
                raise GramletError(
                    f"batch_size is {settings.batch_size} in total, which is too few for {ranks.size} ranks"
                )

            def read() -> Inputs:
                recorded = recorded_inputs(folders[0])
                # `config` may be shared by several runs, and a run resumes with the settings it began with.
                must_apply = () if recorded else changes or ()
                given = read_inputs(
                    texts, held_out, memory, settings, seed, tokenizer, start_from, folders, must_apply
                )
                return given.for_run(recorded, default_precision(chosen))

            inputs = ranks.together(read)
            ranks.require_agreement(inputs.record() | {"control": len(folders)})
            runs = dict(zip(folders, [inputs, inputs.control()] if control else [inputs], strict=True))
            finished = [_finished(folder, run, ranks) for folder, run in runs.items()]
            listeners: Any = (own if own and ranks.leads else lambda _: None for own in (progress, say))
            compiled = on_gpu if compile is None else compile
            setup = _Setup(ranks, chosen, host_tables, compiled, checkpoint_seconds, *listeners)
            result, *controls = [
                earlier or _run(run, folder, setup)
                for earlier, (folder, run) in zip(finished, runs.items(), strict=True)
            ]
            return replace(result, control=controls[0]) if controls else result
    except OSError as error:
        raise GramletError(f"{error.filename or out}: {error.strerror or error}") from error


def _run(inputs: Inputs, out: Path, setup: _Setup) -> TrainingResult:
    settings, ranks = inputs.settings, setup.ranks
    if setup.compiled:  # otherwise torch's recompilation limit would stop a sweep at its ninth model
        torch.compiler.reset()
    with ExitStack() as stack:
        # The model comes first, so that nothing is written or tokenized for one that cannot be built.
        model = ranks.together(lambda: new_model(inputs.config(), inputs.tokenizer, inputs.seed))
        ranks.together(lambda: place(model, settings, setup.device, setup.host_tables, ranks))
        ranks.on(0, lambda: stack.enter_context(claim(out, inputs.record())))
        batches, held_out = ranks.together(lambda: _batches(inputs, out, setup.report))
        trainer = Trainer(model, settings, batches, ranks, setup.compiled, warm=inputs.starts_with_memory)

        saves = stack.enter_context(closing(Saves(out, trainer, setup.say)))
        ranks.together(lambda: None if saves.restore() else _begin(trainer, inputs))
        ranks.require_agreement({"saved step": (first := len(trainer.losses))})
        if first:
            saves.publish(_record(trainer, inputs))
        listeners = [setup.report]
        ranks.on(0, lambda: listeners.insert(0, stack.enter_context(tensorboard_log(out / LOGS, trainer))))
        setup.say(introduction(trainer))

        steps, step_tokens = trainer.steps, settings.step_sequences * settings.context
        # A measurement may not read more tokens than the training steps between two measurements.
        measure_every = settings.held_out_every or math.ceil(
            max(steps / MEASUREMENTS, sum(batch.tokens.numel() for batch in held_out) / step_tokens)
        )
        started = saved_at = time.monotonic()
        interrupted = stack.enter_context(delayed_interrupt())
        for done in range(first + 1, steps + 1):
            figures = trainer.step()
            if held_out and (done % measure_every == 0 or done == steps):
                trainer.held_out_losses[done] = trainer.held_out_loss(held_out)
            is_due = interrupted.is_set() or time.monotonic() - saved_at >= setup.checkpoint_seconds
            if (ranks.any(is_due) or saves.is_kept(done)) and done < steps:
                saves.save(_record(trainer, inputs))
                if ranks.any(interrupted.is_set()):
                    setup.say(f"Saved step {done}. Run the same command again to resume.")
                    raise KeyboardInterrupt
                saved_at = time.monotonic()
            pace = max(time.monotonic() - started, 1e-9) / (done - first)  # seconds per step
            more: Any = (
                trainer.held_out_losses.get(done),
                step_tokens / pace,
                (steps - done) * pace,
                inputs.memory,
            )
            for listener in listeners:
                listener(TrainingProgress("training", done, steps, *figures, *more))
        saves.finish(record := _record(trainer, inputs))
    return TrainingResult(**record["result"])


def _batches(inputs: Inputs, out: Path, report: Report) -> tuple[Batches, list[TrainingBatch]]:
    """Return the training batches, and the held-out batches, which are the same for every seed."""
    if not (out / RECORD).exists():
        raise GramletError(f"{out} is not the folder of rank 0: all ranks must share one output folder")
    unseen, files = (
        corpus.token_files(
            inputs.tokenizer, inputs.eos, lambda done: report(TrainingProgress("tokenizing", done))
        )
        for corpus in (inputs.held_out, inputs.corpus)
    )
    settings, shape = inputs.settings, (inputs.eos, inputs.settings.context)
    held_out = (
        Batches(unseen, *shape, settings.batch_size, 0).sample(settings.held_out_tokens) if unseen else []
    )
    return Batches(files, *shape, settings.step_sequences, inputs.seed), held_out


def _begin(trainer: Trainer, inputs: Inputs) -> None:
    if inputs.start:
        start_from(trainer, inputs.start.folder, backbone_alone=not inputs.starts_with_memory)
    if trainer.model.xgram and not inputs.starts_with_memory:
        trainer.model.xgram.route_by(trainer.batches.token_counts(trainer.model.config.vocab_size))


def _record(trainer: Trainer, inputs: Inputs) -> Record:
    """The contents of training.json after the steps so far."""
    settings, done = inputs.settings, len(trainer.losses)
    loss = statistics.fmean(trainer.losses[-max(1, done // 20) :])
    tokens = done * settings.step_sequences * settings.context
    return {
        "inputs": inputs.record(),
        "result": TrainingResult(done, tokens, loss, trainer.held_out_losses.get(done)).as_dict(),
        "held_out_losses": dict(trainer.held_out_losses),
        "row_updates": trainer.row_updates(),
    }


def _folders(out: Location, control: Location | None) -> list[Path]:
    if control is None:
        return [path_of(out)]
    first, second = path_of(out).resolve(), path_of(control).resolve()
    if first.is_relative_to(second) or second.is_relative_to(first):
        raise GramletError(
            f"the control needs a folder of its own, which is neither inside {out} nor around it"
        )
    return [Path(out), Path(control)]


def _finished(out: Path, inputs: Inputs, ranks: Ranks) -> TrainingResult | None:
    result = ranks.together(lambda: finished_result(out, inputs.record()))
    ranks.require_agreement({"output folder": result})
    if result:
        ranks.on(0, lambda: tidy(out, inputs.settings.keep_every))
    return TrainingResult(**result) if result else None
