"""Training on published models and on the output of real converters, from the shared folder."""

import json
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from onert_train import Data, Settings, load
from tests.support import (
    SHARED,
    assert_close,
    needs_shared,
    require,
    run_litert,
    run_onert,
    setup_of,
    shared_model,
    state_of,
)

pytestmark = needs_shared

REFUSAL_MESSAGES = {
    "person_detect_vela": "compiled for an NPU",
    "while_000": "no trainable weights",
}
REDUCED_PRECISION = [
    "face_detection_short_range",
    "palm_detection_lite",
    "kws_ref_model",
    "str_ww_ref_model",
    "model_ToyCar_quant",
    "pretrainedResnet_quant",
    "mobilenet_v2_1.0_224_quant",
    "openmv_yolov8n_192",
]
TESTED_ELSEWHERE = [  # These have tests of their own, in tests/integration/test_public_models.py.
    "microwakeword_okay_nabu_v2",
    "selfie_segmentation_landscape",
    "ssd_mobilenet_v1_coco_uint8",
    "yamnet",
]
ALL_MODELS = sorted(
    path.stem for path in SHARED.glob("models/*/*.*") if path.suffix in (".tflite", ".circle")
)
FLOAT32 = [
    name
    for name in ALL_MODELS
    if name not in (*REFUSAL_MESSAGES, *REDUCED_PRECISION, *TESTED_ELSEWHERE)
]
# Neither runtime has this model's InstanceNorm on the CPU. The operator table covers it instead.
NO_REFERENCE_RUNTIME = "tico_style"


class TrainingGoal(NamedTuple):
    """After these steps, each output has at most `max_error_ratio` of its initial squared error."""

    steps: int = 60
    learning_rate: float = 1e-3
    max_error_ratio: float = 0.25


GOALS = {  # Large models get few steps, to save time.
    "deeplabv3_float": TrainingGoal(4, 1e-4),
    "face_detection_short_range": TrainingGoal(12, 1e-4, 0.4),
    "hand_recrop": TrainingGoal(12),
    "keras_conv1d": TrainingGoal(learning_rate=1e-2),
    "keras_inception_block": TrainingGoal(learning_rate=1e-2),
    "keras_siamese_two_heads": TrainingGoal(learning_rate=1e-2),
    "keras_squeeze_excite": TrainingGoal(learning_rate=1e-2),
    "knift_float": TrainingGoal(8, max_error_ratio=0.4),
    "kws_ref_model": TrainingGoal(12),
    # Half of the error remains when the two target classes have displaced the other 999.
    "mobilenet_v1_0.25_224_1_metadata_1": TrainingGoal(30, 1e-4, 0.6),
    "mobilenet_v2_1.0_224_quant": TrainingGoal(12, 3e-4, 0.85),
    "openmv_yolov8n_192": TrainingGoal(12, max_error_ratio=0.5),
    "palm_detection_lite": TrainingGoal(12, 1e-4, 0.4),
    "pretrainedResnet": TrainingGoal(learning_rate=3e-4),
    "pretrainedResnet_quant": TrainingGoal(learning_rate=3e-4),
    "test_onnx": TrainingGoal(20),
}


def make_synthetic_inputs(model, count):
    """Return `count` synthetic samples for each input of the model, as a smoke run makes them."""
    sampler = setup_of(model, (), (), batch_size=count).training
    return [feed.column.read(np.arange(count)) for feed in sampler.inputs]


def as_unscaled(inputs, targets=()):
    """Return data that goes into the model as it is, whatever normalization its file states."""
    return Data(inputs, targets, input_mean=0, input_std=1)


def run_reference_runtime(name, path, inputs):
    """Return the outputs of the file at `path`: from onert for circle, from LiteRT for TFLite."""
    if name == NO_REFERENCE_RUNTIME:
        return load(path).predict(inputs)
    if path.suffix == ".circle":
        outputs = run_onert(path, inputs)
    else:
        outputs = run_litert(path.read_bytes(), inputs, accelerated=name in REDUCED_PRECISION)
    return [output[:, 0] for output in outputs]


