"""Everything that determines a run's result. It is checked before anything is written."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from gramlet._attach.attached import attached_tables
from gramlet._decoder.architecture import MEMORY_SIZES, backbone_sizes, memory_named
from gramlet._decoder.checkpoint import RECORD, WEIGHTS, read_config
from gramlet._decoder.vocabulary import TOKENIZER, read_tokenizer
from gramlet._errors import GramletError
from gramlet._families.xgram.config import XGramConfig, is_given
from gramlet._families.xgram.routing import adjusted
from gramlet._memory.layer import vocabulary_size
from gramlet._sources.config import end_token, integer
from gramlet._sources.models import fetch_side_files, open_model
from gramlet._text.texts import TextSource, open_texts, passages_of
from gramlet._training.corpus import Corpus, holds_ids
from gramlet._training.settings import Settings
from gramlet._training.tokenizer import open_tokenizer, tokenizer_digest, train_tokenizer
from gramlet._util.arguments import Location, refuse_unused, whole_number
from gramlet._util.files import file_digest

DEFAULT_MEMORY, NO_MEMORY = "engram", "none"
RUN_VERSION = 2  # the format version of training.json
# The defaults of runs of version 1.
EARLIER_DEFAULTS = {"precision": "float32", "table_precision": "float32", "learning_rate": 0.002}
EARLIER_STREAMS = {"none": 4, "engram": 4, "qwen": 4}


@dataclass(frozen=True)
class Start:
    """A checkpoint whose weights a run begins with."""

    folder: Path
    config: dict[str, Any]
    settings: dict[str, Any]  # the settings of the run that made it, if recorded

    @classmethod
    def open(cls, location: Location) -> "Start":
        source = open_model(location)
        config = read_config(fetch_side_files(source))
        if attached_tables(source) or WEIGHTS not in source.store.files:
            raise GramletError(
                f"{source} lacks the tables to train on: start from the original checkpoint, or decompress "
                "this one"
            )
        record = source.read_json(RECORD) if RECORD in source.store.files else {}
        return cls(source.store.fetch(WEIGHTS).parent, config, record.get("inputs", {}))

    def shape(self, settings: Settings) -> Settings:
        """Take the sizes of the backbone and the memory from the checkpoint.

        Its context is only a default.
        """
        sizes = backbone_sizes(self.config)
        for name, size in sizes.items():
            if settings.is_given(name) and getattr(settings, name) not in (size, None):
                raise GramletError(f"{name} is {getattr(settings, name)}, but {size} in {self.folder}")
        for name in memory_named(self.config["memory"]).sizes:
            if name in self.settings and not settings.is_given(name):
                sizes.setdefault(name, self.settings[name])
        if not settings.is_given("context"):
            sizes["context"] = integer(self.config, "max_position_embeddings")
        return replace(settings, **sizes)


@dataclass(frozen=True)
class Inputs:
    corpus: Corpus
    held_out: Corpus
    memory: str
    settings: Settings
    seed: int
    tokenizer: Tokenizer
    eos: int
    start: Start | None
    digests: dict[str, Any]
    version: int = RUN_VERSION

    @property
    def starts_with_memory(self) -> bool:
        return self.start is not None and self.start.config["memory"] == self.memory

    def record(self) -> dict[str, Any]:
        """The inputs as they are stored in training.json."""
        chosen = {"format_version": self.version, "memory": self.memory, "seed": self.seed}
        return chosen | asdict(self.settings) | self.digests

    def config(self) -> dict[str, Any]:
        streams = self.settings.streams or (EARLIER_STREAMS.get(self.memory) if self.version == 1 else None)
        new = replace(self.settings, streams=streams).config(self.memory, self.tokenizer, self.eos)
        if not (self.start and self.starts_with_memory):
            return new
        config = self.start.config | {"max_position_embeddings": self.settings.context}
        if self.start.settings or any(map(self.settings.is_chosen, memory_named(self.memory).sizes)):
            for key, value in json.loads(json.dumps(new)).items():
                if config.get(key, value) != value:
                    raise GramletError(
                        f"the settings give the memory a different {key} than {self.start.folder} has"
                    )
        return config

    def for_run(self, recorded: dict[str, Any], precision: str) -> "Inputs":
        """Fill in the defaults of the `recorded` run in the output folder, or else those of a new run.

        A run can therefore resume in a later release, or on a device with a different default `precision`.
        """
        is_earlier = recorded.get("format_version") == 1
        defaults = EARLIER_DEFAULTS if is_earlier else {"precision": recorded.get("precision") or precision}
        settings = self.settings.changed(
            **{n: v for n, v in defaults.items() if getattr(self.settings, n) is None}
        )
        settings = settings.changed(table_precision=settings.table_precision or settings.precision)
        if self.memory == "xgram" and not is_earlier:
            settings = settings.changed(xgram=self._adjusted_xgram())
        return replace(self, settings=settings, version=1 if is_earlier else RUN_VERSION)

    def _adjusted_xgram(self) -> XGramConfig | None:
        """X-GRAM's settings, adjusted to the vocabulary, or in the same way as the starting checkpoint's."""
        given = self.settings.xgram
        if self.start and self.starts_with_memory:
            stored, names = self.start.config["xgram"], ("hashing", "buckets")
            return given and replace(given, **{n: stored[n] for n in names if not is_given(given, n)})
        result = adjusted(given or XGramConfig(), vocabulary_size(self.tokenizer))
        return given if result == XGramConfig() else result  # training.json records the defaults as null

    def control(self) -> "Inputs":
        """The same backbone, initial weights and batches, without the memory."""
        if self.memory == NO_MEMORY:
            raise GramletError("a control is the same run without its memory: choose a memory")
        if self.start and self.start.config["memory"] != NO_MEMORY:
            raise GramletError(f"{self.start.folder} already has a memory, so no control can start from it")
        unused: dict[str, Any] = {name: getattr(Settings, name) for name in MEMORY_SIZES}
        settings = replace(self.settings, **unused, **backbone_sizes(self.config()))
        return replace(self, memory=NO_MEMORY, settings=settings)


def read_inputs(
    texts: TextSource,
    held_out: TextSource | None,
    memory: str | None,
    settings: Settings,
    seed: int,
    tokenizer: Location | None,
    start_from: Location | None,
    outputs: Sequence[Path],
    must_apply: Collection[str] = (),
) -> Inputs:
    """`must_apply` names the settings for which it is an error to have no effect."""
    whole_number(seed, "the seed", 0, 2**63 - 1)
    start = None if start_from is None else Start.open(start_from)
    if memory is None:
        memory = start.config["memory"] if start else DEFAULT_MEMORY
    for name, reason in _unused_settings(memory, held_out is not None, bool(start or tokenizer)).items():
        refuse_unused(reason, **{name: name in must_apply and settings.is_chosen(name)})
    if start:
        if start.config["memory"] not in (memory, NO_MEMORY):
            raise GramletError(f"{start.folder} has the memory {start.config['memory']!r}, not {memory!r}")
        if tokenizer is not None:
            raise GramletError(f"{start.folder} has its own tokenizer, so you cannot pass another one")
        settings = start.shape(settings)

    unseen = Corpus.of(open_texts(held_out, settings.text_field, outputs))
    left_out = [*outputs, *(text.path for text in unseen.texts if text.path)]
    corpus = Corpus.of(open_texts(texts, settings.text_field, left_out))
    if not corpus.texts:
        raise GramletError("the corpus is empty: no text file was given")
    trained_on = {file.resolve() for text in corpus.texts for file in text.files}
    for text, digest in zip(unseen.texts, unseen.digests, strict=True):
        if digest in corpus.digests or trained_on.intersection(map(Path.resolve, text.files)):
            raise GramletError(f"{text} is also in the training text, so it cannot be held out")

    if start:
        vocabulary, eos = read_tokenizer(start.folder / TOKENIZER), end_token(start.config)
    elif tokenizer is not None:
        vocabulary, eos = open_tokenizer(tokenizer)
    else:
        vocabulary, eos = _own_tokenizer(corpus, unseen, settings.vocab_size)
    digests = {
        "texts": corpus.digests,
        "held_out": unseen.digests or None,
        "start_from": start and file_digest(start.folder / WEIGHTS),
        "tokenizer": tokenizer_digest(vocabulary, eos),
    }
    return Inputs(corpus, unseen, memory, settings, seed, vocabulary, eos, start, digests)


def _own_tokenizer(corpus: Corpus, unseen: Corpus, size: int) -> tuple[Tokenizer, int]:
    if given := [text for text in (*corpus.texts, *unseen.texts) if holds_ids(text)]:
        raise GramletError(f"{given[0]} holds token ids: name the tokenizer that made them, with --tokenizer")

    def write(draft: Path) -> None:
        draft.write_text(train_tokenizer(passages_of(corpus.texts), size)[0].to_str(), encoding="utf-8")

    return open_tokenizer(corpus.cached(write, "tokenizer", size))


def _unused_settings(memory: str, holds_out: bool, has_tokenizer: bool) -> dict[str, str]:
    """The settings that have no effect on this run, each with the reason."""
    kind = memory_named(memory)
    unused = {name: f"with the memory {memory!r}" for name in MEMORY_SIZES if name not in kind.sizes}
    unused |= {"sparse_gates": "without a gate"} if not kind.gated else {}
    unused |= {} if holds_out else dict.fromkeys(("held_out_every", "held_out_tokens"), "without held_out")
    unused |= {"vocab_size": "with an existing tokenizer"} if has_tokenizer else {}
    return unused
