"""Warnings about inputs in another range than the model expects."""

import pytest

from onert_train import Data, Settings
from tests.builders.trained_classifiers import (
    FLOWER_CLASSES,
    flower_images,
    flower_model,
    with_normalization,
)
from tests.support import Recorder


@pytest.mark.parametrize("max_pixel", [255, 1])
def test_arrays_outside_the_range_in_the_metadata_get_a_warning_with_the_flags(max_pixel):
    model = with_normalization(flower_model(), [127.5], [127.5])
    x, y = flower_images(FLOWER_CLASSES)
    recorder = Recorder()
    model.evaluate(Data(x / 255 * max_pixel, y), observer=recorder)
    assert recorder.said("expects -1 to 1")
    assert recorder.said("--input-mean 127.5 --input-std 127.5")
    for data in Data(x / 127.5 - 1, y), Data(x, y, input_range="-1..1"):
        recorder = Recorder()
        assert model.evaluate(data, observer=recorder).accuracy > 0.95
        assert not recorder.said("Warning")


def test_data_that_is_scaled_twice_gets_a_warning():
    x, y = flower_images(FLOWER_CLASSES)
    recorder = Recorder()
    flower_model().evaluate(Data(x / 255, y, input_range="0..1"), observer=recorder)
    assert recorder.said("--input-mean")


def test_arrays_in_another_range_than_the_training_data_get_a_warning():
    model = flower_model()
    x, y = flower_images(FLOWER_CLASSES)
    model.fit(Data(x // 2, y, input_range="0..1"), Settings(epochs=0))
    recorder = Recorder()
    model.evaluate(Data(x // 2 / 127.5 - 1, y), observer=recorder)
    assert recorder.said("Warning")
    assert recorder.said("trained on values around 0.2")
