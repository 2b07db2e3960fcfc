"""Class indices as targets: ignored labels, and memory use with many classes."""

import tracemalloc

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings
from tests.support import assert_close, blobs, cnn, dense, normal
from tests.tasks.losses.helpers import (
    LABELS,
    WEIGHTS,
    X,
    make_linear_model,
    measure_loss_and_gradients,
    softmax,
)
from tests.training.formulas import numeric_gradient


@pytest.mark.parametrize("ignore_label", [255, -100, 2])
def test_loss_is_the_mean_over_positions_that_are_not_ignored(ignore_label):
    labels = np.where(normal(5, 6) > 0.3, ignore_label, LABELS)
    is_valid = labels != ignore_label
    valid_x, valid_labels = X[is_valid], labels[is_valid]

    def reference_loss(weights):
        probabilities = softmax(valid_x @ weights.T)
        return -np.log(probabilities[np.arange(len(valid_labels)), valid_labels]).mean()

    model = make_linear_model("SOFTMAX")
    data = Data(X, labels)
    evaluation = model.evaluate(data, Settings(ignore_label=ignore_label, batch_size=2))
    assert_close(evaluation.accuracy, np.mean((valid_x @ WEIGHTS.T).argmax(1) == valid_labels))
    assert evaluation.outputs[0].confusion.sum() == len(valid_labels)
    loss, gradients = measure_loss_and_gradients(model, data, ignore_label=ignore_label)
    assert_close([loss, evaluation.loss], [reference_loss(WEIGHTS)] * 2)
    assert_close(gradients, [numeric_gradient(reference_loss, WEIGHTS)])


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_ignoring_a_label_equals_removing_its_samples(threads):
    x, y = blobs(48, (32, 32, 3))
    common = {"learning_rate": 0.01, "epochs": 2, "batch_size": 12, "threads": threads}
    with_ignored, with_removed = cnn(32), cnn(32)
    history = with_ignored.fit(Data(x, y), Settings(ignore_label=1, **common))
    with_removed.fit(Data(x[y != 1], y[y != 1]), Settings(**common))
    assert history.info.settings.threads == threads
    assert with_ignored.to_bytes() == with_removed.to_bytes()


def test_fifty_thousand_classes_need_no_one_hot_targets():
    b = GraphBuilder()
    model = b.build(dense(b, b.input((1, 128, 2)), 50_000, keep_num_dims=True))
    labels = np.random.default_rng(0).integers(50_000, size=(4, 128))
    settings = Settings(epochs=1, learning_rate=0.01, threads=1, label_smoothing=0.1)
    tracemalloc.start()
    model.fit(Data(normal(4, 128, 2), labels), settings)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2.5 * 4 * 128 * 50_000  # One sample's logits and their gradient.
