"""One-weight linear models with various operators after them, for tests of quantized ranges."""

import numpy as np

from onert_train import GraphBuilder, Settings
from tests.number_types import convert_model
from tests.support import run_litert

INPUTS = np.linspace(-1, 1, 32, dtype=np.float32)[:, None]
ONE = np.ones((1, 1), np.float32)
SETTINGS = Settings(epochs=60, batch_size=32, learning_rate=0.3, loss="mse")
# Operators to put after the layer. Each has a function that builds it and its NumPy equivalent.
TAILS = {
    "nothing": (lambda b, y: y, lambda y: y),
    "reshape": (lambda b, y: b.op("RESHAPE", y, [1, 1, 1]), lambda y: y),
    "concatenation": (lambda b, y: b.op("CONCATENATION", y, y, axis=1), lambda y: y[:, [0, 0]]),
    "mean": (lambda b, y: b.op("MEAN", y, [1], keep_dims=True), lambda y: y),
    "sum": (lambda b, y: b.op("SUM", y, [1], keep_dims=True), lambda y: y),
    "add": (lambda b, y: b.op("ADD", y, y), lambda y: 2 * y),
    "mul": (lambda b, y: b.op("MUL", y, [0.5]), lambda y: y / 2),
    "maximum": (lambda b, y: b.op("MAXIMUM", y, [-0.5]), lambda y: np.maximum(y, -0.5)),
    "relu": (lambda b, y: b.op("RELU", y), lambda y: np.maximum(y, 0)),
    "leaky": (lambda b, y: b.op("LEAKY_RELU", y, alpha=0.5), lambda y: np.maximum(y, y / 2)),
    "tanh": (lambda b, y: b.op("TANH", y), np.tanh),
    "logistic": (lambda b, y: b.op("LOGISTIC", y), lambda y: 1 / (1 + np.exp(-y))),
    "frozen layer": (lambda b, y: b.op("FULLY_CONNECTED", y, -ONE, ONE[0]), lambda y: 1 - y),
}


def linear_model(kind, offset=0, tail=lambda b, y: y, activation="NONE"):
    """Return `y = tail(x + offset)` in this number type, calibrated for x from -1 to 1."""
    b = GraphBuilder()
    y = b.op("FULLY_CONNECTED", b.input((1, 1)), ONE, offset * ONE[0], activation=activation)
    return convert_model(b.build(tail(b, y)), kind, INPUTS)


def litert_outputs(model, x):
    return run_litert(model.to_bytes(), [x])[0].reshape(len(x), -1)
