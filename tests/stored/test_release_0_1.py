"""Files that users stored with release 0.1.0 (commit ee2d24a) must open in every later release.

That release wrote all of `release_0_1/`, and recorded its own results in `expected.json`. Never
regenerate them. Results are compared with a tolerance, since other processors round differently.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from onert_train import Data, ModelError, Observer, Settings, load
from onert_train.transforms.export import serialize_model
from tests.builders.trained_classifiers import flower_images
from tests.stored.runs import RUNS
from tests.support import assert_close, cnn, require, state_of

STORED = Path(__file__).with_name("release_0_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())
CLASS_NAMES = ["ant", "bee", "cat"]
MEAN = 100
STD = 50
FLOAT_TOLERANCE = 1e-3
QUANTIZED_TOLERANCE = 0.05  # One value that rounds the other way changes all later steps a little.


@pytest.fixture(autouse=True)
def in_stored_folder(monkeypatch):
    monkeypatch.chdir(STORED)


def unscaled_samples():
    """Return the samples as the models that remember MEAN and STD were given them."""
    with np.load("blobs.npz") as arrays:
        return arrays["x"] * STD + MEAN, arrays["y"]


def unpickle(name):
    return pickle.loads((STORED / name).read_bytes())


class StepRecorder(Observer):
    def __init__(self):
        self.steps = []

    def on_step(self, step, loss):
        self.steps.append(step)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_to_the_results_of_the_release(name, backend, tmp_path):
    run = RUNS[name]
    expected = EXPECTED[name]
    shutil.copyfile(f"{name}.otc", tmp_path / "checkpoint-000001.otc")
    recorder = StepRecorder()
    # That release ended with its last weights, even if they were worse than the first.
    options = {"checkpoint_dir": str(tmp_path), "backend": backend, "allow_worse": True}
    settings = Settings(**run.settings, **options)

    history = load(run.model).fit(run.data, settings, recorder)

    is_quantized = name in ("quantized_ranges", "language")
    tolerance = QUANTIZED_TOLERANCE if is_quantized else FLOAT_TOLERANCE
    assert [recorder.steps[0], recorder.steps[-1]] == expected["steps"]
    assert [epoch.loss for epoch in history.epochs] == pytest.approx(expected["losses"], tolerance)
    assert history.after.loss == pytest.approx(expected["final_loss"], tolerance)


def test_an_adapter_merges_into_its_base_model_and_no_other():
    require("safetensors")
    settings = Settings(task="language")
    model = load("language.tflite")
    base_loss = model.evaluate("tokens.npy", settings).loss
    assert base_loss == pytest.approx(EXPECTED["adapter"]["base_loss"], FLOAT_TOLERANCE)

    model.apply_adapter("adapter.safetensors")

    loss = model.evaluate("tokens.npy", settings).loss
    assert loss == pytest.approx(EXPECTED["adapter"]["loss"], 0.01)
    with pytest.raises(ModelError):
        load(model.to_bytes()).apply_adapter("adapter.safetensors")


@pytest.mark.parametrize("name", ["named.circle", "named.tflite"])
def test_a_model_remembers_its_class_names_and_input_scaling(name):
    x, y = unscaled_samples()
    model = load(name)
    assert model.labels == CLASS_NAMES
    np.testing.assert_allclose(model.predict(x[:3])[0], EXPECTED[name], atol=1e-5)
    assert model.evaluate(Data(x, np.array(CLASS_NAMES)[y])).accuracy == 1


def test_a_pickled_model_keeps_its_unrounded_weights_names_and_scaling():
    x, _ = unscaled_samples()
    model = unpickle("model.pickle")
    written = load("pickled.tflite")
    assert model.labels == CLASS_NAMES
    with np.load("pickled_weights.npz") as weights:
        np.testing.assert_equal(model.weights(), dict(weights))
    np.testing.assert_equal(load(model.to_bytes()).weights(), written.weights())
    np.testing.assert_equal(model.predict(x)[0], written.predict(x)[0])


@pytest.mark.parametrize("name", ["named.circle", "named.tflite"])
def test_the_names_and_scaling_survive_a_further_run(name):
    x, y = unscaled_samples()
    model = load(name)
    data = Data(x, np.array(CLASS_NAMES)[y])
    model.fit(data, Settings(epochs=1, learning_rate=1e-4))
    for copy in load(model.to_bytes()), pickle.loads(pickle.dumps(model)):
        assert copy.labels == CLASS_NAMES
        assert copy.evaluate(data).accuracy == 1


@pytest.mark.parametrize(("was_from_files", "data_mean"), [(True, -0.9), (False, 0.1)])
def test_a_scaling_of_format_1_applies_to_pixels(was_from_files, data_mean):
    scaling = {"mean": [127.5], "std": [127.5], "centre": data_mean, "spread": 0.5}
    inputs = [scaling | {"of_pictures": was_from_files}]
    entry = json.dumps({"format": 1, "inputs": inputs, "outputs": [None]}).encode()
    model = load(b"".join(serialize_model(state_of(cnn()), {"onert_train": entry})))
    pixels, _ = flower_images(["iris", "rose"])
    assert_close(model.predict(pixels)[0], cnn().predict(pixels / 127.5 - 1)[0])
