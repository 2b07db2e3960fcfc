"""Other processes may write a path, or have it open, at the same time."""

from pathlib import Path

import pytest

from onert_train import WriteError
from onert_train.files import staging, write_file


def test_a_partial_file_that_another_writer_cleared_is_made_again(tmp_path):
    made = []

    def make_while_another_writes(partial):
        partial.touch()
        made.append(partial)
        if len(made) == 1:
            write_file(tmp_path / "model", [b"other"])

    with staging(tmp_path / "model", make_while_another_writes) as partial:
        write_file(tmp_path / "model", [b"third"])
        assert partial.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_file_that_cannot_take_its_place_is_kept_beside_it(tmp_path, monkeypatch):
    def refuse(self, target):
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with pytest.raises(WriteError, match="open in another program") as caught:
        write_file(tmp_path / "m.tflite", [b"learned"])
    (kept,) = tmp_path.iterdir()
    assert kept.read_bytes() == b"learned" and kept.name in str(caught.value)
