"""Losses and optimizers against formulas written out here in float64."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, DivergedError, GraphBuilder, Settings
from onert_train.training.recipe import Recipe
from tests.support import (
    assert_close,
    blobs,
    changed,
    cnn,
    constants,
    dense,
    gradient_of,
    make_learner,
    mlp,
    normal,
)

W, B = normal(4, 3), normal(4)


def one_layer(*tail, weights=W):
    b = GraphBuilder()
    x = b.op("FULLY_CONNECTED", b.input((1, 3)), weights, B)
    for kind, *constant in tail:
        x = b.op(kind, x, *constant)
    return b.build(x)


def softmax(z, axis=-1):
    e = np.exp(z - z.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def cross_entropy(z, t, axis=-1):
    z = z.astype(np.float64) - z.max(axis, keepdims=True)
    return -(t * (z - np.log(np.exp(z).sum(axis, keepdims=True)))).sum(axis)


def numeric_gradient(loss, weights):
    steps = 1e-6 * np.eye(weights.size).reshape(-1, *weights.shape)
    return np.reshape(
        [(loss(weights + s) - loss(weights - s)) / 2e-6 for s in steps], weights.shape
    )


FORMULAS = {
    "cce": cross_entropy,
    "bce": lambda z, t: (np.logaddexp(0, z) - z * t).mean(-1),
    "mse": lambda y, t: ((y - t) ** 2).mean(-1),
    "mae": lambda y, t: np.abs(y - t).mean(-1),
    "huber": lambda y, t: np.where(np.abs(y - t) < 1, (y - t) ** 2 / 2, np.abs(y - t) - 0.5).mean(
        -1
    ),
}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("loss", FORMULAS)
def test_one_sgd_step(loss, batch, reduction, backend):
    x, t = normal(batch, 3, seed=1), softmax(normal(batch, 4))
    model = one_layer(*{"cce": [["SOFTMAX"]], "bce": [["LOGISTIC"]]}.get(loss, []))
    stepper = model.stepper(
        Settings(
            optimizer="sgd", learning_rate=0.5, loss=loss, reduction=reduction, backend=backend
        )
    )
    assert_close(stepper.step(x, t), FORMULAS[loss](x @ W.T + B, t).mean())
    gradient = numeric_gradient(lambda w: getattr(FORMULAS[loss](x @ w.T + B, t), reduction)(), W)
    assert_close(constants(model)[1], W - 0.5 * gradient)


@pytest.mark.parametrize(
    "tail", [[], [["SOFTMAX"]], [["SOFTMAX"], ["RESHAPE", [1, 4, 1, 1]]], [["LOG_SOFTMAX"]]]
)
def test_cross_entropy_comes_from_logits_however_the_model_ends(tail):
    weights, x = (
        100 * np.float32([[-1, 1, 1], [1, -1, -1], [1, 1, 1], [1, 1, -1]]),
        np.eye(3, dtype=np.float32),
    )
    t = np.float32([[0.7, 0, 0, 0], [0, 0, 1, 0], [0, 0.5, 0, 0.5]])
    model, expected = one_layer(*tail, weights=weights), cross_entropy(x @ weights.T + B, t).mean()
    assert expected > 50
    assert_close(model.evaluate(Data(x, t), Settings(loss="cce")).loss, expected)
    gradient, loss = gradient_of(make_learner(model, x, t, loss="cce"))
    assert_close(loss / 3, expected)
    assert_close(
        gradient[1], numeric_gradient(lambda w: cross_entropy(x @ w.T + B, t).mean(), weights)
    )


@pytest.mark.parametrize("layout", ["beta", "channels first", "bare channels first"])
def test_cross_entropy_per_pixel(layout):
    b, beta = GraphBuilder(), 2.0 if layout == "beta" else 1.0
    y = b.op("CONV_2D", b.input((1, 2, 5, 3)), W.reshape(4, 1, 1, 3), B)
    y = y if layout.startswith("bare") else b.op("SOFTMAX", y, beta=beta)
    model = b.build(y if layout == "beta" else b.op("TRANSPOSE", y, [0, 3, 1, 2]))
    x, labels = normal(3, 2, 5, 3), np.arange(30).reshape(3, 2, 5) % 4

    def loss(w):
        return cross_entropy(beta * (x @ w.T + B), np.eye(4)[labels]).mean()

    gradient, total = gradient_of(make_learner(model, x, labels))
    assert_close(total / 3, loss(W))
    assert_close(gradient[1], numeric_gradient(loss, W).reshape(4, 1, 1, 3))


def test_probabilities_without_logits_of_their_own_are_not_squashed_twice():
    b = GraphBuilder()
    p = b.op("SOFTMAX", dense(b, b.input((1, 2, 3)), 4, keep_num_dims=True))
    model, x, labels = b.build(b.op("MEAN", p, [1])), normal(5, 2, 3), np.arange(5) % 4
    assert_close(
        model.evaluate(Data(x, labels)).loss, -np.log(model.predict(x)[0][range(5), labels]).mean()
    )


def test_smoothing_and_class_weights():
    x, labels, weights = normal(5, 3), np.array([0, 0, 0, 1, 3]), np.array([1, 2, 3, 4])
    losses = cross_entropy(x @ W.T + B, 0.8 * np.eye(4)[labels] + 0.05)
    for given, used in (weights.tolist(), weights), ("balanced", 5 / 3 / np.array([3, 1, 1, 1])):
        stepper = one_layer().stepper(Settings(label_smoothing=0.2, class_weights=given))
        assert_close(stepper.step(x, labels), (losses * used[labels]).mean())


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd", "momentum": 0.9},
        {"optimizer": "sgd", "weight_decay": 0.1, "clip_norm": 0.5},
        {"optimizer": "adam"},
        {"optimizer": "adamw"},
        {"optimizer": "adamw", "weight_decay": 0.3, "beta1": 0.5, "beta2": 0.9, "epsilon": 0.01},
    ],
)
def test_optimizers_have_keras_form(settings, backend):
    s, model = Settings(learning_rate=0.1, backend=backend, **settings), one_layer()
    x, t, stepper = np.c_[normal(5, 3), np.ones(5)], normal(5, 4), model.stepper(s)
    w, m, v = np.c_[W, B].astype(np.float64), 0, 0
    for k in range(1, 5):
        stepper.step(x[:, :3], t)
        g = (x @ w.T - t).T @ x / 10
        g *= min(1, (s.clip_norm or np.inf) / np.linalg.norm(g))
        w -= 0.1 * (s.weight_decay or 0.004 * (s.optimizer == "adamw")) * w
        if s.optimizer == "sgd":
            m = s.momentum * m - 0.1 * g
            w += m
        else:
            m, v = s.beta1 * m + (1 - s.beta1) * g, s.beta2 * v + (1 - s.beta2) * g * g
            w -= 0.1 * np.sqrt(1 - s.beta2**k) / (1 - s.beta1**k) * m / (np.sqrt(v) + s.epsilon)
    assert_close(constants(model), {1: w[:, :3], 2: w[:, 3]})


def test_adam_adds_epsilon_to_the_uncorrected_root(backend):
    b = GraphBuilder()
    model = b.build(b.op("FULLY_CONNECTED", b.input((1, 1)), [[0.0]]))
    model.stepper(Settings(learning_rate=1, loss="mae", backend=backend)).step(
        np.full((1, 1), 1e-7), np.ones((1, 1))
    )
    assert_close(constants(model)[1], np.full((1, 1), 0.001**0.5 / (0.001**0.5 + 1)))


def test_schedules():
    def rates(**settings):
        recipe = Recipe.plain(Settings(learning_rate=1, **settings))
        return [recipe.rate_at(step, 6) for step in range(6)]

    assert rates() == [1] * 6
    assert rates(warmup=2, schedule="linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert_close(rates(schedule="cosine"), np.cos(np.arange(6) * np.pi / 12) ** 2)


@pytest.mark.parametrize("batch", [1, 3, 4, 8])
def test_every_sample_counts_once_at_any_batch_size(batch):
    x = normal(4, 3, seed=5)
    labels = (x @ W.T + B).argmax(1)
    labels[3] = (labels[3] + 1) % 4
    (epoch,) = (
        one_layer()
        .fit(Data(x, labels), Settings(epochs=1, batch_size=batch, learning_rate=0))
        .epochs
    )
    assert epoch.accuracy == 0.75
    assert_close(epoch.loss, cross_entropy(x @ W.T + B, np.eye(4)[labels]).mean())


@pytest.mark.parametrize("batch", [1, 3, 7])
def test_a_file_with_a_fixed_batch_is_filled_up_with_samples_of_no_weight(batch):
    def trained(file_batch):
        b = GraphBuilder()
        model = b.build(dense(b, b.op("RESHAPE", b.input((file_batch, 2, 3)), [file_batch, 6]), 3))
        model.fit(
            Data(*blobs(10, (2, 3))), Settings(batch_size=batch, optimizer="sgd", learning_rate=0.1)
        )
        return model.predict(normal(7, 2, 3))[0]

    assert_close(trained(5), trained(1))


def test_several_outputs_add_their_losses_and_those_without_a_target_are_left_out():
    b = GraphBuilder()
    h = dense(b, b.input((1, 6)), 4)
    model = b.build(b.op("SOFTMAX", dense(b, h, 3), name="kind"), dense(b, h, 2, name="size"))
    (x, labels), sizes = blobs(), normal(60, 2)
    parts = [
        model.evaluate(Data(x, targets)).loss for targets in ({"kind": labels}, {"size": sizes})
    ]
    assert_close(model.evaluate(Data(x, [labels, sizes])).loss, sum(parts))
    before = constants(model)
    model.fit(Data(x, {"size": sizes}), Settings(learning_rate=0.1))
    assert changed(before, model) == [1, 2, 8, 9]


@pytest.mark.parametrize(
    ("ending", "targets", "loss"),
    [
        ("SOFTMAX", np.arange(6) % 3, "cce"),
        (None, np.arange(6) % 3, "cce"),
        (None, np.eye(3)[np.arange(6) % 3], "cce"),
        (None, normal(6, 3), "mse"),
        (None, normal(6, 3) > 0, "bce"),
        ("LOGISTIC", softmax(normal(6, 3)), "bce"),
        ("LOGISTIC", normal(6, 3), "mse"),
        ("TANH", normal(6, 3), "mse"),
    ],
)
def test_the_default_loss(ending, targets, loss):
    assert mlp(ending=ending).evaluate(Data(normal(6, 6), targets)).outputs[0].loss_name == loss


def test_a_seed_and_a_thread_count_give_the_same_bytes(backend):
    def trained(**settings):
        model = cnn(48)
        history = model.fit(
            Data(*blobs(21, (48, 48, 3))),
            Settings(
                epochs=2,
                batch_size=16,
                learning_rate=0.01,
                optimizer="sgd",
                backend=backend,
                **settings,
            ),
        )
        return model, history

    (first, history), (again, _), (single, _) = (
        trained(threads=3),
        trained(threads=3),
        trained(threads=1),
    )
    assert history.info.workers == 3
    assert first.to_bytes() == again.to_bytes() != trained(threads=3, seed=1)[0].to_bytes()
    assert_close(constants(first), constants(single))


@pytest.mark.parametrize(
    ("kind", "where"), [("LOG", "forward pass of @2_Log"), ("SQRT", "backward pass of @2_Sqrt")]
)
def test_a_number_that_is_not_finite_stops_the_run_and_changes_nothing(kind, where, backend):
    b = GraphBuilder()
    x = b.op("FULLY_CONNECTED", b.input((1, 3)), W)
    model, x = b.build(b.op(kind, b.op("ABS", x))), normal(6, 3)
    x[4] = 0
    settings = Settings(batch_size=2, shuffle=False, learning_rate=0.01, backend=backend)
    good = b.build(4)
    good.fit(Data(x[:4], np.full((4, 4), 0.5)), replace(settings, epochs=1))
    with pytest.raises(DivergedError, match=f"step 3 .* {where}, on the input array 0, row 4"):
        model.fit(Data(x, np.full((6, 4), 0.5)), settings)
    assert model.to_bytes() == good.to_bytes()
