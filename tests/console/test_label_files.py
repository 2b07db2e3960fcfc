"""`predict --format`: labels that `--data` reads back."""

import shutil

import pytest

from onert_train import load
from tests.builders.task_datasets import write_detection_dataset, write_segmentation_dataset
from tests.builders.task_models import make_segmenter, make_ssd, make_yolo
from tests.support import require
from tests.tasks.detect.helpers import SETTINGS


@pytest.mark.parametrize("make", [make_ssd, make_yolo])
def test_a_detector_scores_an_ap50_of_1_on_its_own_labels(cli, tmp_path, make):
    model = make()
    model.fit(write_detection_dataset(tmp_path / "d", "yolo"), SETTINGS)
    model.save("m.tflite")
    shutil.copytree("d/images/val", "new/a")
    shutil.copytree("d/images/val", "new/b")
    require("PIL.Image").open("new/a/v01.png").save("new/a/v00.jpg")
    for name in "yolo", "coco":
        assert "17 images" in cli("predict", "m.tflite", "new", "--format", name, "-o", name).out
        evaluation = model.evaluate(name)
        assert (evaluation.samples, evaluation.metrics["ap50"]) == (17, 1)
    refusal = cli("predict", "m.tflite", "new", "--format", "yolo", "-o", "coco", status=1).err
    assert "not an empty folder" in refusal
    assert (
        "segmenters"
        in cli("predict", "m.tflite", "new", "--format", "png", "-o", "p", status=1).err
    )


def test_a_segmenter_reads_its_own_masks_back(cli, tmp_path):
    model = make_segmenter()
    model.fit(write_segmentation_dataset(tmp_path / "d"), SETTINGS)
    model.save("m.tflite")
    cli("predict", "m.tflite", "d/images", "--format", "png", "-o", "labelled/")
    assert load("m.tflite").evaluate("labelled").metrics["mean_iou"] > 0.99
