"""Under the automatic recipe, a run ends with the best weights that it measured."""

import warnings

import numpy as np
import pytest

from onert_train import Data, Settings, TrainingWarning
from onert_train.training.auto_recipe import choose
from tests.builders.trained_classifiers import blob_model
from tests.support import Recorder, blobs, changed, constants, mlp, normal


def test_the_epoch_that_validates_best_is_kept():
    x = normal(40, 6)  # Random labels are memorized, so validation gets worse with training.
    y = np.random.default_rng(0).integers(3, size=40)
    clean_x, clean_y = blobs(30)
    data = Data(np.r_[x, clean_x], np.r_[y, clean_y], validation=Data(*blobs(300, seed=1)))
    history = mlp((6, 64, 3)).fit(data, Settings(epochs=100), Recorder())
    accuracies = [epoch.val_accuracy for epoch in history.epochs]
    assert history.after.accuracy == max(accuracies) > accuracies[-1]


@pytest.mark.parametrize("split", [None, 0.25])
def test_a_learning_rate_that_undoes_the_head_stage_does_not_decide(monkeypatch, split):
    monkeypatch.setattr(choose, "_compute_centered_lr", lambda *arguments: 30.0)
    settings = Settings(num_classes=3, epochs=2, head_first=30, validation_split=split)
    history = blob_model().fit(Data(*blobs(200)), settings, Recorder())
    assert history.after.accuracy >= history.head.accuracy - 0.02 > 0.9


def test_the_starting_weights_are_kept_if_nothing_beats_them():
    model = blob_model()
    before = constants(model)
    x, y = blobs(300)
    data = Data(x, (y + 1) % 3, validation=Data(*blobs(seed=1)))
    with pytest.warns(TrainingWarning, match="starting weights"):
        history = model.fit(data, Settings(epochs=10))
    assert not history.is_worse
    assert not changed(before, model)


def test_a_worse_model_raises_a_warning_that_points_to_the_caller():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        history = blob_model().fit(Data(*blobs()), Settings(learning_rate=3, epochs=2))
    assert history.is_worse
    (warning,) = caught
    assert (warning.category, warning.filename) == (TrainingWarning, __file__)
    assert str(warning.message).startswith("the trained model is worse")
