"""Published models that have recurrent state, spectrograms, custom operators or loops."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, Settings, load
from tests.graph.subgraph_models import SubgraphBuilder, increment, run_litert_frame_by_frame
from tests.integration.test_real_models import TESTED_ELSEWHERE, as_unscaled, make_synthetic_inputs
from tests.support import assert_close, needs_shared, normal, require, run_litert, shared_model

pytestmark = needs_shared


@pytest.mark.parametrize("name", TESTED_ELSEWHERE)
def test_smoke_run_and_gradient_check_pass(cli, name):
    train_last = "--train-last", 12
    write_anyway = "--allow-worse", "-o", "out.tflite"
    cli(shared_model(name), "--epochs", 1, "--batch-size", 1, *write_anyway, *train_last)
    assert "Passed" in cli("check", "out.tflite", *train_last).out


def test_wake_word_model_learns_sequences():
    model = load(shared_model("microwakeword_okay_nabu_v2"))
    x = np.random.default_rng(0).uniform(0, 12, (16, 20, 3, 40)).astype(np.float32)
    y = np.zeros((16, 20))
    # Every second sequence has a burst, after which the output must stay on.
    x[::2, 8:12, :, 10:20] += 12
    y[::2, 12:] = 1

    def measure_litert_error():
        outputs = run_litert_frame_by_frame(model, x)
        np.testing.assert_allclose(model.predict(x)[0], outputs, atol=0.03)
        return np.mean((outputs[..., 0] - y) ** 2)

    initial_error = measure_litert_error()
    model.fit(Data(x, y), Settings(epochs=60, batch_size=8, learning_rate=1e-3))
    assert measure_litert_error() < initial_error / 4


def test_dtln_learns_sequences():
    model = load(shared_model("dtln_model_1"))
    x = np.abs(normal(4, 10, 257))
    y = np.abs(normal(4, 10, 257, seed=1)).clip(0, 1)
    settings = Settings(state="input_3=Identity_1")
    before = run_litert_frame_by_frame(model, x, (1, 1))
    model.fit(Data(x, y), replace(settings, epochs=20, learning_rate=1e-3))
    after = run_litert_frame_by_frame(model, x, (1, 1))
    assert_close(model.predict(x, settings)[0], after)
    assert np.mean((after[:, :, 0] - y) ** 2) < np.mean((before[:, :, 0] - y) ** 2) / 2


def test_yamnet_learns_tones_with_its_spectrogram_frozen():
    model = load(shared_model("yamnet"))
    x = np.sin(np.outer([0.1, 0.3, 0.8, 1.5], np.arange(15600))) / 3 + normal(4, 15600) / 50
    y = np.eye(521)[:4]
    before = run_litert(model.to_bytes(), [x])[0][:, 0]
    np.testing.assert_allclose(model.predict(x)[0], before, atol=0.1)
    assert "mel_spectrogram" not in model.weights()
    settings = Settings(epochs=40, learning_rate=1e-3, train_last=2, loss_weight="teacher=0")
    model.fit(Data(x, y), settings)
    after = run_litert(model.to_bytes(), [x])[0][:, 0]
    assert before.argmax(1).tolist() != [0, 1, 2, 3]
    assert after.argmax(1).tolist() == [0, 1, 2, 3]


def test_selfie_segmenter_learns_a_mask():
    model = load(shared_model("selfie_segmentation_landscape"))
    x = make_synthetic_inputs(model, 1)
    y = np.zeros((1, 144, 256, 1))
    y[:, :, :128] = 1

    def measure_litert_error():
        (outputs,) = run_litert(model.to_bytes(), x, accelerated=True)
        np.testing.assert_allclose(model.predict(x)[0], outputs[:, 0], atol=1e-3)
        return np.mean((outputs[:, 0] - y) ** 2)

    initial_error = measure_litert_error()
    model.fit(Data(x, y), Settings(epochs=20, learning_rate=1e-3))
    assert measure_litert_error() < initial_error / 2


def test_ssd_learns_a_detection():
    model = load(shared_model("ssd_mobilenet_v1_coco_uint8"))
    x = make_synthetic_inputs(model, 1)
    target_class = 17
    boxes = np.zeros((1, 1917, 4))
    scores = np.zeros((1, 1917, 91))
    scores[0, 1900, target_class + 1] = 1  # Column 0 is the background.

    def predict_top_class():
        return run_litert(model.to_bytes(), x)[1].ravel()[0]

    assert predict_top_class() != target_class
    settings = Settings(epochs=25, learning_rate=1e-3, train_last=12)
    model.fit(as_unscaled(x, [boxes, scores]), settings)
    assert predict_top_class() == target_class


@pytest.mark.parametrize("start", [-3, 0, 9, 10, 50])
def test_while_loop_predicts_as_onert_does(start, tmp_path):
    # onert crashes on an unused product in the published file, whose shapes do not match.
    # It therefore runs the same loop without that product.
    b = SubgraphBuilder()
    (count,) = b.loop(
        lambda b, i: b.op("EQUAL", i, b.constant(10)), increment, b.input((1,), np.int32)
    )
    path = tmp_path / "loop.tflite"
    b.model(count).save(path)
    (expected,) = require("onert").infer.session(str(path)).infer([np.array([start], np.int32)])
    (output,) = load(shared_model("while_000")).predict([np.array([start]), normal(1, 2, 3)])
    assert output.ravel().tolist() == np.ravel(expected).tolist()
