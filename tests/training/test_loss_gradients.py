"""The loss and its gradient in a training step, compared with float64 formulas."""

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings
from tests.support import (
    assert_close,
    blobs,
    changed,
    constants,
    dense,
    gradient_of,
    make_trainer,
    normal,
)
from tests.training.formulas import (
    BIAS,
    WEIGHTS,
    build_dense_layer,
    cross_entropy,
    numeric_gradient,
    softmax,
)


def huber(outputs, targets):
    error = np.abs(outputs - targets)
    return np.where(error < 1, error**2 / 2, error - 0.5).mean(-1)


LOSS_FORMULAS = {
    "cce": cross_entropy,
    "bce": lambda logits, targets: (np.logaddexp(0, logits) - logits * targets).mean(-1),
    "mse": lambda outputs, targets: ((outputs - targets) ** 2).mean(-1),
    "mae": lambda outputs, targets: np.abs(outputs - targets).mean(-1),
    "huber": huber,
}
OUTPUT_ACTIVATIONS = {"cce": [["SOFTMAX"]], "bce": [["LOGISTIC"]]}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("loss", LOSS_FORMULAS)
def test_one_sgd_step_follows_the_gradient_of_the_formula(loss, batch_size, reduction, backend):
    x = normal(batch_size, 3, seed=1)
    targets = softmax(normal(batch_size, 4))
    model = build_dense_layer(*OUTPUT_ACTIVATIONS.get(loss, []))
    settings = Settings(
        optimizer="sgd", learning_rate=0.5, loss=loss, reduction=reduction, backend=backend
    )

    def sample_losses(weights):
        return LOSS_FORMULAS[loss](x @ weights.T + BIAS, targets)

    assert_close(model.stepper(settings).step(x, targets), sample_losses(WEIGHTS).mean())
    reduce = np.mean if reduction == "mean" else np.sum
    gradient = numeric_gradient(lambda weights: reduce(sample_losses(weights)), WEIGHTS)
    assert_close(constants(model)[1], WEIGHTS - 0.5 * gradient)


@pytest.mark.parametrize(
    "following_ops",
    [[], [["SOFTMAX"]], [["SOFTMAX"], ["RESHAPE", [1, 4, 1, 1]]], [["LOG_SOFTMAX"]]],
)
def test_cross_entropy_is_computed_from_the_logits_whatever_follows_them(following_ops):
    weights = 100 * np.float32([[-1, 1, 1], [1, -1, -1], [1, 1, 1], [1, 1, -1]])
    x = np.eye(3, dtype=np.float32)
    targets = np.float32([[0.7, 0, 0, 0], [0, 0, 1, 0], [0, 0.5, 0, 0.5]])
    model = build_dense_layer(*following_ops, weights=weights)

    def mean_loss(weights):
        return cross_entropy(x @ weights.T + BIAS, targets).mean()

    expected = mean_loss(weights)
    assert expected > 50  # The probabilities underflow.
    assert_close(model.evaluate(Data(x, targets), Settings(loss="cce")).loss, expected)
    gradients, loss_sum = gradient_of(make_trainer(model, x, targets, loss="cce"))
    assert_close(loss_sum / 3, expected)
    assert_close(gradients[1], numeric_gradient(mean_loss, weights))


@pytest.mark.parametrize(
    ("softmax_beta", "channels_first"), [(2.0, False), (1.0, True), (None, True)]
)
def test_cross_entropy_per_pixel(softmax_beta, channels_first):
    b = GraphBuilder()
    y = b.op("CONV_2D", b.input((1, 2, 5, 3)), WEIGHTS.reshape(4, 1, 1, 3), BIAS)
    if softmax_beta:
        y = b.op("SOFTMAX", y, beta=softmax_beta)
    if channels_first:
        y = b.op("TRANSPOSE", y, [0, 3, 1, 2])
    x = normal(3, 2, 5, 3)
    labels = np.arange(30).reshape(3, 2, 5) % 4

    def mean_loss(weights):
        logits = (softmax_beta or 1.0) * (x @ weights.T + BIAS)
        return cross_entropy(logits, np.eye(4)[labels]).mean()

    gradients, loss_sum = gradient_of(make_trainer(b.build(y), x, labels))
    assert_close(loss_sum / 3, mean_loss(WEIGHTS))
    assert_close(gradients[1], numeric_gradient(mean_loss, WEIGHTS).reshape(4, 1, 1, 3))


def test_averaged_probabilities_get_no_second_softmax():
    b = GraphBuilder()
    probabilities = b.op("SOFTMAX", dense(b, b.input((1, 2, 3)), 4, keep_num_dims=True))
    model = b.build(b.op("MEAN", probabilities, [1]))
    x = normal(5, 2, 3)
    labels = np.arange(5) % 4
    expected = -np.log(model.predict(x)[0][range(5), labels]).mean()
    assert_close(model.evaluate(Data(x, labels)).loss, expected)


def test_label_smoothing_and_class_weights():
    x = normal(5, 3)
    labels = np.array([0, 0, 0, 1, 3])
    losses = cross_entropy(x @ WEIGHTS.T + BIAS, 0.8 * np.eye(4)[labels] + 0.05)
    explicit = np.array([1, 2, 3, 4])
    balanced = 5 / 3 / np.array([3, 1, 1, 1])
    for setting, class_weights in (explicit.tolist(), explicit), ("balanced", balanced):
        stepper = build_dense_layer().stepper(Settings(label_smoothing=0.2, class_weights=setting))
        assert_close(stepper.step(x, labels), (losses * class_weights[labels]).mean())


def test_the_losses_of_outputs_are_added_and_an_output_without_a_target_is_skipped():
    b = GraphBuilder()
    hidden = dense(b, b.input((1, 6)), 4)
    model = b.build(
        b.op("SOFTMAX", dense(b, hidden, 3), name="kind"), dense(b, hidden, 2, name="size")
    )
    x, labels = blobs()
    sizes = normal(60, 2)
    kind_loss = model.evaluate(Data(x, {"kind": labels})).loss
    size_loss = model.evaluate(Data(x, {"size": sizes})).loss
    assert_close(model.evaluate(Data(x, [labels, sizes])).loss, kind_loss + size_loss)
    before = constants(model)
    model.fit(Data(x, {"size": sizes}), Settings(learning_rate=0.1))
    assert changed(before, model) == [1, 2, 8, 9]  # The hidden layer and the "size" head.