def assert_learns(name, num_samples, output_path):
    """Train a model towards new outputs, save it, and check the saved file against its goal."""
    model = load(shared_model(name))
    goal = GOALS.get(name, TrainingGoal())
    inputs = make_synthetic_inputs(model, num_samples)
    before = run_reference_runtime(name, shared_model(name), inputs)
    is_classifier = state_of(model).file.graph.operations[-1].kind == "SOFTMAX"

    def make_target(output):
        if is_classifier and output.shape[-1] > 1:
            return np.eye(output.shape[-1])[np.arange(num_samples) % 2]
        if name == "knift_float":  # Its outputs are unit vectors, so they cannot shrink.
            return -output
        return output / 2

    targets = [make_target(output) for output in before]
    settings = Settings(epochs=goal.steps, batch_size=num_samples, learning_rate=goal.learning_rate)
    model.fit(as_unscaled(inputs, targets), settings)
    model.save(output_path)
    after = run_reference_runtime(name, output_path, inputs)
    for old, new, target in zip(before, after, targets, strict=True):
        assert old.shape == new.shape == target.shape
        error_ratio = np.mean((new - target) ** 2) / np.mean((old - target) ** 2)
        assert error_ratio < goal.max_error_ratio


@pytest.mark.parametrize("name", FLOAT32)
def test_float32_models_pass_the_gradient_check_train_and_match_their_runtime(cli, name):
    path = shared_model(name)
    assert "Passed" in cli("check", path).out
    output_path = Path(f"out{path.suffix}")
    is_large = sum(state_of(load(path)).report.flops.values()) > 1e8
    batch_sizes = (1, 3) if is_large else (1, 3, 32)
    for batch_size in batch_sizes:
        cli(path, "--epochs", 1, "--batch-size", batch_size, "--allow-worse", "-o", output_path)
    assert output_path.read_bytes() != path.read_bytes()
    if name != NO_REFERENCE_RUNTIME:
        model = load(output_path)
        inputs = make_synthetic_inputs(model, 2)
        expected = run_reference_runtime(name, output_path, inputs)
        assert_close(model.predict(as_unscaled(inputs)), expected, 1e-4)


@pytest.mark.parametrize("name", FLOAT32)
def test_float32_models_learn(name, tmp_path):
    assert_learns(name, 2, tmp_path / shared_model(name).name)


def read_metadata(file):
    return {name: content.tobytes() for name, content in file.metadata.items()}


@pytest.mark.parametrize("name", REDUCED_PRECISION)
def test_reduced_precision_models_learn_and_keep_their_types_and_metadata(name, tmp_path):
    assert_learns(name, 8, tmp_path / "out.tflite")
    source = state_of(load(shared_model(name))).file
    written = state_of(load(tmp_path / "out.tflite")).file
    for old, new in zip(source.graph.tensors, written.graph.tensors, strict=False):
        assert old.dtype == new.dtype
    assert read_metadata(written).items() >= read_metadata(source).items()


@pytest.mark.parametrize("name", REFUSAL_MESSAGES)
def test_a_model_that_cannot_train_is_refused_with_the_reason(cli, name):
    assert REFUSAL_MESSAGES[name] in cli(shared_model(name), status=1).err


@pytest.mark.parametrize("name", ALL_MODELS)
def test_load_and_save_gives_the_same_bytes(name):
    assert load(shared_model(name)).to_bytes() == shared_model(name).read_bytes()


def test_the_keypoint_classifier_trains_on_its_csv(cli):
    data = ["--data", shared_model("keypoint"), "--label-column", 0]
    cli(shared_model("keypoint_classifier"), *data, "-o", "out.tflite", "--report", "r.json")
    assert json.loads(Path("r.json").read_text())["epochs"][-1]["accuracy"] > 0.97


def test_the_quantized_mobilenet_learns_a_folder_of_images(cli):
    """The five classes are horizontal stripes with different spacings."""
    images = np.random.default_rng(0).integers(0, 60, (15, 224, 224, 3), dtype=np.uint8)
    labels = [index // 3 for index in range(15)]
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        image[:: 2 + 6 * label] += 190
        folder = Path(f"photos/stripes{label}")
        folder.mkdir(parents=True, exist_ok=True)
        require("PIL.Image").fromarray(image).save(folder / f"{index}.png")
    model_path = shared_model("mobilenet_v2_1.0_224_quant")
    cli(model_path, "--data", "photos/", "--num-classes", 5, "-o", "out.tflite")
    names = zipfile.ZipFile("out.tflite").read("imagenet_labels.txt").split()
    assert names == [b"stripes%d" % label for label in range(5)]
    content = Path("out.tflite").read_bytes()
    (scores,) = run_litert(content, [(images - 128.0) / 128], accelerated=True)
    assert scores.argmax(-1).ravel().tolist() == labels
