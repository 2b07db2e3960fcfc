"""Which loss a run uses, and losses that do not suit the run."""

import numpy as np
import pytest

from onert_train import Data, Settings, SettingsError
from tests.support import Recorder, blobs, mlp, normal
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
        ("LOGISTIC", normal(6, 3), "mse"),
        ("TANH", normal(6, 3), "mse"),
    ],
)
def test_the_default_loss_follows_from_the_activation_and_the_targets(activation, targets, loss):
    evaluation = mlp(activation=activation).evaluate(Data(normal(6, 6), targets))
    assert evaluation.outputs[0].loss_name == loss


def test_targets_outside_the_range_of_a_sigmoid_get_a_warning():
    x, y = blobs()
    recorder = Recorder()
    mlp(activation="LOGISTIC").fit(Data(x, 255 * np.eye(3)[y]), Settings(epochs=0), recorder)
    assert recorder.said("values outside 0 to 1")


def test_a_custom_loss_that_mixes_samples_is_refused():
    def broadcasting_loss(outputs, targets):
        errors = outputs[0] - targets[0]  # [batch, 1] minus [batch] is [batch, batch].
        return (errors**2).mean(axis=1), [2 * errors.mean(axis=1, keepdims=True)]

    x, _ = blobs()
    with pytest.raises(SettingsError, match="must not mix samples"):
        mlp((6, 1), None).fit(Data(x, normal(60)), Settings(loss=broadcasting_loss))
