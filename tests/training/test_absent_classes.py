"""Training keeps the classes that the model has and the data lacks."""

import numpy as np
import pytest

from onert_train import Data, Settings, load
from tests.support import blobs, mlp

NAMES = np.array(list("abcdef"))
X, Y = blobs(900, (12,), 6)


@pytest.fixture(scope="module")
def trained():
    model = mlp((12, 32, 6))
    model.fit(Data(X, NAMES[Y]), Settings(epochs=10, learning_rate=0.01))
    return model.to_bytes()


def fine_tune_on_two_classes(trained, **settings):
    """Return the accuracy on the other four, after training on a noisier domain of the two."""
    model = load(trained)
    x = X[Y < 2] + 2 * np.random.default_rng(0).standard_normal((300, 12), np.float32)
    history = model.fit(Data(x, NAMES[Y[Y < 2]]), Settings(epochs=20, **settings))
    assert history.after.accuracy > history.before.accuracy
    return model.evaluate(Data(X[Y >= 2], NAMES[Y[Y >= 2]])).accuracy


@pytest.mark.parametrize("learning_rate", [None, 0.01])
def test_absent_classes_are_kept_by_default(trained, learning_rate):
    assert fine_tune_on_two_classes(trained, learning_rate=learning_rate) > 0.95


def test_without_distillation_they_are_lost(trained):
    with pytest.warns(UserWarning, match="no sample of 4 of the model's classes"):
        accuracy = fine_tune_on_two_classes(trained, learning_rate=0.01, loss_weight="teacher=0")
    assert accuracy < 0.7
