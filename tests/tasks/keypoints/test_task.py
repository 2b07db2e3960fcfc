"""Keypoints: each kind of model learns, keeps running in LiteRT, and is measured as COCO does."""

import contextlib
import io
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from onert_train import Data, DataError, ModelError, Settings, SettingsError, load
from onert_train.circle.attachments import read_attachments
from onert_train.tasks.keypoints.names import find_flip_indices
from tests.builders.keypoint_models import (
    KEYPOINT_NAMES,
    make_landmark_model,
    make_posenet,
    make_yolo_pose,
    write_keypoint_dataset,
)
from tests.builders.task_datasets import write_detection_dataset
from tests.builders.task_models import make_segmenter, make_yolo
from tests.support import SHARED, assert_close, needs_shared, require, run_litert, state_of

MODELS = {
    "yolo": make_yolo_pose,
    "yolo in pixels": partial(make_yolo_pose, classes=4, keypoints=1, in_pixels=True),
    "posenet": make_posenet,
    "landmarks": make_landmark_model,
    "normalized landmarks": partial(make_landmark_model, 8, in_pixels=False),
    "landmarks with scores": partial(make_landmark_model, 195),
}
NEW_HEADS = {"num_classes": "auto", "num_keypoints": "auto"}
TRAINING = {**NEW_HEADS, "epochs": 40, "learning_rate": 0.005, "schedule": "cosine"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_keypoint_dataset(tmp_path_factory.mktemp("keypoints"), counts=(64, 8))


@pytest.fixture(scope="module")
def trained(dataset):
    model = make_yolo_pose()
    model.fit(dataset, **TRAINING, augment=False)
    return load(model.to_bytes())


@pytest.mark.parametrize("name", MODELS)
def test_gradients_match_finite_differences(dataset, name):
    assert MODELS[name]().check(dataset, Settings(**NEW_HEADS)) < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_a_model_learns_new_keypoints_and_runs_in_litert(dataset, name):
    model = MODELS[name]()
    history = model.fit(dataset, **TRAINING, flip=True, augment=False)
    assert history.after.metrics["pck"] > history.before.metrics["pck"] + 0.25
    saved = load(model.to_bytes())
    assert saved.evaluate(dataset / "val").metrics == history.after.metrics
    x = np.random.default_rng(0).uniform(0, 255, (2, 48, 48, 3)).astype(np.float32)
    for ours, theirs in zip(saved.predict(x), run_litert(saved.to_bytes(), [x]), strict=True):
        assert_close(ours, theirs[:, 0], 1e-3)
    (found, *_) = saved.predict(dataset / "val/0.png", min_score=0).answers[0]
    assert found.keypoints.shape == (3, 3)


@pytest.mark.parametrize("layout", ["coco", "labelme"])
def test_each_format_gives_the_same_metrics(trained, dataset, tmp_path, layout):
    other = write_keypoint_dataset(tmp_path, layout, (1, 8))
    assert trained.evaluate(other / "val").metrics == pytest.approx(
        trained.evaluate(dataset / "val").metrics
    )


def test_oks_map_equals_pycocotools(trained, tmp_path):
    coco_module, evaluation_module = require("pycocotools.coco"), require("pycocotools.cocoeval")
    root = write_keypoint_dataset(tmp_path, "coco", (1, 24)) / "val"
    content = json.loads((root / "annotations.json").read_text()) | {"info": {}}
    for annotation in content["annotations"]:
        annotation["area"] /= 20  # Otherwise nearly any keypoint is near enough.
    content["annotations"][0] |= {"keypoints": [0] * 9, "num_keypoints": 0}
    content["annotations"][3] |= {"iscrowd": 1}
    (root / "annotations.json").write_text(json.dumps(content))
    answers = trained.predict([root / f"{i}.png" for i in range(24)], min_score=0).answers
    results = [
        {
            "image_id": i,
            "category_id": p.index,
            "score": p.score,
            "keypoints": p.keypoints.ravel().tolist(),
        }
        for i, found in enumerate(answers)
        for p in found
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = coco_module.COCO(root / "annotations.json")
        evaluation = evaluation_module.COCOeval(coco, coco.loadRes(results), "keypoints")
        evaluation.params.kpt_oks_sigmas = np.full(3, 1 / 3)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    assert 0.05 < evaluation.stats[0] < 0.95
    assert trained.evaluate(root).metrics["oks_map"] == pytest.approx(evaluation.stats[0], abs=1e-3)


def test_the_file_tells_ultralytics_its_classes_and_keypoints(trained):
    metadata = json.loads(read_attachments(state_of(trained).file.data)["metadata.json"])
    assert (metadata["task"], metadata["kpt_shape"]) == ("pose", [3, 3])
    assert metadata["names"] == {"0": "blue", "1": "red"}
    assert metadata["kpt_names"]["1"] == KEYPOINT_NAMES


def test_the_commands_list_draw_and_save_keypoints(cli, trained, dataset, tmp_path):
    require("matplotlib")
    trained.save("m.tflite")
    image = dataset / "val/1.png"
    assert "right_top" in cli("predict", "m.tflite", image, "--plot", "p.png").out
    cli("predict", "m.tflite", image, "-o", "p.csv")
    assert "bottom_x,bottom_y,bottom_score" in (tmp_path / "p.csv").read_text()
    assert (
        "wrong: " in cli("eval", "m.tflite", "--data", dataset, "--mistakes", "--plot", "e.png").out
    )
    assert "OKS mAP" in cli("compare", "m.tflite", "m.tflite", "--data", dataset).out
    for name in "yolo", "coco":
        cli("predict", "m.tflite", *dataset.glob("val/*.png"), "--format", name, "-o", name)
        assert trained.evaluate(name).metrics["pck"] == 1


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["nose", "Left Eye", "right_eye"], [0, 2, 1]),
        (["l_hip", "r_hip", "tail"], [1, 0, 2]),
        (["left_ear", "tail"], []),
        (["0", "1"], []),
    ],
)
def test_names_pair_left_with_right(names, expected):
    assert find_flip_indices(names) == expected


