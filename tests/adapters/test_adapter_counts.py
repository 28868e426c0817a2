"""The token counts from which an X-GRAM adapter assigns its rows."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from tiny_adapters import (
    CONFIG,
    COUNTS,
    WORDS,
    base_model,
    pretrained,
)
from tiny_models import word_tokenizer

import gramlet
from gramlet import GramletError


def test_counts_mean_the_same_in_every_form(saved):
    by_id = Counter({token: int(count) for token, count in enumerate(COUNTS) if count})
    forms = [COUNTS.tolist(), torch.tensor(COUNTS).float(), by_id, {WORDS[t]: n for t, n in by_id.items()}]
    for counts in forms:
        assert gramlet.add_memory(pretrained(saved), CONFIG, counts).xgram.token_counts.tolist() == forms[0]
    padded = gramlet.add_memory(base_model(vocab_size=70), CONFIG, COUNTS, tokenizer=word_tokenizer(WORDS))
    assert padded.xgram.token_counts.tolist() == forms[0] + [0] * 6


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (np.ones(65), "another tokenizer.* 65 tokens, and the model has 64"),
        (np.ones(60), "another tokenizer, or are too short"),
        ({3: 1, 64: 2}, "another tokenizer: they have the id 64"),
        ({"w3": 1, "Ġthe": 2}, "another tokenizer: 1 of their 2 tokens, such as 'Ġthe'"),
        ({"w3": 1, 4: 2}, "keyed by ids or by tokens"),
        (COUNTS / COUNTS.sum(), "an integer from 0"),
        (-COUNTS, "an integer from 0"),
        ("counts.json", "counts.json does not exist"),
        (np.zeros(64), "all token counts are 0"),
    ],
)
def test_bad_counts_are_named(saved, counts, message):
    with pytest.raises(GramletError, match=message):
        gramlet.add_memory(pretrained(saved), CONFIG, counts)


def test_a_few_words_are_text_and_not_a_path(saved):
    counts = gramlet.add_memory(pretrained(saved), CONFIG, "w3 w5 w3").xgram.token_counts
    assert (counts[3], counts[5], counts.sum()) == (2, 1, 3)


def test_a_text_is_counted_with_the_models_own_tokenizer(tmp_path):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer(WORDS))
    text = " ".join(WORDS[token] for token, count in enumerate(COUNTS) for _ in range(count))
    (file := tmp_path / "train.txt").write_text(text)
    for given in (text, [text], [{"text": text}], file, str(file)):
        model = gramlet.add_memory(base_model(), CONFIG, given, tokenizer=tokenizer)
        assert model.state_dict()["xgram.token_counts"].tolist() == COUNTS.tolist()
