"""Converts a user's token counts to an array, and checks that they fit the model's tokenizer."""

import os
from collections import Counter
from collections.abc import Mapping
from itertools import chain, islice
from numbers import Integral
from typing import Any

import numpy as np

from gramlet._errors import GramletError
from gramlet._families.xgram.routing import checked_counts
from gramlet._sources.models import open_model
from gramlet._text.texts import Text, is_path, open_texts, passages_of
from gramlet._text.tokenizer import load_tokenizer

PASSAGES_AT_ONCE = 16  # the tokenizer takes about 100 bytes per character, so it never gets the entire text


def by_id(given: Any, model: Any, tokenizer: Any) -> np.ndarray:
    """Return the counts as int64 [rows of the model's embedding]."""
    counts = np.zeros(model.config.vocab_size, np.int64)
    if texts := _texts_in(given):
        given = _count(texts, own_tokenizer(model, tokenizer))
    if isinstance(given, Mapping):
        ids, values = _ids_of(list(given), model, tokenizer), checked_counts(list(given.values()))
        if outside := [token for token in ids if not 0 <= token < len(counts)]:
            raise GramletError(
                f"the counts are from another tokenizer: they have the id {outside[0]:,}, "
                f"and the model has {len(counts):,} tokens"
            )
        counts[ids] = values
        return counts
    values = checked_counts(given)
    # Some embeddings have spare rows beyond the tokenizer's last id.
    if len(values) != len(counts) and not len(counts) > len(values) == _tokenizer_size(model, tokenizer):
        raise GramletError(
            f"the counts are from another tokenizer, or are too short: they cover {len(values):,} tokens, "
            f"and the model has {len(counts):,}. With np.bincount, pass minlength={len(counts)}"
        )
    counts[: len(values)] = values
    return counts


def _texts_in(given: Any) -> list[Text]:
    """The texts that `given` holds or names. There are none if it holds counts."""
    if isinstance(given, str) and len(given.split(maxsplit=1)) > 1 and not is_path(given):
        given = [{"text": given}]
    items = [given] if isinstance(given, str | os.PathLike) else given
    is_text = isinstance(items, list | tuple) and items and isinstance(items[0], str | os.PathLike | Mapping)
    return open_texts(items) if is_text else []


def _count(texts: list[Text], tokenizer: Any) -> Counter[int]:
    passages, counts = (text for text, _ in passages_of(texts)), Counter[int]()
    while batch := list(islice(passages, PASSAGES_AT_ONCE)):
        counts.update(chain(*tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"]))
    return counts


def _ids_of(tokens: list[Any], model: Any, tokenizer: Any) -> list[int]:
    if all(isinstance(token, Integral) for token in tokens):
        return tokens
    if invalid := [token for token in tokens if not isinstance(token, str)]:
        raise GramletError(
            f"token_counts must be keyed by ids or by tokens, but it has the key {invalid[0]!r}"
        )
    vocabulary = own_tokenizer(model, tokenizer).get_vocab()
    if unknown := [token for token in tokens if token not in vocabulary]:
        raise GramletError(
            f"the counts are from another tokenizer: {len(unknown):,} of their {len(tokens):,} tokens, such "
            f"as {unknown[0]!r}, are not in the model's vocabulary"
        )
    return [vocabulary[token] for token in tokens]


def _tokenizer_size(model: Any, tokenizer: Any) -> int | None:
    return (
        len(own_tokenizer(model, tokenizer).get_vocab())
        if tokenizer is not None or model.name_or_path
        else None
    )


def own_tokenizer(model: Any, tokenizer: Any) -> Any:
    if tokenizer is not None:
        return tokenizer
    if not model.name_or_path:
        raise GramletError("the model was not loaded from a checkpoint, so pass its tokenizer as `tokenizer`")
    return load_tokenizer(open_model(model.name_or_path))
