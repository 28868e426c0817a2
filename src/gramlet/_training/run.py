"""A training run, from text files to a checkpoint. Started again, it goes on from its last saved step."""

import dataclasses
import hashlib
import json
import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from tokenizers import Tokenizer

from gramlet._arguments import Location, warn_unused, whole_number
from gramlet._decoder.architecture import FORMAT_VERSION, MEMORIES, memory_named
from gramlet._decoder.checkpoint import RECORD
from gramlet._decoder.decoder import Decoder
from gramlet._errors import GramletError
from gramlet._files import write_json
from gramlet._memory.tables import trainable_table
from gramlet._text.texts import Text, TextSource, open_texts, passages_of
from gramlet._training.corpus import Batches, write_tokens
from gramlet._training.folder import SCRATCH, STATE, TOKENS, claim, finished_result
from gramlet._training.ranks import ALONE, Ranks, join_ranks
from gramlet._training.settings import Settings, SettingsSource, read_settings
from gramlet._training.sharding import ShardedTable, save_decoder
from gramlet._training.tokenizer import open_tokenizer, train_tokenizer
from gramlet._training.trainer import Trainer


@dataclass(frozen=True)
class TrainingProgress:
    stage: Literal["tokenizing", "training"]
    done: int  # tokens or steps
    total: int | None = None
    loss: float | None = None


Report = Callable[[TrainingProgress], None]


@dataclass(frozen=True)
class TrainingResult:
    steps: int
    tokens: int
    loss: float  # nats per token, the mean over the last twentieth of the steps


def train(
    texts: TextSource,
    out: Location,
    *,
    memory: str = "engram",
    config: SettingsSource = None,
    seed: int = 0,
    tokenizer: Location | None = None,
    device: str = "cpu",
    checkpoint_seconds: float = 300,
    distributed: bool = False,
    timeout_seconds: float = 300,
    progress: Report | None = None,
) -> TrainingResult:
    """Train a decoder with n-gram memory on plain text or JSONL files, and write a checkpoint to `out`.

    The options are those of `gramlet.train`. `out` must be new, empty, or this same run's: an interrupted run
    goes on from its last saved step, and a finished one returns its result. Nothing else is ever overwritten.
    """
    out, settings = Path(out), read_settings(config)
    whole_number(seed, "the seed", 0, 2**63 - 1)
    sizes = {name for kind in MEMORIES.values() for name in kind.sizes} - set(memory_named(memory).sizes)
    warn_unused(f"with the memory {memory!r}", **{name: settings.is_chosen(name) for name in sorted(sizes)})
    warn_unused("without a gate", sparse_gates=settings.sparse_gates and not memory_named(memory).gated)
    if not isinstance(config, Settings):  # the testbed's also describe the tokenizer that it brings
        warn_unused(
            "on a given tokenizer", vocab_size=tokenizer is not None and settings.is_chosen("vocab_size")
        )
    warn_unused("on a lone process", timeout_seconds=timeout_seconds != 300 and not distributed)
    device = _own_device(device, distributed)
    try:
        with ExitStack() as stack:
            ranks = (
                stack.enter_context(join_ranks(device != "cpu", timeout_seconds)) if distributed else ALONE
            )
            report = progress if progress and ranks.leads else lambda _: None
            if settings.batch_size < ranks.size:
                raise GramletError(
                    f"batch_size is {settings.batch_size} in all, which is too few for {ranks.size} ranks"
                )
            corpus = ranks.together(lambda: open_texts(texts, settings.text_field, without=[out]))
            vocabulary, eos = ranks.together(lambda: _tokenizer(corpus, tokenizer, settings))
            inputs = {
                "format_version": FORMAT_VERSION,
                "memory": memory,
                "seed": seed,
                **dataclasses.asdict(settings),
                "texts": ranks.together(lambda: [text.digest() for text in corpus]),
                "tokenizer": hashlib.sha256(f"{eos} {vocabulary.to_str()}".encode()).hexdigest(),
            }
            finished = ranks.together(lambda: finished_result(out, inputs))
            _require_agreement(ranks, inputs | {"output folder": finished})
            if finished:
                return TrainingResult(**finished)

            described = settings.config(memory, vocabulary, eos)
            model = ranks.together(lambda: _new_model(described, vocabulary, seed, device, ranks))
            ranks.on(0, lambda: stack.enter_context(claim(out, inputs)))
            ranks.on(0, lambda: _tokenize(corpus, model, settings, out / SCRATCH / TOKENS, report))
            result, row_updates = _fit(
                model, settings, seed, out / SCRATCH, ranks, checkpoint_seconds, report
            )
            save_decoder(model, out, ranks)
            record = {"inputs": inputs, "result": dataclasses.asdict(result), "row_updates": row_updates}
            ranks.on(0, lambda: write_json(record, out / RECORD))
            return result
    except OSError as error:
        raise GramletError(f"{error.filename or out}: {error.strerror or error}") from error


