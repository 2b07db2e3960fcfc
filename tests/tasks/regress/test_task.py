"""The regression task: its metrics, and how it is told apart from classification."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings
from tests.support import mlp, normal, run_litert

X = normal(80, 6)


def test_mae_and_rmse_are_in_the_units_of_the_targets():
    model = mlp((6, 4, 2), None)
    y = 30 * normal(80, 2)
    errors = run_litert(model.to_bytes(), [X])[0][:, 0] - y
    evaluation = model.evaluate(Data(X, y), mistakes=True)
    expected = {"mae": abs(errors).mean(), "rmse": np.mean(errors**2) ** 0.5}
    assert evaluation.metrics == pytest.approx(expected)
    assert evaluation.accuracy is None
    assert evaluation.mistakes[0].row == (errors**2).sum(axis=1).argmax()


def test_task_setting_decides_whether_integer_targets_are_classes():
    model = mlp((6, 4, 1), None)
    y = np.arange(80) % 2
    assert model.evaluate(Data(X, y)).accuracy is not None
    assert model.evaluate(Data(X, y), Settings(task="regress")).accuracy is None
    with pytest.raises(DataError, match="are no classes"):
        model.evaluate(Data(X, X[:, 0]), Settings(task="classify"))
