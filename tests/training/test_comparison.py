"""A run evaluates the model before and after training, and warns of a bad result."""

import pytest

from onert_train import Data, Settings
from tests.support import Recorder, blobs, mlp, normal


@pytest.mark.parametrize("validation", [None, Data(*blobs(30, seed=5))])
def test_before_and_after_equal_the_results_of_evaluate(validation):
    model = mlp()
    x, y = blobs()
    samples = validation or Data(x, y)
    before = model.evaluate(samples)
    history = model.fit(Data(x, y, validation=validation), Settings(learning_rate=0.01))
    after = model.evaluate(samples)
    assert [epoch.epoch for epoch in history.epochs] == [1, 2, 3, 4, 5]
    for actual, expected in (history.before, before), (history.after, after):
        assert (actual.loss, actual.accuracy) == pytest.approx((expected.loss, expected.accuracy))


def test_a_large_training_set_is_evaluated_on_a_subset_and_a_smoke_run_not_at_all():
    settings = Settings(epochs=1, learning_rate=0.01, batch_size=999)
    history = mlp().fit(Data(*blobs(30_000)), settings)
    assert history.before.samples == history.after.samples == 2048
    assert mlp().fit().before is None


def test_a_regression_model_that_got_worse_gets_a_warning():
    model = mlp(activation=None)
    x = normal(40, 6)
    recorder = Recorder()
    model.fit(Data(x, model.predict(x)[0] + 0.01), Settings(learning_rate=1), recorder)
    assert recorder.said("is worse")


def test_a_regression_model_that_is_worse_than_a_constant_gets_a_warning():
    x = normal(200, 6)
    recorder = Recorder()
    mlp((6, 8, 1), None).fit(Data(x, 1000 + x[:, 0]), Settings(learning_rate=0.001), recorder)
    assert recorder.said("always giving the targets' mean")
