"""Centred steps, layer decay and the L2-SP penalty, against their definitions."""

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings
from tests.support import blobs, cnn, constants, mlp, normal

SGD = {"optimizer": "sgd", "epochs": 1, "batch_size": 32, "learning_rate": 0.01}


def make_layer(kind, weights, bias, input_shape):
    b = GraphBuilder()
    options = {} if kind == "FULLY_CONNECTED" else {"padding": "VALID"}
    return b.build(b.op(kind, b.input((1, *input_shape)), weights, bias, **options))


@pytest.mark.parametrize(
    ("kind", "shape", "input_shape"),
    [
        ("FULLY_CONNECTED", (3, 4), (4,)),
        ("CONV_2D", (3, 2, 2, 4), (5, 5, 4)),
        ("DEPTHWISE_CONV_2D", (1, 2, 2, 4), (5, 5, 4)),
    ],
)
def test_centred_steps_do_not_depend_on_an_offset_of_the_inputs(kind, shape, input_shape):
    weights, x = normal(*shape), normal(32, *input_shape)
    predictions = []
    for offset in np.zeros(4, np.float32), np.float32([3, -1, 0, 8]):
        shift = weights * offset
        is_depthwise = kind == "DEPTHWISE_CONV_2D"
        bias = -(shift.sum((0, 1, 2)) if is_depthwise else shift.reshape(3, -1).sum(1))
        model = make_layer(kind, weights, bias, input_shape)
        start = model.predict(x + offset)[0]
        settings = Settings(epochs=5, learning_rate=0.05, step_scale="centered", loss="mse")
        model.fit(Data(x + offset, normal(*start.shape)), settings)
        predictions.append(model.predict(x + offset)[0])
        assert np.abs(predictions[-1] - start).max() > 0.1
    np.testing.assert_allclose(*predictions, atol=1e-3)


def measure_updates(model, data, **options):
    before = constants(model)
    model.fit(data, Settings(**SGD | options))
    after = constants(model)
    return [after[i] - before[i] for i in sorted(before) if before[i].dtype.kind == "f"]


def test_layer_decay_halves_the_step_from_layer_to_layer():
    data = Data(*blobs(32))
    plain = measure_updates(mlp((6, 8, 8, 3)), data)
    decayed = measure_updates(mlp((6, 8, 8, 3)), data, layer_decay=0.5)
    for update, expected, factor in zip(decayed, plain, np.repeat([0.25, 0.5, 1], 2), strict=True):
        np.testing.assert_allclose(update, factor * expected, atol=1e-6)


def test_l2_sp_adds_the_distance_from_the_start_to_the_gradient():
    data = Data(*blobs(32, (12, 12, 3)))
    first = measure_updates(cnn(), data)
    plain = measure_updates(cnn(), data, epochs=2)
    penalized = measure_updates(cnn(), data, epochs=2, l2_sp=30)
    for update, expected, distance in zip(penalized, plain, first, strict=True):
        np.testing.assert_allclose(update, expected - 0.01 * 30 * distance, atol=1e-6)


def test_mixed_precision_trains_nearly_as_float32_does_and_evaluates_in_float32():
    data = Data(*blobs(64, (64,)))
    histories = {}
    for precision in "float32", "mixed":
        model = mlp((64, 96, 3))
        settings = Settings(learning_rate=0.001, batch_size=64, threads=1, precision=precision)
        histories[precision] = model.fit(data, settings)
        assert histories[precision].after.loss == pytest.approx(model.evaluate(data).loss, 1e-6)
    assert histories["mixed"].before.loss == histories["float32"].before.loss
    assert histories["mixed"].after.loss == pytest.approx(histories["float32"].after.loss, 1e-3)
