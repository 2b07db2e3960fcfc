"""A linear model with an output per position, and a way to observe a loss and its gradient."""

import numpy as np

from onert_train import GraphBuilder, Settings
from tests.support import normal

WEIGHTS = normal(4, 3).astype(np.float64)
X = normal(5, 6, 3)  # Five samples of six positions.
LABELS = np.random.default_rng(0).integers(4, size=(5, 6))


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def make_linear_model(activation):
    """Return a model that computes `activation(x @ WEIGHTS.T)` at each position."""
    b = GraphBuilder()
    y = b.op("FULLY_CONNECTED", b.input((1, 6, 3)), WEIGHTS, None, keep_num_dims=True)
    return b.build(b.op(activation, y) if activation else y)


def measure_loss_and_gradients(model, data, **settings):
    """Take one SGD step with learning rate 1, so that the weights change by their gradients."""
    before = model.weights()
    settings = Settings(optimizer="sgd", learning_rate=1, epochs=1, batch_size=64, **settings)
    (epoch,) = model.fit(data, settings).epochs
    return epoch.loss, [before[name] - after for name, after in model.weights().items()]
