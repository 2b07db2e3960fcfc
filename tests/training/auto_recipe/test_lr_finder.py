"""The cost of the learning rate search."""

import pytest

from onert_train import Data, Settings
from onert_train.training.auto_recipe import lr_finder
from onert_train.training.trainer import Trainer
from tests.builders.trained_classifiers import blob_model
from tests.support import blobs

# The relative cost of one sample.
FORWARD_COST = 1
STEP_COST = 3


@pytest.mark.parametrize(("num_samples", "epochs"), [(15, 5), (200, 3), (3000, 1)])
def test_the_search_takes_at_most_a_fifth_of_the_run(monkeypatch, num_samples, epochs):
    model = blob_model()
    costs = []

    def record_cost(owner, name, rows_argument, cost_per_sample):
        original = getattr(owner, name)

        def recording(*arguments):
            costs.append(cost_per_sample * len(arguments[rows_argument]))
            return original(*arguments)

        monkeypatch.setattr(owner, name, recording)

    record_cost(Trainer, "compute_loss", 1, FORWARD_COST)
    record_cost(lr_finder, "sum_scores", 2, FORWARD_COST)
    record_cost(lr_finder, "trace_first_update", 1, STEP_COST)
    model.fit(Data(*blobs(num_samples, seed=3)), Settings(epochs=epochs))
    search_cost = sum(costs)
    assert 0 < search_cost <= (search_cost + STEP_COST * num_samples * epochs) / 5
