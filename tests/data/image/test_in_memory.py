"""Pillow images and camera frames give the results of the same images as files."""

import numpy as np
import pytest

from onert_train import Data
from tests.builders import task_models
from tests.builders.trained_classifiers import with_normalization
from tests.support import cnn, require

Image = require("PIL.Image")
FRAMES = [
    np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    for shape in ((48, 64, 3), (30, 20), (12, 12, 3))
]


@pytest.mark.parametrize("make_model", [cnn, task_models.make_ssd])
def test_images_of_any_size_are_predicted_as_their_files_are(make_model, tmp_path):
    model = with_normalization(make_model(), [127.5], [127.5])
    paths = [tmp_path / f"{number}.png" for number in range(len(FRAMES))]
    for path, frame in zip(paths, FRAMES, strict=True):
        Image.fromarray(frame).save(path)
    expected = model.predict(paths, min_score=0).answers
    assert model.predict(FRAMES, min_score=0).answers == expected
    assert model.predict(list(map(Image.fromarray, FRAMES)), min_score=0).answers == expected
    with Image.open(paths[0]) as image:
        for single in image, FRAMES[0], FRAMES[0][None], FRAMES[0][..., ::-1].copy()[..., ::-1]:
            (answers,) = model.predict(single, min_score=0).answers
            assert answers[0].label == expected[0][0].label
            assert answers[0].score == pytest.approx(expected[0][0].score, abs=1e-6)
        assert image.size == (64, 48)


def test_a_list_of_pillow_images_trains():
    images = [Image.new("RGB", (9 + n, 20), ["red", "blue"][n % 2]) for n in range(20)]
    model = with_normalization(cnn(), [127.5], [127.5])
    data = Data(images, ["red", "blue"] * 10)
    history = model.fit(data, num_classes="auto", validation_split=0.2, flip=True)
    assert history.after.accuracy == 1
