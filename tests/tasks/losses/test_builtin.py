"""The built-in losses, compared with their definitions in float64.

In the definitions, `p` is the model's output and `t` is the target.
"""

import numpy as np
import pytest

from onert_train import Data
from tests.support import assert_close, normal
from tests.tasks.losses.helpers import (
    LABELS,
    WEIGHTS,
    X,
    make_linear_model,
    measure_loss_and_gradients,
    softmax,
)
from tests.training.formulas import numeric_gradient

SOFT_LABELS = np.random.default_rng(1).dirichlet(np.ones(4), (5, 6)).astype(np.float32)
BINARY_LABELS = normal(5, 6, 4, seed=2) > 0


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def focal(p, t):
    return np.mean(-(t * (1 - p) ** 2 * np.log(p)).sum(-1))


def binary_focal(p, t):
    p_correct = np.where(t, p, 1 - p)
    return np.mean(-((1 - p_correct) ** 2) * np.log(p_correct))


def dice(p, t, axes):
    return np.mean(1 - (2 * (p * t).sum(axes) + 1) / ((p + t).sum(axes) + 1))


def binary_kl(p, t):
    return np.mean(t * np.log(t / p) + (1 - t) * np.log((1 - t) / (1 - p)))


def cosine(p, t):
    norms = np.linalg.norm(p, axis=-1) * np.linalg.norm(t, axis=-1)
    return np.mean(1 - (p * t).sum(-1) / norms)


ACTIVATIONS = {"SOFTMAX": softmax, "LOGISTIC": sigmoid, None: np.array}
CASES = [
    ("focal", "SOFTMAX", LABELS, focal),
    ("focal", "SOFTMAX", SOFT_LABELS, focal),
    ("focal", "LOGISTIC", BINARY_LABELS, binary_focal),
    ("dice", "SOFTMAX", LABELS, lambda p, t: dice(p, t, 1)),
    ("dice", "LOGISTIC", BINARY_LABELS, lambda p, t: dice(p, t, (1, 2))),
    ("kl", "SOFTMAX", SOFT_LABELS, lambda p, t: np.mean((t * np.log(t / p)).sum(-1))),
    ("kl", "SOFTMAX", LABELS, lambda p, t: np.mean(-(t * np.log(p)).sum(-1))),
    ("kl", "LOGISTIC", SOFT_LABELS, binary_kl),
    ("cosine", None, normal(5, 6, 4), cosine),
]


@pytest.mark.parametrize(("name", "activation", "targets", "definition"), CASES)
def test_loss_and_gradient_match_the_definition(name, activation, targets, definition):
    dense_targets = np.eye(4)[targets] if targets is LABELS else targets.astype(np.float64)

    def reference_loss(weights):
        return definition(ACTIVATIONS[activation](X @ weights.T), dense_targets)

    model = make_linear_model(activation)
    loss, gradients = measure_loss_and_gradients(model, Data(X, targets), loss=name)
    assert_close(loss, reference_loss(WEIGHTS))
    assert_close(gradients, [numeric_gradient(reference_loss, WEIGHTS)])
