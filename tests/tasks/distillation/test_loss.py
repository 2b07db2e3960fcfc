"""The distillation loss, and how it is combined with the loss on labels."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, Settings, load
from tests.support import mlp, run_litert
from tests.tasks.distillation.helpers import X, Y


def predict_at_temperature_2(model):
    probabilities = run_litert(model.to_bytes(), [X])[0][:, 0]
    softened = np.sqrt(probabilities.astype(np.float64))
    return softened / softened.sum(1, keepdims=True)


def test_loss_is_the_kl_divergence_at_temperature_2(teacher):
    student = mlp()
    p = predict_at_temperature_2(load(teacher))
    q = predict_at_temperature_2(student)
    kl_divergence = (p * np.log(p / q)).sum(1).mean()
    evaluation = student.evaluate(Data(X), Settings(teacher=teacher))
    assert evaluation.loss == pytest.approx(2**2 * kl_divergence, rel=1e-4)
    assert evaluation.metrics["agreement"] == np.mean(p.argmax(1) == q.argmax(1))
    for data in Data(X), Data(X, Y):
        assert student.check(data, Settings(teacher=teacher)) < 1e-5


def test_training_adds_both_losses_and_evaluation_uses_only_the_labels(teacher):
    student = mlp()
    data = Data(X, Y)
    settings = Settings(epochs=1, batch_size=90, learning_rate=0, teacher=teacher)
    supervised = student.evaluate(data)
    teacher_loss = student.evaluate(Data(X), settings).loss

    history = student.fit(data, replace(settings, loss_weight={"teacher": 0.5, "labels": 2}))
    epoch = history.epochs[0]
    assert epoch.loss == pytest.approx(2 * supervised.loss + 0.5 * teacher_loss, rel=1e-5)
    assert epoch.accuracy == pytest.approx(supervised.accuracy)
    assert history.after.loss == pytest.approx(supervised.loss)
    assert student.evaluate(data, settings).loss == pytest.approx(supervised.loss)

    history = student.fit(data, replace(settings, loss_weight={"labels": 0}))
    assert history.epochs[0].loss == pytest.approx(teacher_loss, rel=1e-5)
