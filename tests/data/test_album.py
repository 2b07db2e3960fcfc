"""Pictures are decoded ahead of their step, and once where they can be kept."""

import threading

import numpy as np
import pytest

from onert_train import Data, DataError, Settings
from onert_train.data import album, spill
from onert_train.data.images import ImageColumn
from onert_train.errors import WriteError
from tests.support import cnn, require

LOOKED_AT = 16  # Before the run, to see how the inputs are scaled.


@pytest.fixture
def decoded(tmp_path, monkeypatch):
    """The row of each decoding."""
    image, rng, calls = require("PIL.Image"), np.random.default_rng(0), []
    for i in range(45):
        (folder := tmp_path / "photos" / "abc"[i % 3]).mkdir(parents=True, exist_ok=True)
        image.fromarray(rng.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(
            folder / f"{i}.png"
        )
    load = ImageColumn.load

    def counted(self, row, *rest):
        calls.append(row)
        return load(self, row, *rest)

    monkeypatch.setattr(ImageColumn, "load", counted)
    monkeypatch.chdir(tmp_path)
    return calls


def trained(**settings):
    model = cnn()
    data = Data.open("photos", input_range="imagenet")
    model.fit(data, Settings(epochs=3, learning_rate=0.01, batch_size=40, threads=2, **settings))
    return model.to_bytes()


@pytest.mark.parametrize("most_in_memory", [1, 1 << 20], ids=["on disk", "in memory"])
def test_each_is_decoded_once_even_if_it_is_flipped(decoded, most_in_memory, monkeypatch):
    monkeypatch.setattr(album, "_MOST_IN_MEMORY", most_in_memory)
    kept = trained(flip=True)
    assert len(decoded) == 45 + LOOKED_AT
    monkeypatch.setattr(spill, "has_room", lambda size: False)
    assert trained(flip=True) == kept
    assert len(decoded) > 4 * 45


def test_crops_come_from_the_file_each_time(decoded, monkeypatch):
    cropped = trained(crop=True)
    assert len(decoded) == 4 * 45 + LOOKED_AT
    monkeypatch.setattr(album.Album, "decoding", lambda *arguments: [])
    assert trained(crop=True) == cropped != trained()


def test_a_full_disk_only_costs_time(decoded, monkeypatch):
    def fail(*arguments):
        raise WriteError("full")

    expected = trained()
    monkeypatch.setattr(spill.Store, "write", fail)
    assert trained() == expected


def test_all_threads_decode_and_the_first_fault_is_named(decoded, monkeypatch):
    meeting, load = threading.Barrier(2, timeout=30), ImageColumn.load

    def fail_together(self, row, *rest):
        if len(decoded) < LOOKED_AT:
            return load(self, row, *rest)
        meeting.wait()
        raise DataError(f"row {row}")

    monkeypatch.setattr(ImageColumn, "load", fail_together)
    with pytest.raises(DataError, match="row 0"):
        cnn().predict(Data.open("photos", input_range="0..1"), Settings(threads=2))
