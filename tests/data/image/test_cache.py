"""Images are decoded before their step, and only once if there is room to cache them."""

import threading

import numpy as np
import pytest

from onert_train import Data, DataError, Settings
from onert_train.data.arrays.disk_array import DiskArray
from onert_train.data.image import cache
from onert_train.data.image.column import ImageColumn
from onert_train.errors import WriteError
from tests.support import cnn, require

NUM_IMAGES = 45


@pytest.fixture
def decoded_rows(tmp_path, monkeypatch):
    """Write the folder `photos`, and return a list that records the row of each decoding."""
    pillow = require("PIL.Image")
    rng = np.random.default_rng(0)
    for i in range(NUM_IMAGES):
        folder = tmp_path / "photos" / "abc"[i % 3]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(20, 24, 3), dtype=np.uint8)
        pillow.fromarray(pixels).save(folder / f"{i}.png")
    rows = []
    load = ImageColumn.load

    def recording_load(self, row, *rest, **keywords):
        rows.append(row)
        return load(self, row, *rest, **keywords)

    monkeypatch.setattr(ImageColumn, "load", recording_load)
    monkeypatch.chdir(tmp_path)
    return rows


def train(**settings):
    model = cnn()
    data = Data.open("photos", input_range="imagenet")
    model.fit(data, Settings(epochs=3, learning_rate=0.01, batch_size=40, threads=2, **settings))
    return model.to_bytes()


@pytest.mark.parametrize("memory_limit", [1, 1 << 20], ids=["on disk", "in memory"])
def test_each_image_is_decoded_once_even_with_flips(decoded_rows, memory_limit, monkeypatch):
    monkeypatch.setattr(cache, "MAX_MEMORY_CACHE_BYTES", memory_limit)
    cached_result = train(flip=True)
    assert len(decoded_rows) == NUM_IMAGES
    monkeypatch.setattr(cache, "has_room", lambda size: False)
    assert train(flip=True) == cached_result
    assert len(decoded_rows) > 4 * NUM_IMAGES


def test_random_crops_are_cut_from_one_more_decoding(decoded_rows, monkeypatch):
    cropped = train(crop=True)
    assert len(decoded_rows) == 2 * NUM_IMAGES  # The other one is for evaluation.
    monkeypatch.setattr(cache.ImageCache, "plan_prefetch", lambda *arguments: [])
    assert train(crop=True) == cropped != train()


def test_a_full_disk_does_not_change_the_result(decoded_rows, monkeypatch):
    def fail(*arguments):
        raise WriteError("full")

    expected = train()
    monkeypatch.setattr(DiskArray, "write", fail)
    assert train() == expected


def test_all_threads_decode_and_the_first_error_is_reported(decoded_rows, monkeypatch):
    barrier = threading.Barrier(2, timeout=30)

    def fail_together(self, row, *rest):
        barrier.wait()
        raise DataError(f"row {row}")

    monkeypatch.setattr(ImageColumn, "load", fail_together)
    with pytest.raises(DataError, match="row 0"):
        cnn().predict(Data.open("photos", input_range="0..1"), Settings(threads=2))
