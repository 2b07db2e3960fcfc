"""A one-layer model, and float64 reference formulas to compare its training with."""

import numpy as np

from onert_train import GraphBuilder
from tests.support import normal

WEIGHTS = normal(4, 3)
BIAS = normal(4)


def build_dense_layer(*following_ops, weights=WEIGHTS):
    """Return a dense layer from 3 to 4 units. Each following op is `[kind, *constants]`."""
    b = GraphBuilder()
    x = b.op("FULLY_CONNECTED", b.input((1, 3)), weights, BIAS)
    for kind, *op_constants in following_ops:
        x = b.op(kind, x, *op_constants)
    return b.build(x)


def softmax(logits):
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def cross_entropy(logits, targets):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    log_probabilities = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return -(targets * log_probabilities).sum(-1)


def numeric_gradient(loss, weights):
    """Return the gradient of `loss` at `weights` by central differences."""
    steps = 1e-6 * np.eye(weights.size).reshape(-1, *weights.shape)
    slopes = [(loss(weights + step) - loss(weights - step)) / 2e-6 for step in steps]
    return np.reshape(slopes, weights.shape)
