"""A training run, from text files to a checkpoint. Started again, it goes on from its last saved step."""

import dataclasses
import hashlib
import json
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from filelock import FileLock, Timeout
from tokenizers import Tokenizer

from gramlet._errors import GramletError
from gramlet._memory.architecture import FORMAT_VERSION, check_family
from gramlet._memory.checkpoint import CONFIG, partial_path, read_json, save_decoder, write_json
from gramlet._memory.decoder import Decoder
from gramlet._training.corpus import Batches, write_tokens
from gramlet._training.settings import Settings, SettingsSource, read_settings
from gramlet._training.texts import read_passages
from gramlet._training.tokenizer import open_tokenizer, train_tokenizer
from gramlet._training.trainer import Trainer

RECORD = "training.json"  # the run's inputs and, once it has finished, its result
SCRATCH = "training.unfinished"  # a folder for the next two files, removed at the end
TOKENS, STATE = "tokens.u32", "state.safetensors"

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class TrainingProgress:
    stage: Literal["tokenizing", "training"]
    done: int  # tokens or steps
    total: int | None = None
    loss: float | None = None


@dataclass(frozen=True)
class TrainingResult:
    steps: int
    tokens: int
    loss: float  # nats per token, the mean over the last twentieth of the steps


def train(
    texts: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    memory: str = "engram",
    config: SettingsSource = None,
    seed: int = 0,
    tokenizer: PathLike | None = None,
    device: str = "cpu",
    checkpoint_seconds: float = 300,
    progress: Callable[[TrainingProgress], None] | None = None,
) -> TrainingResult:
    """Train a decoder with n-gram memory on plain text or JSONL files, and write a checkpoint to `out`.

    `memory` is none, engram, qwen or longcat. `config` is a mapping of settings, or a TOML or JSON file.
    `tokenizer` is a tokenizer.json, a folder or a Hub id; without one, a BPE is trained on the text.

    `out` must be new, empty, or this same run's: an interrupted run goes on from its last saved step,
    and a finished one returns its result. Nothing else is ever overwritten.
    """
    paths = [Path(text) for text in ([texts] if isinstance(texts, str | os.PathLike) else texts)]
    out, settings, report = Path(out), read_settings(config), progress or (lambda _: None)
    check_family(memory)
    _check_device(device)
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise GramletError(f"the seed must be an integer from 0 to 2^63 - 1, not {seed!r}")
    try:
        vocabulary, eos = _tokenizer(paths, tokenizer, settings)
        inputs = {
            "format_version": FORMAT_VERSION,
            "memory": memory,
            "seed": seed,
            **dataclasses.asdict(settings),
            "texts": [_file_digest(path) for path in paths],
            "tokenizer": hashlib.sha256(f"{eos} {vocabulary.to_str()}".encode()).hexdigest(),
        }
        if result := _finished_result(out, inputs):
            return result
        model = _new_model(settings.config(memory, vocabulary, eos), vocabulary, seed, device)
        with _claim(out, inputs) as scratch:
            token_file = scratch / TOKENS
            if not token_file.exists():
                passages = read_passages(paths, settings.text_field)
                write_tokens(
                    passages, vocabulary, eos, token_file, lambda n: report(TrainingProgress("tokenizing", n))
                )
            batches = Batches(token_file, eos, settings.context, settings.batch_size, seed)
            result = _fit(model, batches, settings, scratch / STATE, checkpoint_seconds, report)
            del batches  # unmaps the token file, which Windows could not delete otherwise
            save_decoder(model, out)
            write_json({"inputs": inputs, "result": dataclasses.asdict(result)}, out / RECORD)
        return result
    except OSError as error:
        raise GramletError(f"{error.filename or out}: {error.strerror or error}") from error


def _fit(
    model: Decoder,
    batches: Batches,
    settings: Settings,
    state: Path,
    checkpoint_seconds: float,
    report: Callable[[TrainingProgress], None],
) -> TrainingResult:
    steps = batches.steps(settings.epochs)
    trainer = Trainer(model, settings, steps)
    if state.exists():
        trainer.restore(state)
    saved_at = time.monotonic()
    for step in range(len(trainer.losses), steps):
        loss = trainer.step(batches[step])
        if time.monotonic() - saved_at >= checkpoint_seconds:
            trainer.save(state)
            saved_at = time.monotonic()
        report(TrainingProgress("training", step + 1, steps, loss))
    final_loss = statistics.fmean(trainer.losses[-max(1, steps // 20) :])
    return TrainingResult(steps, steps * settings.batch_size * settings.context, final_loss)


def _tokenizer(paths: list[Path], source: PathLike | None, settings: Settings) -> tuple[Tokenizer, int]:
    if not paths:
        raise GramletError("the corpus is empty: no text file was given")
    for path in paths:
        if not path.is_file():  # a pipe would not do either: the text is read more than once
            raise GramletError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
        if next(read_passages([path], settings.text_field), None) is None:
            raise GramletError(f"{path} is empty: it holds no text to train on")
    if source is not None:
        return open_tokenizer(source)
    return train_tokenizer(read_passages(paths, settings.text_field), settings.vocab_size)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_device(device: str) -> None:
    usable = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if device not in usable and f"{device}:0" not in usable:
        raise GramletError(f"cannot train on the device {device!r}: this machine has {', '.join(usable)}")


def _new_model(config: dict[str, Any], tokenizer: Tokenizer, seed: int, device: str) -> Decoder:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return Decoder(config, tokenizer).to(device)
        except RuntimeError as error:  # how torch reports a failed allocation
            raise GramletError(f"cannot allocate the model; try a lower rows_per_head: {error}") from error


def _finished_result(out: Path, inputs: dict[str, Any]) -> TrainingResult | None:
    """None if there is work left to do in `out`. Refuses a folder that holds anything but this run."""
    record = read_json(out / RECORD) if (out / RECORD).exists() else {}
    if not isinstance(record.get("inputs"), dict):
        if out.exists() and set(out.iterdir()) - {out / SCRATCH, partial_path(out / RECORD)}:
            raise GramletError(f"{out} is not empty and holds no training run: choose another folder")
        return None
    for name, value in json.loads(json.dumps(inputs)).items():
        if (earlier := record["inputs"].get(name)) != value:
            change = "" if name in ("texts", "tokenizer") else f" ({earlier!r}, not {value!r})"
            raise GramletError(
                f"{out} holds a run that differs in its {name}{change}: choose another folder, or delete it"
            )
    return TrainingResult(**record["result"]) if "result" in record and (out / CONFIG).exists() else None


@contextmanager
def _claim(out: Path, inputs: dict[str, Any]) -> Iterator[Path]:
    """Keep other processes out of `out`, and lend its scratch folder until the run has finished."""
    scratch = out / SCRATCH
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(scratch / "lock").acquire(blocking=False)
    except Timeout as error:
        raise GramletError(f"another process is training in {out}") from error
    with lock:
        _finished_result(out, inputs)  # another run may have come and gone since the first look
        write_json({"inputs": inputs}, out / RECORD)
        try:
            yield scratch
        except GramletError:
            # With no step saved there is nothing to resume, so let a corrected command have the folder.
            if not (scratch / STATE).exists() and not (out / CONFIG).exists():
                (out / RECORD).unlink()
                (scratch / TOKENS).unlink(missing_ok=True)
            raise
    shutil.rmtree(scratch)
