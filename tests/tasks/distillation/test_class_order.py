"""A detector's or segmenter's teacher is matched to it by the names of its classes."""

from functools import partial

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, load
from tests.builders.task_datasets import write_detection_dataset, write_segmentation_dataset
from tests.builders.task_models import (
    make_mediapipe_detector,
    make_segmenter,
    make_ssd,
    make_yolo,
)

NAMES = np.array(["blue", "red", "cat", "dog", "fox"])
ORDER = np.array([2, 0, 4, 1, 3])

# Each model, with the order that `ORDER` gives to the filters of its class heads.
MODELS = {
    "ssd": (make_ssd, np.r_[0, ORDER + 1, 6, ORDER + 7]),
    "softmax ssd": (partial(make_ssd, activation="SOFTMAX"), np.r_[0, ORDER + 1, 6, ORDER + 7]),
    "mediapipe": (make_mediapipe_detector, np.r_[ORDER, ORDER + 5]),
    "yolo": (make_yolo, ORDER),
    "segmenter": (make_segmenter, ORDER),
    "channels-first segmenter": (partial(make_segmenter, channels_first=True), ORDER),
}


def save_named(model, path, folder, names):
    model.fit(Data.open(folder, labels=list(map(str, names))), Settings(epochs=0))
    model.save(path)
    return path


def distill(student, teacher, folder):
    """Return the student's loss before and after an epoch on unlabelled images."""
    model = load(student)
    model.set_weights({name: 0.9 * values for name, values in model.weights().items()})
    settings = Settings(teacher=teacher, epochs=1, optimizer="sgd", learning_rate=1e-4)
    history = model.fit(Data.open([folder / "images"]), settings)
    return history.before.loss, history.after.loss


@pytest.mark.parametrize("name", MODELS)
def test_a_teacher_with_another_class_order_teaches_the_same(tmp_path, name):
    make_model, filter_order = MODELS[name]
    if "segmenter" in name:
        folder = write_segmentation_dataset(tmp_path / "data", count=4)
    else:
        folder = write_detection_dataset(tmp_path / "data", "yolo", (4,))
    student = save_named(make_model(), tmp_path / "student.tflite", folder, NAMES)
    permuted = make_model()
    heads = {key: w for key, w in permuted.weights().items() if len(w) == len(filter_order)}
    permuted.set_weights({key: w[filter_order] for key, w in heads.items()})
    teacher = save_named(permuted, tmp_path / "teacher.tflite", folder, NAMES[ORDER])
    expected = distill(student, student, folder)
    assert distill(student, teacher, folder) == pytest.approx(expected, rel=1e-3)


def test_a_detectors_teacher_with_other_classes_is_refused(tmp_path):
    folder = write_detection_dataset(tmp_path / "data", "yolo", (4,))
    student = save_named(make_ssd(), tmp_path / "student.tflite", folder, NAMES)
    teacher = save_named(make_ssd(), tmp_path / "teacher.tflite", folder, [*NAMES[:4], "owl"])
    with pytest.raises(DataError, match="the teacher has the classes blue, red, cat, dog, owl"):
        distill(student, teacher, folder)
