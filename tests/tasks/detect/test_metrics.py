"""Average precision of trained detectors, compared with pycocotools and LiteRT."""

import json
from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, load
from tests.builders.task_datasets import (
    COCO_FIRST_CATEGORY_ID,
    OBJECT_CLASSES,
    SCENE_SIZE,
    generate_scenes,
    to_coco_box,
    write_detection_dataset,
)
from tests.builders.task_models import make_ssd
from tests.support import require, run_litert
from tests.tasks.detect.helpers import DETECTORS, SETTINGS, read_input

reference = require("benchmarks.reference_metrics")


def read_validation_set(dataset):
    """Return the path and the (class index, COCO box) pairs of each validation image."""
    paths = sorted((dataset / "images/val").iterdir())
    return [
        (path, [(class_index, to_coco_box(*box)) for class_index, *box in objects])
        for path, (_, objects) in zip(paths, generate_scenes(8, seed=1), strict=True)
    ]


def to_coco_detections(predictions):
    return [
        [(OBJECT_CLASSES.index(d.label), d.score, to_coco_box(*d.box)) for d in detections]
        for detections in predictions.answers
    ]


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_learns_and_metrics_match_pycocotools(dataset, name):
    model = DETECTORS[name]()
    history = model.fit(Data.open(dataset), SETTINGS)
    model = load(model.to_bytes())
    metrics = history.after.metrics
    assert metrics["ap50"] > 0.8
    assert history.after.accuracy is None
    assert model.labels == OBJECT_CLASSES

    ground_truth = read_validation_set(dataset)
    paths = [path for path, _ in ground_truth]
    predictions = model.predict(paths, min_score=0)
    expected = reference.compute_coco_metrics(ground_truth, to_coco_detections(predictions))
    assert (metrics["ap50"], metrics["map"]) == pytest.approx(expected, abs=1e-3)

    resize = "letterbox" if "yolo" in name else "stretch"
    x = np.stack([read_input(path, 48, resize) for path in paths])
    for output, litert_output in zip(predictions, run_litert(model.to_bytes(), [x]), strict=True):
        np.testing.assert_allclose(output.ravel(), litert_output.ravel(), atol=2e-3)


def test_metrics_match_those_of_the_postprocess_operator_in_litert(dataset, tmp_path):
    model = make_ssd()
    history = model.fit(Data.open(dataset), replace(SETTINGS, epochs=8))
    model.save(tmp_path / "m.tflite")
    expected = reference.evaluate_detector(tmp_path / "m.tflite", read_validation_set(dataset))
    assert tuple(history.after.metrics.values()) == pytest.approx(expected, abs=1e-3)


def test_detections_in_crowd_regions_are_ignored_as_in_pycocotools(tmp_path):
    labels_path = write_detection_dataset(tmp_path, "model maker", (16,)) / "train/labels.json"
    model = make_ssd()
    model.fit(Data.open(tmp_path), replace(SETTINGS, epochs=10))

    labels = json.loads(labels_path.read_text())
    boxes_by_image = [[] for _ in range(16)]
    for i, annotation in enumerate(labels["annotations"]):
        class_index = annotation["category_id"] - COCO_FIRST_CATEGORY_ID
        if i % 3 == 0:
            annotation |= {"iscrowd": 1, "bbox": [0, 0, *SCENE_SIZE]}
            box = (class_index, annotation["bbox"], annotation["iscrowd"])
        else:
            box = (class_index, annotation["bbox"])
        boxes_by_image[annotation["image_id"]].append(box)
    labels_path.write_text(json.dumps(labels))

    detections = to_coco_detections(model.predict(Data.open(tmp_path), min_score=0))
    ground_truth = [(None, boxes) for boxes in boxes_by_image]
    expected = reference.compute_coco_metrics(ground_truth, detections)
    assert tuple(model.evaluate(tmp_path).metrics.values()) == pytest.approx(expected, abs=1e-6)
    assert model.check(tmp_path) < 1e-4
