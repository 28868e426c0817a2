import ml_dtypes
import numpy as np
import pytest
import torch

import gramlet
from gramlet import GramletError

FORMS = {
    "float64": lambda rows: rows.astype(np.float64),
    "big-endian": lambda rows: rows.astype(">f4"),
    "column-major": np.asfortranarray,
    "strided": lambda rows: rows.repeat(2, axis=1)[:, ::2],
    "bfloat16 array": lambda rows: rows.astype(ml_dtypes.bfloat16),
    "tensor": lambda rows: torch.tensor(rows, requires_grad=True),
    "transposed bfloat16": lambda rows: torch.tensor(rows.T).contiguous().bfloat16().T,
    "embedding": lambda rows: torch.nn.Embedding.from_pretrained(torch.tensor(rows), freeze=False),
    "bag": lambda rows: torch.nn.EmbeddingBag.from_pretrained(torch.tensor(rows)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_matrix_in_memory_gives_the_rows_that_its_file_gives(form, tmp_path, rng, small_parts):
    rows = rng.normal(size=(300, 64)).astype(ml_dtypes.bfloat16).astype(np.float32)
    np.save(tmp_path / "t.npy", rows)
    expected = gramlet.compress(tmp_path / "t.npy", tmp_path / "expected", effort="fast")["t"]
    table = gramlet.compress(FORMS[form](rows), tmp_path / "pack", effort="fast")["weight"]
    assert np.array_equal(table.lookup(np.arange(300)), expected.lookup(np.arange(300)))


def test_a_matrix_that_changes_is_not_resumed(tmp_path, rng, small_parts):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    rows = rng.normal(size=(300, 64))
    with pytest.raises(KeyboardInterrupt):
        gramlet.compress(rows, tmp_path, progress=interrupt)
    rows[1, 1] *= -1
    with pytest.raises(GramletError, match="changed since"):
        gramlet.compress(rows, tmp_path)
    rows[1, 1] *= -1
    assert gramlet.compress(rows, tmp_path)["weight"].rows == 300


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([[0.0] * 64], "not a list"),
        (torch.nn.Linear(64, 2), "not a Linear"),
        (np.zeros(64), r"float64 \[64\]"),
        (torch.zeros(2, 64, dtype=torch.int8), r"int8 \[2, 64\]"),
        (np.zeros((0, 64)), "has 0 rows"),
        (np.zeros((2, 0)), "of width 0"),
        (np.full((2, 64), np.nan), "non-finite"),
        (np.ma.masked_equal(np.eye(64), 1), "masked"),
        (torch.empty(2, 64, device="meta"), "on meta"),
        (torch.eye(64).to_sparse(), "sparse_coo"),
        (torch.nn.Embedding(2, 64, max_norm=1), "max_norm"),
    ],
)
def test_what_is_no_table(source, message, tmp_path):
    with pytest.raises(GramletError, match=message):
        gramlet.compress(source, tmp_path / "pack")
