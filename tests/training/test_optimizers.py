"""The optimizers, compared with Keras's update rules written out in float64."""

import numpy as np
import pytest

from onert_train import GraphBuilder, Settings
from tests.support import assert_close, constants, normal
from tests.training.formulas import BIAS, WEIGHTS, build_dense_layer

KERAS_ADAMW_DECAY = 0.004


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "momentum": 0.9},
        {"optimizer": "sgd", "weight_decay": 0.1, "clip_norm": 0.5},
        {"optimizer": "adam"},
        {"optimizer": "adamw"},
        {"optimizer": "adamw", "weight_decay": 0.3, "beta1": 0.5, "beta2": 0.9, "epsilon": 0.01},
    ],
)
def test_four_updates_equal_those_of_keras(options, backend):
    learning_rate = 0.1
    settings = Settings(learning_rate=learning_rate, backend=backend, **options)
    beta1, beta2 = settings.beta1, settings.beta2
    default_decay = KERAS_ADAMW_DECAY if settings.optimizer == "adamw" else 0
    model = build_dense_layer()
    stepper = model.stepper(settings)
    # The bias is the last column of the weights, and its input is 1.
    x = np.c_[normal(5, 3), np.ones(5)]
    weights = np.c_[WEIGHTS, BIAS].astype(np.float64)
    targets = normal(5, 4)
    velocity = first_moment = second_moment = 0
    for step in range(1, 5):
        stepper.step(x[:, :3], targets)
        gradient = 2 * (x @ weights.T - targets).T @ x / targets.size
        if settings.clip_norm:
            gradient *= min(1, settings.clip_norm / np.linalg.norm(gradient))
        weights -= learning_rate * (settings.weight_decay or default_decay) * weights
        if settings.optimizer == "sgd":
            velocity = settings.momentum * velocity - learning_rate * gradient
            weights += velocity
        else:
            first_moment = beta1 * first_moment + (1 - beta1) * gradient
            second_moment = beta2 * second_moment + (1 - beta2) * gradient**2
            step_size = learning_rate * np.sqrt(1 - beta2**step) / (1 - beta1**step)
            weights -= step_size * first_moment / (np.sqrt(second_moment) + settings.epsilon)
    assert_close(constants(model), {1: weights[:, :3], 2: weights[:, 3]})


def test_adam_adds_epsilon_before_the_bias_correction(backend):
    b = GraphBuilder()
    model = b.build(b.op("FULLY_CONNECTED", b.input((1, 1)), [[0.0]]))
    stepper = model.stepper(Settings(learning_rate=1, loss="mae", backend=backend))
    stepper.step(np.full((1, 1), 1e-7), np.ones((1, 1)))  # The gradient is as large as epsilon.
    assert_close(constants(model)[1], np.full((1, 1), 0.001**0.5 / (0.001**0.5 + 1)))
