"""Seeded properties: results depend on the samples, and not on how they are grouped or named."""

import numpy as np
import pytest

from onert_train import Data, Settings, load
from tests.builders.task_datasets import (
    draw_mask,
    generate_scenes,
    to_yolo_text,
    write_file,
)
from tests.builders.task_models import make_segmenter, make_ssd, make_yolo
from tests.builders.trained_classifiers import with_normalization
from tests.number_types import convert_model
from tests.support import Recorder, assert_close, cnn, normal
from tests.tasks.detect.helpers import with_ultralytics_metadata

SEEDS = range(3)


def make_stored_range():
    model = cnn()
    pixels = make_images(model, np.random.default_rng(9))
    model.fit(Data(pixels, np.arange(len(pixels)) % 3, input_range="imagenet"), Settings(epochs=0))
    return load(model.to_bytes())


MODELS = {
    "metadata": lambda: with_normalization(cnn(), [127.5], [127.5]),
    "stored": make_stored_range,
    "int8": lambda: convert_model(cnn(), "int8", normal(8, 12, 12, 3)),
    "ultralytics": lambda: with_ultralytics_metadata(cnn(), "classify", "abc"),
    "graph": make_segmenter,
    "ssd": make_ssd,
    "yolo": make_yolo,
}


def make_images(model, rng):
    """Return uint8 images for a model. Some are so dark that they look normalized already."""
    peaks = rng.permutation([0, 1, 1, 2, 30, 255, 255])
    shape = model.inputs[0].shape[1:]
    return np.stack([rng.integers(0, peak + 1, shape, np.uint8) for peak in peaks])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MODELS)
def test_a_prediction_depends_neither_on_its_batch_nor_on_its_container(tmp_path, name, seed):
    rng = np.random.default_rng(seed)
    model = MODELS[name]()
    images = make_images(model, rng)
    paths = np.array([write_file(tmp_path / f"{i}.png", image) for i, image in enumerate(images)])
    expected = model.predict(list(paths))
    darkest = np.argsort(images.max(axis=(1, 2, 3)))[:3]
    for rows in darkest, darkest[1:2], rng.permutation(len(images))[:4]:
        sources = [list(paths[rows]), images[rows]]
        if name != "int8":  # A quantized input takes floats as real values, and not as pixels.
            sources.append(images[rows].astype(np.float32))
        for source in sources:
            outputs = model.predict(source, observer=Recorder())
            assert_close(list(outputs), [output[rows] for output in expected], 1e-4)


def write_permuted(root, task, rng=None):
    """Write twelve scenes. With `rng`, their files and their class indices are in another order."""
    names = ["blue", "red"] if task == "detect" else ["ground", "blue", "red"]
    stems = np.arange(12)
    indices = np.arange(len(names))
    if rng:
        stems = rng.permutation(stems)
        indices = np.roll(indices, rng.integers(1, len(names)))
    listed = [names[position] for position in np.argsort(indices)]
    for stem, (image, objects) in zip(stems, generate_scenes(12), strict=True):
        write_file(root / f"images/{stem}.png", image)
        if task == "detect":
            renumbered = [(indices[index], *box) for index, *box in objects]
            write_file(root / f"labels/{stem}.txt", to_yolo_text(renumbered[:: -1 if rng else 1]))
        else:
            write_file(root / f"masks/{stem}.png", np.uint8(indices[draw_mask(objects)]))
    if task == "detect":
        write_file(root / "data.yaml", f"names: {listed}")
    else:
        write_file(root / "classes.csv", "\n".join(f"{i},{name}" for i, name in enumerate(listed)))
    return root


@pytest.mark.parametrize(
    ("task", "make_model"),
    [("detect", make_ssd), ("detect", make_yolo), ("segment", make_segmenter)],
)
def test_permuting_the_classes_and_files_changes_no_metric(tmp_path, task, make_model):
    folder = write_permuted(tmp_path / "plain", task)
    model = make_model()
    model.fit(folder, Settings(num_classes="auto", epochs=12, learning_rate=0.01, augment=False))
    model = load(model.to_bytes())
    expected = model.evaluate(folder)
    assert max(expected.metrics.values()) > 0.2
    for seed in SEEDS:
        permuted = write_permuted(tmp_path / str(seed), task, np.random.default_rng(seed))
        actual = model.evaluate(permuted)
        assert actual.metrics == pytest.approx(expected.metrics, abs=1e-6)
        assert actual.loss == pytest.approx(expected.loss, rel=1e-5)
