"""Which loss a run uses, and losses that do not suit the run."""

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, SettingsError
from tests.support import blobs, mlp, normal
from tests.training.formulas import softmax


@pytest.mark.parametrize(
    ("activation", "targets", "loss"),
    [
        ("SOFTMAX", np.arange(6) % 3, "cce"),
        (None, np.arange(6) % 3, "cce"),
        (None, np.eye(3)[np.arange(6) % 3], "cce"),
        (None, normal(6, 3), "mse"),
        (None, normal(6, 3) > 0, "bce"),
        ("LOGISTIC", softmax(normal(6, 3)), "bce"),
        ("TANH", np.tanh(normal(6, 3)), "mse"),
    ],
)
def test_the_default_loss_follows_from_the_activation_and_the_targets(activation, targets, loss):
    evaluation = mlp(activation=activation).evaluate(Data(normal(6, 6), targets))
    assert evaluation.outputs[0].loss_name == loss


@pytest.mark.parametrize("activation", ["LOGISTIC", "TANH", "RELU6"])
def test_targets_that_the_output_cannot_reach_are_refused(activation):
    x, y = blobs()
    with pytest.raises(DataError, match="targets from 0 to 255, but the output 'y' can only give"):
        mlp(activation=activation).fit(Data(x, 255 * np.eye(3)[y]))


def test_pixel_targets_for_an_output_that_is_clipped_to_1_are_refused():
    b = GraphBuilder()
    y = b.op("CONV_2D", b.input((1, 8, 8, 3)), np.eye(3).reshape(3, 1, 1, 3), np.zeros(3))
    model = b.build(b.op("MINIMUM", b.op("RELU", y), np.float32([1])), format="tflite")
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)
    with pytest.raises(DataError, match="can only give 0 to 1"):
        model.fit(Data(pixels, pixels, input_range="0..1"))
    assert model.evaluate(Data(pixels, pixels / 255, input_range="0..1")).loss < 1e-9


def test_a_custom_loss_that_mixes_samples_is_refused():
    def broadcasting_loss(outputs, targets):
        errors = outputs[0] - targets[0]  # [batch, 1] minus [batch] is [batch, batch].
        return (errors**2).mean(axis=1), [2 * errors.mean(axis=1, keepdims=True)]

    x, _ = blobs()
    with pytest.raises(SettingsError, match="must not mix samples"):
        mlp((6, 1), None).fit(Data(x, normal(60)), Settings(loss=broadcasting_loss))
