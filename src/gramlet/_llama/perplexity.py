"""A GGUF's predictions on a text, from llama-perplexity: with its own table, or with rows from Python."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from gramlet._errors import GramletError
from gramlet._llama.program import Additions, LlamaProgram, install_advice
from gramlet._sources.tensors import Checkpoint
from gramlet._util import system
from gramlet._util.threads import Workers

PROGRAM = "llama-perplexity"
REQUESTS, ANSWERS = "GRAMLET_ROW_REQUESTS", "GRAMLET_ROW_ANSWERS"  # see csrc/ggml/piped_rows.h
MAGIC = b"_logits_"
OTHER_MODEL = re.compile(r"LLAMA_ARG_(HF_REPO|HF_FILE|MODEL_URL|DOCKER_REPO|SHARD)")  # each overrules -m
LOG_LINES = 5

Rows = Callable[[np.ndarray], np.ndarray]  # ids -> float32 [ids, width]


class Predictions(NamedTuple):
    """The predictions in the second half of a window, the only ones that llama-perplexity keeps."""

    targets: np.ndarray  # [scored]
    # A log-probability is its code times a step, plus a floor. The floor is at most 16 nats below the best.
    codes: np.ndarray  # uint16 [scored, vocabulary]
    steps: np.ndarray  # float32 [scored]
    floors: np.ndarray  # float32 [scored]
    total: int  # the number of windows in the text


class Perplexity:
    def __init__(self, model: Checkpoint, context: int, windows: int) -> None:
        if not (path := shutil.which(PROGRAM)):
            raise GramletError(
                f"a GGUF is measured with {PROGRAM}, which is not on the PATH: {install_advice(model)}"
            )
        self._program, self._model = LlamaProgram([path]), model
        self._context, self._windows = context, windows
        self._plugged_in = self._program.plugged_in()
        if fault := self._program.fault_with(model):
            raise GramletError(fault)

    def windows(self, text: Path, rows: Rows | None = None) -> Iterator[Predictions]:
        """Without `rows`, the plug-in is not loaded at all."""
        variables, flags = self._plugged_in if rows else Additions({}, [])
        model = self._model.store.fetch(next(iter(self._model.splits)))
        # Its batch must be a multiple of the window.
        sizes = {"-c": self._context, "-b": self._context * max(1, 2048 // self._context)}
        options = {
            "-m": system.plain_path(model),
            "-f": system.plain_path(text),
            "--chunks": self._windows,
            **sizes,
        }
        inherited = {name: value for name, value in os.environ.items() if not OTHER_MODEL.fullmatch(name)}
        with ExitStack() as stack:
            # `logits` is closed first, which ends a program that is still writing to it.
            requests, answers, logits = (
                stack.enter_context(closing(system.Pipe(mode))) for mode in ("rb", "wb", "rb")
            )
            log = stack.enter_context(tempfile.TemporaryFile())
            options["--save-all-logits"] = logits.name
            process = subprocess.Popen(
                [str(self._program), *(str(word) for pair in options.items() for word in pair), *flags],
                env=inherited
                | variables
                | ({REQUESTS: requests.name, ANSWERS: answers.name} if rows else {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=logits.inherited + requests.inherited + answers.inherited,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            served = stack.enter_context(Workers(1)).submit(partial(_serve, process, requests, answers, rows))
            try:
                yield from _read_windows(logits.connect(process), process)
            except EOFError:
                served.result()  # whose failure would be the cause
                process.wait()
                log.seek(0)
                last = log.read().decode(errors="replace").strip().splitlines()[-LOG_LINES:]
                case = "with gramlet's plug-in" if rows else "on the unmodified model"
                raise GramletError("\n  ".join([f"{self._program} stopped early {case}:", *last])) from None
            if served.result() < self._context and rows:
                raise GramletError(f"{self._program} did not read its rows from the plug-in")


def _serve(process: subprocess.Popen, requests: system.Pipe, answers: system.Pipe, rows: Rows | None) -> int:
    """Until the program ends. Returns how many rows it asked for."""
    asked = 0
    with closing(requests), closing(answers), suppress(EOFError):
        incoming, outgoing = requests.connect(process), answers.connect(process)
        while rows:
            ids = _read(incoming, "i4", _read(incoming, "i8", 1).item())
            found = np.ascontiguousarray(rows(ids), np.float32)
            with suppress(OSError):  # it has ended, as the next read shows
                outgoing.write(found.data)
                outgoing.flush()
            asked += len(ids)
    return asked


def _read_windows(stream: IO[bytes], process: subprocess.Popen) -> Iterator[Predictions]:
    if _read(stream, "u1", len(MAGIC)).tobytes() != MAGIC:
        raise GramletError(f"this {PROGRAM} saves its logits in a format that gramlet does not know")
    context = _read(stream, "i4", 1).item()
    try:
        vocabulary, count = _read(stream, "i4", 2).tolist()
    except EOFError:
        if process.wait():
            raise
        # Its log would say so too, but it can lose its last lines when it exits.
        raise GramletError(
            f"the text is too short, because {PROGRAM} needs two windows of {context} tokens: "
            "pass more text, or a smaller context"
        ) from None
    record = np.dtype([("step", "f4"), ("floor", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
    for tokens in _read(stream, "i4", count * context).reshape(count, context):
        found = _read(stream, record, len(targets := tokens[context // 2 + 1 :]))
        yield Predictions(targets, found["codes"][:, :vocabulary], found["step"], found["floor"], count)


def _read(stream: IO[bytes], dtype: str | np.dtype, count: int) -> np.ndarray:
    if len(data := stream.read(size := count * np.dtype(dtype).itemsize)) < size:
        raise EOFError
    return np.frombuffer(data, dtype)