def test_without_pairs_images_are_not_mirrored(cli, tmp_path):
    root = write_keypoint_dataset(tmp_path / "d", counts=(4,))
    (root / "data.yaml").write_text("names: [blue, red]\nkpt_shape: [3, 3]\n")
    make_yolo_pose(2, 3).save("m.tflite")
    assert "not mirrored" in cli("m.tflite", "--data", root, "--epochs", 1).out
    with pytest.raises(SettingsError, match="flip_idx"):
        load("m.tflite").fit(root, flip=True)


def test_a_split_keeps_the_crops_of_an_image_together(cli, dataset):
    make_landmark_model().save("m.tflite")
    flags = (
        "--num-keypoints",
        "auto",
        "--validation-split",
        0.3,
        "--epochs",
        1,
        "--report",
        "r.json",
    )
    out = cli("m.tflite", "--data", dataset / "train", *flags, "--allow-worse").out
    assert "training files too" not in out
    assert "left out of validation" not in out
    run = json.loads(Path("r.json").read_text())
    assert run["run"]["samples"] + run["after"]["samples"] == 96


def test_faulty_keypoints_stop_only_a_keypoint_model(tmp_path):
    root = write_keypoint_dataset(tmp_path, counts=(4,))
    (root / "data.yaml").write_text("names: [blue, red]\nkpt_shape: [4, 3]\n")
    assert make_yolo(2).evaluate(root).samples == 4
    with pytest.raises(DataError, match="line 1 has 9 values after its box"):
        make_yolo_pose(2, 4).evaluate(root)


def test_unsuitable_data_and_models_are_refused(dataset, tmp_path):
    with pytest.raises(DataError, match="--num-keypoints auto"):
        make_yolo_pose(2).fit(dataset)
    with pytest.raises(DataError, match="has 3 keypoints"):
        make_yolo_pose(2).fit(dataset, num_keypoints=5)
    with pytest.raises(DataError, match="needs --data with keypoints"):
        make_yolo_pose(2).fit(write_detection_dataset(tmp_path, "yolo"))
    with pytest.raises(ModelError, match="no keypoint model of a known form"):
        make_segmenter().fit(dataset, num_keypoints="auto")


@needs_shared
def test_movenets_new_decoding_runs_alike_in_litert_and_can_be_replaced_again(dataset):
    model = load(SHARED / "vision_models/movenet_lightning_int8.tflite")
    model.fit(SHARED / "data/glue_tubes_pose", num_keypoints="auto", epochs=0)
    model = load(model.to_bytes())
    assert model.outputs[0].shape == (1, 1, 2, 3)
    model.fit(dataset, num_keypoints="auto", epochs=0)
    x = np.random.default_rng(0).integers(256, size=(1, 192, 192, 3), dtype=np.uint8)
    assert run_litert(model.to_bytes(), [x])[0].shape == (1, 1, 1, 3, 3)
    model.dequantize()
    assert_close(model.predict(Data(x))[0], run_litert(model.to_bytes(), [x])[0][:, 0], 1e-3)
