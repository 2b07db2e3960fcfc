"""The epoch loop: batches, reproducibility, and steps that are not finite."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, DivergedError, GraphBuilder, Settings
from tests.support import assert_close, blobs, cnn, constants, dense, normal
from tests.training.formulas import BIAS, WEIGHTS, build_dense_layer, cross_entropy


@pytest.mark.parametrize("batch_size", [1, 3, 4, 8])
def test_every_sample_counts_once_at_any_batch_size(batch_size):
    x = normal(4, 3, seed=5)
    logits = x @ WEIGHTS.T + BIAS
    labels = logits.argmax(1)
    labels[3] = (labels[3] + 1) % 4
    settings = Settings(epochs=1, batch_size=batch_size, learning_rate=0)
    (epoch,) = build_dense_layer().fit(Data(x, labels), settings).epochs
    assert epoch.accuracy == 0.75
    assert_close(epoch.loss, cross_entropy(logits, np.eye(4)[labels]).mean())


@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_padding_a_batch_to_the_files_fixed_size_does_not_affect_training(batch_size):
    def train_and_predict(file_batch_size):
        b = GraphBuilder()
        flat = b.op("RESHAPE", b.input((file_batch_size, 2, 3)), [file_batch_size, 6])
        model = b.build(dense(b, flat, 3))
        settings = Settings(batch_size=batch_size, optimizer="sgd", learning_rate=0.1)
        model.fit(Data(*blobs(10, (2, 3))), settings)
        return model.predict(normal(7, 2, 3))[0]

    assert_close(train_and_predict(5), train_and_predict(1))


def test_the_same_seed_and_thread_count_give_the_same_bytes(backend):
    settings = Settings(
        epochs=2, batch_size=16, learning_rate=0.01, optimizer="sgd", backend=backend
    )

    def train_cnn(**overrides):
        model = cnn(48)
        history = model.fit(Data(*blobs(21, (48, 48, 3))), replace(settings, **overrides))
        return model, history

    first, history = train_cnn(threads=3)
    repeated, _ = train_cnn(threads=3)
    other_seed, _ = train_cnn(threads=3, seed=1)
    single_threaded, _ = train_cnn(threads=1)
    assert history.info.workers == 3
    assert first.to_bytes() == repeated.to_bytes() != other_seed.to_bytes()
    assert_close(constants(first), constants(single_threaded))


@pytest.mark.parametrize(
    ("kind", "location"), [("LOG", "forward pass of @2_Log"), ("SQRT", "backward pass of @2_Sqrt")]
)
def test_a_step_that_is_not_finite_stops_the_run_without_changing_weights(kind, location, backend):
    b = GraphBuilder()
    y = b.op(kind, b.op("ABS", b.op("FULLY_CONNECTED", b.input((1, 3)), WEIGHTS)))
    model = b.build(y)
    x = normal(6, 3)
    x[4] = 0
    targets = np.full((6, 4), 0.5)
    settings = Settings(batch_size=2, shuffle=False, learning_rate=0.01, backend=backend)
    after_two_steps = b.build(y)
    after_two_steps.fit(Data(x[:4], targets[:4]), replace(settings, epochs=1))
    with pytest.raises(DivergedError, match=f"step 3 .* {location}, on the input array 0, row 4"):
        model.fit(Data(x, targets), settings)
    assert model.to_bytes() == after_two_steps.to_bytes()
