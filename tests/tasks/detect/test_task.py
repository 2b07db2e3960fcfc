"""The detection task: its defaults, head replacement, and the inputs that it refuses."""

import json
import zipfile
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, SettingsError, load
from onert_train.circle import anchors
from onert_train.circle.attachments import append_zip
from onert_train.circle.metadata_reader import parse_metadata_table
from onert_train.circle.metadata_schema import ModelMetadataField
from tests.builders.task_datasets import OBJECT_CLASSES, generate_scenes, write_file
from tests.builders.task_models import make_mediapipe_detector, make_ssd, make_yolo
from tests.support import (
    SHARED,
    Recorder,
    changed,
    cnn,
    constants,
    needs_shared,
    require,
    run_litert,
    shared_model,
    state_of,
)
from tests.tasks.detect.helpers import SETTINGS

BLACK_IMAGE = np.zeros((1, 48, 48, 3))


def test_defaults_select_the_task_and_its_recipe(dataset):
    recorder = Recorder()
    history = make_ssd().fit(
        dataset, Settings(num_classes="auto", epochs=20, head_first=2), recorder
    )
    settings = history.info.settings
    assert (settings.task, settings.batch_size, settings.augment) == ("detect", 8, True)
    assert recorder.said("an SSD")
    assert history.after.metrics["ap50"] > 0.5 > history.before.metrics["ap50"]


def test_new_heads_stay_shared_and_start_with_low_scores():
    model = make_ssd(shares_heads=True)
    num_weights = len(model.weights())
    model.replace_head(2)
    assert len(model.weights()) == num_weights
    assert run_litert(model.to_bytes(), [BLACK_IMAGE])[0] == pytest.approx(0.01, abs=1e-3)


def test_new_head_updates_the_class_count_in_mediapipe_metadata():
    model = make_mediapipe_detector()
    model.replace_head(7)
    metadata = parse_metadata_table(state_of(load(model.to_bytes())).file)
    (subgraph,) = metadata.tables(ModelMetadataField.SUBGRAPHS)
    _, decoding_options = anchors._parse_entry(anchors._find_entry(subgraph))
    assert decoding_options.get(0, "i") == 7  # Slot 0 is num_classes.


def test_yolo_box_decoding_stays_frozen_and_ultralytics_names_are_updated(dataset):
    metadata = json.dumps({"task": "detect", "names": dict(enumerate("abcde"))}).encode()
    model = load(b"".join(append_zip([make_yolo().to_bytes()], {"metadata.json": metadata})))
    assert model.labels == list("abcde")
    before = constants(model)
    graph = state_of(model).graph
    model.fit(dataset, replace(SETTINGS, epochs=1))

    decoding_start = next(op.index for op in graph.operations if op.kind == "SOFTMAX")
    for index in set(changed(before, model)) & set(before):
        consumer, _ = graph.consumers[index][0]
        assert consumer.index < decoding_start
    written = json.loads(zipfile.ZipFile(BytesIO(model.to_bytes())).read("metadata.json"))
    assert written == {"task": "detect", "names": {"0": "blue", "1": "red"}}


def test_new_head_raises_a_max_detections_that_is_too_low(dataset):
    model = make_ssd(max_detections=1)
    recorder = Recorder()
    model.fit(dataset, replace(SETTINGS, epochs=1), recorder)
    assert recorder.said("gives 10")
    assert run_litert(model.to_bytes(), [BLACK_IMAGE])[0].shape[2] == 10


@pytest.mark.parametrize(
    ("make_model", "settings", "error", "message"),
    [
        (make_ssd, {}, DataError, "model lacks .blue, red.; give --num-classes auto"),
        (cnn, {}, DataError, "is no detector"),
        (make_ssd, {"loss": "mse"}, SettingsError, "--loss does not go with boxes"),
        (make_ssd, {"add_classes": True}, SettingsError, "--add-classes does not go"),
    ],
)
def test_unsuitable_models_and_settings_are_refused(dataset, make_model, settings, error, message):
    with pytest.raises(error, match=message):
        make_model().fit(dataset, Settings(**settings))


def test_class_folders_are_refused_for_a_detector(tmp_path):
    for name, (image, _) in zip(OBJECT_CLASSES, generate_scenes(2), strict=True):
        write_file(tmp_path / name / "a.png", image)
    with pytest.raises(DataError, match="a detector needs --data with boxes"):
        make_yolo().fit(tmp_path)


@needs_shared
@pytest.mark.parametrize("name", ["ssd_mobilenet_v1_coco_uint8", "openmv_yolov8n_192"])
def test_published_detectors_train_with_new_heads(name):
    model = load(shared_model(name))
    data = Data.open(SHARED / "data/coco_sample")
    history = model.fit(data, replace(SETTINGS, epochs=3, learning_rate=1e-3, train_last=12))
    assert history.after.loss < history.before.loss
    assert "vase" in load(model.to_bytes()).labels
    assert run_litert(model.to_bytes(), [np.zeros(model.inputs[0].shape)])


@pytest.mark.parametrize("make_model", [make_ssd, make_yolo])
def test_train_last_counts_all_heads_as_one_layer(dataset, make_model):
    model = make_model()
    model.replace_head(2)
    before = constants(model)
    model.fit(dataset, replace(SETTINGS, num_classes=None, epochs=1, train_last=1))
    # The SSD has four heads. YOLO has six, but two of its box heads get no object of their size.
    num_trained_heads = 4
    assert len(changed(before, model)) == 2 * num_trained_heads  # Weights and a bias each.


@needs_shared
def test_float_yolo_receives_pixels_from_0_to_1():
    reference = require("benchmarks.reference_metrics")
    path = sorted((SHARED / "data/glue_tubes_yolo/images/val").iterdir())[0]
    model = load(shared_model("openmv_yolov8n_192"))
    model.dequantize()
    model = load(model.to_bytes())
    x = reference.read_image(path, (1, 192, 192))[None] / 255
    assert model.predict(path)[0] == pytest.approx(model.predict(x)[0], abs=1e-3)
