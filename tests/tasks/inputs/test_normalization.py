"""Applying the input normalization that a model's metadata describes."""

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings
from tests.builders.trained_classifiers import with_normalization
from tests.number_types import convert_model
from tests.support import blobs, mlp, require


def test_an_int8_input_is_normalized_as_the_metadata_says_and_then_quantized(tmp_path):
    b = GraphBuilder()
    identity = b.build(b.op("RESHAPE", b.input((1, 2, 2, 3)), [1, 2, 2, 3]), format="tflite")
    quantized = convert_model(identity, "int8", np.resize(np.float32([-2.118, 2.64]), (2, 2, 2, 3)))
    model = with_normalization(quantized, [123.675, 116.28, 103.53], [58.395, 57.12, 57.375])
    (tmp_path / "a").mkdir()
    require("PIL.Image").new("RGB", (2, 2), (128,) * 3).save(tmp_path / "a" / "1.png")
    (output,) = model.predict(Data.open(tmp_path))
    assert output[0, 0, 0] == pytest.approx([0.07, 0.21, 0.43], abs=0.01)


def test_an_all_zero_first_batch_does_not_decide_a_steppers_scaling():
    x, y = blobs()
    pixels = 50 * x + 128
    model = mlp()
    model.fit(Data(pixels, y, input_range="0..1"), Settings(epochs=1))
    expected = model.evaluate(Data(pixels, y)).loss
    stepper = model.stepper()
    stepper.step(0 * x[:1], y[:1], learning_rate=0)
    assert stepper.step(pixels, y) == pytest.approx(expected, 1e-5)
