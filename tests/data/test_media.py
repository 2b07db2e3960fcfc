"""A folder with one subfolder of images per class."""

import os
import shutil

import numpy as np
import pytest

from onert_train import Data, DataError, Settings
from tests.builders.trained_classifiers import write_flower_folders
from tests.data.image.test_feed import PIXELS
from tests.support import Recorder, cnn, needs_linux, require

Image = require("PIL.Image")


@pytest.fixture
def photos(tmp_path):
    """A folder with three classes, and the hidden files that operating systems add."""
    for channel, name in enumerate(["red", "green", "blue"]):
        (tmp_path / name / ".thumbnails").mkdir(parents=True)
        for stray in ".DS_Store", "Thumbs.db", "._0.jpg", ".thumbnails/0.jpg":
            (tmp_path / name / stray).write_bytes(b"\0")
        for i in range(8):
            pixels = np.roll(PIXELS, i, 1) // 4
            pixels[..., channel] += 150
            Image.fromarray(pixels).resize((30 + i, 20)).save(tmp_path / name / f"{i}.jpg")
    return tmp_path


def test_a_folder_trains_with_sorted_classes_and_repeatable_augmentation(photos):
    def train(**settings):
        model = cnn()
        recorder = Recorder()
        history = model.fit(
            Data.open(photos, input_std=255),
            Settings(learning_rate=0.01, epochs=8, batch_size=8, **settings),
            recorder,
        )
        assert recorder.said("0 blue, 1 green, 2 red")
        assert history.epochs[-1].accuracy == 1
        return model.to_bytes()

    assert train(flip=True, crop=True) == train(flip=True, crop=True)
    assert len({train(), train(flip=True), train(crop=True)}) == 3


def test_a_damaged_image_or_an_empty_class_is_reported(photos):
    (photos / "red" / "3.jpg").write_bytes(b"not an image")
    with pytest.raises(DataError, match=r"3\.jpg cannot be read"):
        cnn().fit(Data.open(photos, input_range="0..1"))
    (photos / "empty").mkdir()
    with pytest.raises(DataError, match="empty has no images"):
        cnn().fit(Data.open(photos, input_range="0..1"))


@pytest.mark.parametrize(
    "split_names", ["train test", "Training Testing", "train_set validation", "seg_train seg_test"]
)
def test_train_and_test_folders_are_not_classes(photos, tmp_path_factory, split_names):
    folder = tmp_path_factory.mktemp("split")
    recorder = Recorder()
    for split in split_names.split():
        shutil.copytree(photos, folder / split)
    info = cnn().fit(Data.open(folder, input_range="0..1"), Settings(epochs=0), recorder).info
    assert (info.samples, info.validation_samples) == (24, 24)
    assert recorder.said("0 blue, 1 green, 2 red")


def test_folders_have_one_order_and_spelling_on_every_system(tmp_path):
    for name in "e\u0301clair", "Zebra", "apple", "fig":
        (tmp_path / name).mkdir()
        require("PIL.Image").new("RGB", (4, 4)).save(tmp_path / name / "1.png")
    (_, labels), *_ = Data.open(tmp_path).load().targets
    assert labels.read_all().tolist() == ["Zebra", "apple", "fig", "\u00e9clair"]


@needs_linux
def test_a_class_folder_whose_name_is_not_utf_8(cli, tmp_path):
    cnn().save("m.tflite")
    write_flower_folders(
        tmp_path / "photos", {os.fsdecode(b"caf\xe9"): "rose", os.fsdecode(b"caf\xe8"): "iris"}
    )
    options = ["--num-classes", "auto", "--validation-split", 0.2, "--report", "r.json"]
    options += ["--input-range", "0..255"]
    cli("m.tflite", "--data", "photos", *options, "-o", "out.tflite")
    assert "accuracy 100.00%" in cli("eval", "out.tflite", "--data", "photos").out
