"""Precision, recall and F1 by class, and the handling of imbalanced classes."""

import numpy as np
import pytest

from onert_train import Data
from tests.builders.lookup_models import make_lookup_model
from tests.support import mlp, normal


def test_the_scores_of_each_class_follow_their_definitions():
    labels = np.array([0, 0, 0, 1, 1, 2])
    predicted = np.array([0, 0, 1, 1, 0, 0])
    model = make_lookup_model(list("abcd"))
    evaluation = model.evaluate(Data(np.eye(4, dtype=np.float32)[predicted], labels))
    assert evaluation.outputs[0].class_metrics == {
        "precision": [2 / 4, 1 / 2, 0, None],
        "recall": [2 / 3, 1 / 2, 0, None],
        "f1": [4 / 7, 1 / 2, 0, None],
        "support": [3, 2, 1, None],
    }
    assert evaluation.metrics == {"macro_f1": pytest.approx((4 / 7 + 1 / 2) / 3)}


def test_training_shows_each_class_before_and_after(cli, project):
    table = cli("m.tflite", "--data", "d.npz").out.split("before and after training:")[1]
    assert table.split()[:5] == ["Class", "Precision", "Recall", "F1", "Samples"]
    assert table.count("->") == 9


def make_overlapping(count, rare_share, seed):
    labels = (np.arange(count) < rare_share * count).astype(int)
    return Data(normal(count, 2, seed=seed) + 1.2 * labels[:, None], labels)


def test_a_rare_class_is_learned_by_default():
    recalls = {}
    for class_weights in None, "none":
        model = mlp((2, 8, 2))
        data = make_overlapping(2000, 0.03, seed=0)
        history = model.fit(data, class_weights=class_weights, validation_split=0.25)
        assert history.info.settings.class_weights == (class_weights or "balanced")
        (output,) = model.evaluate(make_overlapping(1000, 0.5, seed=1)).outputs
        recalls[class_weights] = min(output.class_metrics["recall"])
    assert recalls["none"] < 0.3 < 0.65 < recalls[None]


def test_balancing_a_model_that_neglects_a_class_does_not_count_as_worse():
    model = mlp((2, 8, 2))
    data = make_overlapping(2000, 0.03, seed=0)
    model.fit(data, class_weights="none")
    history = model.fit(data)
    assert history.after.accuracy < history.before.accuracy
    assert history.after.metrics["balanced_accuracy"] > history.before.metrics["balanced_accuracy"]
    assert not history.is_worse