def _require_agreement(ranks: Ranks, inputs: dict[str, Any]) -> None:
    first, *others = map(json.loads, ranks.texts(json.dumps(inputs)))
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first if theirs.get(name) != first[name]]:
            raise GramletError(f"ranks 0 and {rank} differ in their {differing[0]}: give every rank the same")


def _tokenize(texts: list[Text], model: Decoder, settings: Settings, file: Path, report: Report) -> None:
    if not file.exists():
        passages = passages_of(texts)
        write_tokens(
            passages, model.tokenizer, model.eos, file, lambda n: report(TrainingProgress("tokenizing", n))
        )


def _fit(
    model: Decoder,
    settings: Settings,
    seed: int,
    scratch: Path,
    ranks: Ranks,
    checkpoint_seconds: float,
    report: Report,
) -> tuple[TrainingResult, dict[str, dict[str, int]]]:
    def prepare() -> tuple[Batches, Trainer]:
        if not (scratch / TOKENS).exists():
            raise GramletError(f"{scratch.parent} is not the folder of rank 0: all ranks must share one")
        batches = Batches(scratch / TOKENS, model.eos, settings.context, settings.step_sequences, seed)
        trainer = Trainer(model, settings, batches.steps(settings.epochs), ranks)
        if (scratch / STATE).exists():
            trainer.restore(scratch / STATE)
        elif model.xgram:
            model.xgram.route_by(batches.token_counts(model.config.vocab_size))
        return batches, trainer

    batches, trainer = ranks.together(prepare)
    _require_agreement(ranks, {"saved step": len(trainer.losses)})
    steps, saved_at = trainer.steps, time.monotonic()
    for step in range(len(trainer.losses), steps):
        loss = trainer.step(batches[step])
        if ranks.any(time.monotonic() - saved_at >= checkpoint_seconds):
            trainer.save(scratch / STATE)
            saved_at = time.monotonic()
        report(TrainingProgress("training", step + 1, steps, loss))
    final_loss = statistics.fmean(trainer.losses[-max(1, steps // 20) :])
    tokens = steps * settings.step_sequences * settings.context
    return TrainingResult(steps, tokens, final_loss), trainer.row_updates()


def _tokenizer(texts: list[Text], source: Location | None, settings: Settings) -> tuple[Tokenizer, int]:
    if not texts:
        raise GramletError("the corpus is empty: no text file was given")
    for text in texts:
        if next(text.passages(), None) is None:
            raise GramletError(f"{text} is empty: it holds no text to train on")
    if source is not None:
        return open_tokenizer(source)
    return train_tokenizer(passages_of(texts), settings.vocab_size)


def _own_device(device: str, distributed: bool) -> str:
    if distributed and device == "cuda":
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    usable = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if device not in usable and f"{device}:0" not in usable:
        raise GramletError(f"cannot train on the device {device!r}: this machine has {', '.join(usable)}")
    if distributed and device != "cpu":
        torch.cuda.set_device(device)  # NCCL works on the current one
    return device


def _new_model(config: dict[str, Any], tokenizer: Tokenizer, seed: int, device: str, ranks: Ranks) -> Decoder:
    new_table = partial(ShardedTable, ranks=ranks) if ranks.size > 1 else trainable_table
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return Decoder(config, tokenizer, new_table).to(device)
        except RuntimeError as error:  # how torch reports a failed allocation
            raise GramletError(
                f"cannot allocate the model; try smaller tables, or more ranks: {error}"
            ) from error
