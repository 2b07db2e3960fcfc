"""Learning rate schedules."""

import numpy as np

from onert_train import Settings
from onert_train.training.recipe import Recipe
from tests.support import assert_close


def list_learning_rates(**options):
    recipe = Recipe.from_settings(Settings(learning_rate=1, **options))
    return [recipe.get_learning_rate(step, 6) for step in range(6)]


def test_constant_linear_and_cosine_schedules():
    assert list_learning_rates() == [1] * 6
    assert list_learning_rates(warmup=2, schedule="linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert_close(list_learning_rates(schedule="cosine"), np.cos(np.arange(6) * np.pi / 12) ** 2)
