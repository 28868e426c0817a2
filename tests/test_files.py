"""Locks and drafts."""

import pytest

from gramlet import GramletError
from gramlet._files import draft_of, replacing, write_text


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_text("old", tmp_path / "a.txt")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "a.txt") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "old"}


def test_what_a_killed_process_left_is_neither_used_nor_kept(tmp_path):
    draft_of(tmp_path / "out").mkdir(parents=True)
    (draft_of(tmp_path / "out") / "stale").touch()
    with replacing(tmp_path / "out") as draft:
        draft.mkdir()
    assert list(tmp_path.rglob("*")) == [tmp_path / "out"]


def test_a_second_writer_is_refused_and_spoils_nothing(tmp_path):
    with replacing(tmp_path / "a.txt") as draft:
        draft.write_text("first")
        with pytest.raises(GramletError, match="another process is writing"):
            write_text("second", tmp_path / "a.txt")
    assert (tmp_path / "a.txt").read_text() == "first"
