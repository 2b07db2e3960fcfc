"""The detection task: its defaults, head replacement, and the inputs that it refuses."""

import json
import zipfile
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, ModelError, Settings, SettingsError, load
from onert_train.circle import anchors
from onert_train.circle.metadata_reader import parse_metadata_table
from onert_train.circle.metadata_schema import ModelMetadataField
from tests.builders.task_datasets import (
    OBJECT_CLASSES,
    generate_scenes,
    write_detection_dataset,
    write_file,
)
from tests.builders.task_models import (
    add_backbone,
    add_conv,
    make_mediapipe_detector,
    make_ssd,
    make_yolo,
)
from tests.support import (
    SHARED,
    Recorder,
    changed,
    cnn,
    constants,
    needs_shared,
    run_litert,
    shared_model,
    state_of,
)
from tests.tasks.detect.helpers import SETTINGS, letterbox, with_ultralytics_metadata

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
    model = with_ultralytics_metadata(make_yolo(), "detect", "abcde")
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
    path = sorted((SHARED / "data/glue_tubes_yolo/images/val").iterdir())[0]
    model = load(shared_model("openmv_yolov8n_192"))
    model.dequantize()
    model = load(model.to_bytes())
    (expected,) = run_litert(model.to_bytes(), [letterbox(path, 192)[None] / 255])
    assert model.predict(path)[0] == pytest.approx(expected[0], abs=1e-3)


def make_other_yolo(task):
    """Return a YOLO whose output has keypoints, an angle or mask weights after its one class."""
    b = GraphBuilder()
    levels = add_backbone(b)

    def add_head(channels):
        heads = [add_conv(b, x, channels, 1, activation="NONE") for x in levels]
        rows = [b.op("RESHAPE", head, [1, -1, channels]) for head in heads]
        return b.op("TRANSPOSE", b.op("CONCATENATION", *rows, axis=1), [0, 2, 1])

    scores = b.op("LOGISTIC", add_head(1))
    if task == "detect":  # End to end: a list of boxes, each with its score and class.
        joined = b.op("CONCATENATION", add_head(4), scores, add_head(1), axis=1)
        best = b.op("SLICE", b.op("TRANSPOSE", joined, [0, 2, 1]), [0, 0, 0], [1, 30, 6])
        return b.build(b.op("ABS", best), format="tflite")
    extra = add_head({"obb": 1, "segment": 16}[task])
    output = b.op("CONCATENATION", add_head(4), scores, extra, axis=1)
    return b.build(output, *(levels[:1] if task == "segment" else []), format="tflite")


@pytest.mark.parametrize(
    ("task", "has_metadata", "form"),
    [
        ("detect", True, "a YOLO of an unknown form"),
        *(("obb", has_metadata, "a YOLO for oriented boxes") for has_metadata in (True, False)),
        *(("segment", has_metadata, "a YOLO for instance masks") for has_metadata in (True, False)),
    ],
)
def test_other_yolo_forms_give_raw_outputs_and_are_named_in_training(
    dataset, task, has_metadata, form
):
    model = make_other_yolo(task)
    if has_metadata:
        model = with_ultralytics_metadata(model, task, ["pothole"])
    path = dataset / "images/val/v00.png"
    predictions = model.predict(path)
    assert not predictions.answers
    expected = run_litert(model.to_bytes(), [letterbox(path, 48)[None]])[0]
    assert predictions[0] == pytest.approx(expected[0], abs=1e-3)
    with pytest.raises(ModelError, match=f"is {form}, whose outputs cannot be trained"):
        model.fit(dataset, SETTINGS)


@needs_shared
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("yolo_obb_pothole_int8", "a YOLO for oriented boxes"),
        ("yolov8n_seg_256_int8", "a YOLO for instance masks"),
    ],
)
def test_published_yolos_of_other_forms_are_named(dataset, name, form):
    with pytest.raises((ModelError, DataError), match=form):
        load(SHARED / f"vision_models/{name}.tflite").fit(dataset, SETTINGS)


def test_a_detector_keeps_the_classes_that_the_data_lacks(dataset, tmp_path):
    model = make_ssd()
    model.fit(dataset, replace(SETTINGS, epochs=12))
    model = load(model.to_bytes())
    for path in write_detection_dataset(tmp_path, "yolo", (20,)).glob("labels/train/*"):
        blue_lines = [line for line in path.read_text().splitlines() if line.startswith("0")]
        path.write_text("\n".join(blue_lines))

    def count_red_boxes():
        answers = model.predict(dataset / "images/train").answers
        return sum(found.label == "red" for image in answers for found in image)

    before = count_red_boxes()
    recorder = Recorder()
    model.fit(tmp_path, Settings(epochs=10, learning_rate=0.002), recorder)
    assert recorder.said("distills from the starting model")
    assert before > 15
    assert count_red_boxes() >= 0.9 * before
