"""YOLOv5 and end-to-end YOLOs, `--add-classes`, and images without objects."""

from functools import partial

import numpy as np
import pytest

from onert_train import Settings, load
from tests.builders.keypoint_models import make_end_to_end_yolo, make_yolov5
from tests.builders.task_datasets import generate_scenes, to_yolo_text, write_file
from tests.support import Recorder, assert_close, run_litert
from tests.tasks.detect.helpers import DETECTORS, SETTINGS

FORMS = {
    "v5": partial(make_yolov5, score_scale=100),
    "v5 from TensorFlow": partial(make_yolov5, classes=1, is_cell_major=True, in_pixels=False),
    "end-to-end": make_end_to_end_yolo,
    "end-to-end in pixels": partial(make_end_to_end_yolo, classes=1, normalizes_last=True),
}
X = np.stack([image[:, :48] for image, _ in generate_scenes(4, seed=5)]).astype(np.float32)


@pytest.mark.parametrize("name", FORMS)
def test_gradients_match_finite_differences(dataset, name):
    assert FORMS[name]().check(dataset, Settings(num_classes="auto")) < 1e-4


@pytest.mark.parametrize("name", FORMS)
def test_a_form_learns_and_gives_its_boxes_in_litert(dataset, name):
    model = FORMS[name]()
    assert model.fit(dataset, SETTINGS, epochs=50).after.metrics["ap50"] > 0.8
    rows = run_litert(model.to_bytes(), [X])[0][:, 0]
    assert_close(model.predict(X)[0], rows, 1e-3)
    if "end-to-end" in name:
        for (best, *_), found in zip(model.predict(X, min_score=0).answers, rows, strict=True):
            assert_close(found[0], [*np.divide(best.box, 48), best.score, best.index], 1e-3)
    else:
        assert rows.shape[-1] == 7


def write_scenes(root, recolour):
    """Write scenes whose red objects have another colour. Only those are labelled."""
    for seed, split in enumerate(["train", "val"]):
        for row, (image, objects) in enumerate(generate_scenes(24, seed + 7)):
            green = [(0, *box) for label, *box in objects if label == 1]
            for _, left, top, right, bottom in green:
                image[top:bottom, left:right] = recolour
            write_file(root / split / f"{row}.png", image)
            write_file(root / split / f"{row}.txt", to_yolo_text(green))
    write_file(root / "classes.txt", "green\n")
    return root


LEARNS_TOO_SLOWLY = pytest.mark.xfail(reason="the low learning rate gives an AP50 of only 0.23")


@pytest.mark.parametrize(
    "name",
    [
        "ssd",
        "softmax",
        "mediapipe",
        "v5",
        "end-to-end",
        pytest.param("yolo", marks=LEARNS_TOO_SLOWLY),
    ],
)
def test_an_added_class_is_learned_and_the_unlabelled_old_ones_are_kept(dataset, tmp_path, name):
    model = (DETECTORS | FORMS)[name]()
    before = model.fit(dataset, SETTINGS).after.metrics["ap50"]
    history = model.fit(write_scenes(tmp_path, (20, 230, 40)), add_classes=True)
    model = load(model.to_bytes())
    assert model.labels == ["blue", "red", "green"]
    assert history.after.metrics["ap50"] > 0.4
    assert model.evaluate(dataset).metrics["ap50"] > before - 0.1
    run_litert(model.to_bytes(), [X])


def test_old_images_without_labels_let_a_small_detector_learn_faster(dataset, tmp_path):
    model = DETECTORS["yolo"]()
    before = model.fit(dataset, SETTINGS).after.metrics["ap50"]
    write_scenes(tmp_path, (20, 230, 40))
    notes = Recorder()
    load(model.to_bytes()).fit(tmp_path, add_classes=True, observer=notes)
    assert notes.said("hardly show the old classes")

    for row, (image, _) in enumerate(generate_scenes(24, seed=11)):
        write_file(tmp_path / "train" / f"old{row}.png", image)
        write_file(tmp_path / "train" / f"old{row}.txt", "")
    assert model.fit(tmp_path, add_classes=True).after.metrics["ap50"] > 0.4
    assert model.evaluate(dataset).metrics["ap50"] > before - 0.1


def test_weight_decay_leaves_the_old_classes_filters_alone(dataset, tmp_path):
    model = DETECTORS["yolo"]()
    model.fit(dataset, SETTINGS)
    before = model.predict(X)[0]
    model.fit(write_scenes(tmp_path, (20, 230, 40)), add_classes=True, train_last=1, weight_decay=1)
    assert_close(model.predict(X)[0][:, 4:6], before[:, 4:6], 1e-6)


def test_images_without_objects_teach_false_alarms_and_cost_no_class(dataset, tmp_path):
    model = DETECTORS["ssd"]()
    model.fit(dataset, SETTINGS)
    before = model.evaluate(dataset).metrics["ap50"]
    for row in range(16):
        image = np.random.default_rng(row).integers(100, 140, (48, 64, 3), np.uint8)
        image[row : row + 18, 2 * row : 2 * row + 18] = 230, 130, 20  # Orange, which is not red.
        write_file(tmp_path / f"{row}.png", image)
        write_file(tmp_path / f"{row}.txt", "")

    def count_false_alarms():
        return sum(map(len, model.predict(sorted(tmp_path.glob("*.png"))).answers))

    false_alarms = count_false_alarms()
    model.fit(tmp_path)
    assert count_false_alarms() <= false_alarms / 4 > 1
    assert model.evaluate(dataset).metrics["ap50"] > before - 0.05
