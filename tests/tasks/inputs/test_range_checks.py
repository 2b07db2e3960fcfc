"""Arrays in other units than their scaling is for are refused, and never scaled differently."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings
from tests.builders.trained_classifiers import (
    FLOWER_CLASSES,
    flower_images,
    flower_model,
    with_normalization,
)
from tests.support import Recorder, blobs, mlp

AS_THEY_ARE = {"input_mean": 0, "input_std": 1}


@pytest.mark.parametrize(("mean", "std"), [(0, 255), (127.5, 127.5)])
def test_normalized_arrays_are_refused_with_the_flags_that_settle_it(mean, std):
    model = with_normalization(flower_model(), [127.5], [127.5])
    x, y = flower_images(FLOWER_CLASSES)
    with pytest.raises(DataError, match=r"mean 127.5, std 127.5.*--input-mean 0 --input-std 1"):
        model.evaluate(Data((x - np.float32(mean)) / std, y))
    for data in Data(x / 127.5 - 1, y, **AS_THEY_ARE), Data(x, y, input_range="-1..1"):
        recorder = Recorder()
        assert model.evaluate(data, observer=recorder).accuracy > 0.95
        assert not recorder.said("Warning")


def test_pixels_with_options_that_leave_them_unscaled_are_refused():
    model = with_normalization(flower_model(), [127.5], [127.5])
    x, y = flower_images(FLOWER_CLASSES)
    with pytest.raises(DataError, match="but the model takes -1 to 1"):
        model.evaluate(Data(x.astype(np.float32), y, **AS_THEY_ARE))


def test_data_that_would_be_scaled_twice_is_refused():
    x, y = flower_images(FLOWER_CLASSES)
    with pytest.raises(DataError, match="--input-mean"):
        flower_model().evaluate(Data(x / 255, y, input_range="0..1"))


def test_normalized_arrays_are_refused_by_a_model_that_was_trained_on_pixels():
    model = flower_model()
    x, y = flower_images(FLOWER_CLASSES)
    model.fit(Data(x // 2, y, input_range="0..1"), Settings(epochs=0))
    with pytest.raises(DataError, match="is for pixels from 0 to 255"):
        model.evaluate(Data(x // 2 / 127.5 - 1, y))


def test_arrays_in_another_range_than_the_training_data_get_a_warning():
    model = mlp()
    x, y = blobs()
    model.fit(Data(50 * x + 500, y, input_mean=500, input_std=50), Settings(epochs=0))
    recorder = Recorder()
    model.evaluate(Data(x, y), observer=recorder)
    assert recorder.said("Warning")
    assert recorder.said("trained on values around")
