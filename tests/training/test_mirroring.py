"""Augmentation does not mirror images if that would change a class."""

import pytest

from onert_train import Data, Settings, SettingsError
from onert_train.data.feed import BatchIndex
from tests.builders.task_datasets import (
    write_detection_dataset,
    write_file,
    write_segmentation_dataset,
)
from tests.builders.task_models import make_segmenter, make_ssd
from tests.builders.trained_classifiers import write_flower_folders
from tests.support import cnn


@pytest.fixture
def is_mirrored(tmp_path, monkeypatch):
    """Returns a function that trains on two named classes, and says if any image was mirrored."""
    flips = []
    draw = BatchIndex.draw_augmentation

    def record(batch, row):
        params = draw(batch, row)
        flips.append(params.flip)
        return params

    def train(task, names, **options):
        if task == "detect":
            model = make_ssd()
            write_detection_dataset(tmp_path, "yolo", (8,))
            write_file(tmp_path / "data.yaml", f"names: {names!a}".replace("'", '"'))
            data = Data.open(tmp_path)
        elif task == "segment":
            model = make_segmenter()
            write_segmentation_dataset(tmp_path, count=8)
            data = Data.open(tmp_path, labels=["background", *names])
        else:
            model = cnn()
            write_flower_folders(tmp_path, dict(zip(names, ["rose", "iris"], strict=True)), 4)
            data = Data.open(tmp_path, input_range="0..1")
        model.fit(data, Settings(num_classes="auto", epochs=1, learning_rate=1e-3, **options))
        return any(flips)

    monkeypatch.setattr(BatchIndex, "draw_augmentation", record)
    return train


@pytest.mark.parametrize("task", ["detect", "segment", "classify"])
@pytest.mark.parametrize(("names", "expected"), [(["left", "right"], 0), (["cat", "dog"], 1)])
def test_augmentation_mirrors_unless_the_classes_are_sides(is_mirrored, task, names, expected):
    assert is_mirrored(task, names, augment=True) == expected


@pytest.mark.parametrize(
    "names",
    [["hand_left", "face"], ["turnLeft", "stop"], ["L_eye", "R_eye"], ["左手", "右手"], ["b", "d"]],
)
def test_other_names_for_a_side_turn_mirroring_off(is_mirrored, names):
    assert not is_mirrored("detect", names)


def test_a_side_within_another_word_does_not_count(is_mirrored):
    assert is_mirrored("detect", ["bright", "cleft"])


def test_flip_is_refused_if_it_would_exchange_two_classes(is_mirrored):
    with pytest.raises(SettingsError, match="--flip would change the class 'left hand'"):
        is_mirrored("detect", ["left hand", "right hand"], flip=True)


def test_flip_mirrors_a_class_that_only_sounds_like_a_side(is_mirrored):
    assert is_mirrored("detect", ["right whale", "orca"], flip=True)
