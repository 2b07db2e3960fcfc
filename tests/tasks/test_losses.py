"""Losses against their definitions, written out plainly in float64."""

import tracemalloc

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, SettingsError
from tests.support import Recorder, assert_close, blobs, cnn, constants, dense, mlp, normal
from tests.training.test_numbers import numeric_gradient

W, X = normal(4, 3).astype(np.float64), normal(5, 6, 3)
LABELS = np.random.default_rng(0).integers(4, size=(5, 6))
SHARES = np.random.default_rng(1).dirichlet(np.ones(4), (5, 6)).astype(np.float32)
MASKS = normal(5, 6, 4, seed=2) > 0


def softmax(z):
    return np.exp(z) / np.exp(z).sum(axis=-1, keepdims=True)


def logistic(z):
    return 1 / (1 + np.exp(-z))


def dice(p, t, axes):
    return np.mean(1 - (2 * (p * t).sum(axes) + 1) / ((p + t).sum(axes) + 1))


def binary_focal(p, t):
    right = np.where(t, p, 1 - p)
    return np.mean(-((1 - right) ** 2) * np.log(right))


def cosine(y, t):
    lengths = np.linalg.norm(y, axis=-1) * np.linalg.norm(t, axis=-1)
    return np.mean(1 - (y * t).sum(-1) / lengths)


def focal(p, t):
    return np.mean(-(t * (1 - p) ** 2 * np.log(p)).sum(-1))


def binary_kl(p, t):
    return np.mean(t * np.log(t / p) + (1 - t) * np.log((1 - t) / (1 - p)))


CASES = [
    ("focal", "SOFTMAX", LABELS, focal),
    ("focal", "SOFTMAX", SHARES, focal),
    ("focal", "LOGISTIC", MASKS, binary_focal),
    ("dice", "SOFTMAX", LABELS, lambda p, t: dice(p, t, 1)),
    ("dice", "LOGISTIC", MASKS, lambda p, t: dice(p, t, (1, 2))),
    ("kl", "SOFTMAX", SHARES, lambda p, t: np.mean((t * np.log(t / p)).sum(-1))),
    ("kl", "SOFTMAX", LABELS, lambda p, t: np.mean(-(t * np.log(p)).sum(-1))),
    ("kl", "LOGISTIC", SHARES, binary_kl),
    ("cosine", None, normal(5, 6, 4), cosine),
]


def per_position(ending):
    b = GraphBuilder()
    y = b.op("FULLY_CONNECTED", b.input((1, 6, 3)), W, None, keep_num_dims=True)
    return b.build(b.op(ending, y) if ending else y)


def one_step(model, data, **settings):
    """The loss, and the gradient as a step of plain SGD shows it."""
    before = model.weights()
    plain = {"optimizer": "sgd", "learning_rate": 1, "epochs": 1, "batch_size": 64}
    (epoch,) = model.fit(data, Settings(**plain | settings)).epochs
    return epoch.loss, [before[name] - after for name, after in model.weights().items()]


@pytest.mark.parametrize(("loss", "ending", "targets", "definition"), CASES)
def test_a_loss_and_its_gradient_follow_the_definition(loss, ending, targets, definition):
    squash = {"SOFTMAX": softmax, "LOGISTIC": logistic, None: np.array}[ending]
    t = np.eye(4)[targets] if targets is LABELS else targets.astype(np.float64)

    def expected(w):
        return definition(squash(X @ w.T), t)

    found = one_step(per_position(ending), Data(X, targets), loss=loss)
    assert_close(found[0], expected(W))
    assert_close(found[1], [numeric_gradient(expected, W)])


@pytest.mark.parametrize("ignored", [255, -100, 2])
def test_ignored_positions_count_for_nothing_and_the_others_alike(ignored):
    labels = np.where(normal(5, 6) > 0.3, ignored, LABELS)
    kept = labels != ignored

    def expected(w):
        return -np.log(softmax(X[kept] @ w.T)[np.arange(kept.sum()), labels[kept]]).mean()

    model, data = per_position("SOFTMAX"), Data(X, labels)
    figures = model.evaluate(data, Settings(ignore_label=ignored, batch_size=2))
    assert_close(figures.accuracy, np.mean((X[kept] @ W.T).argmax(1) == labels[kept]))
    assert figures.outputs[0].confusion.sum() == kept.sum()
    loss, gradient = one_step(model, data, ignore_label=ignored)
    assert_close([loss, figures.loss], [expected(W)] * 2)
    assert_close(gradient, [numeric_gradient(expected, W)])


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_ignoring_a_label_equals_leaving_its_samples_out(threads):
    (x, y), ignoring, without = blobs(48, (32, 32, 3)), cnn(32), cnn(32)
    common = {"learning_rate": 0.01, "epochs": 2, "batch_size": 12, "threads": threads}
    history = ignoring.fit(Data(x, y), Settings(ignore_label=1, **common))
    without.fit(Data(x[y != 1], y[y != 1]), Settings(**common))
    assert history.info.settings.threads == threads
    assert ignoring.to_bytes() == without.to_bytes()


def test_a_sample_weight_counts_as_that_many_copies():
    (x, y), copies = blobs(9), np.array([0, 1, 2, 3, 1, 1, 0, 4, 1])
    weighted, repeated = (
        Data(x, y, sample_weights=copies),
        Data(x.repeat(copies, 0), y.repeat(copies)),
    )
    assert_close(mlp().evaluate(weighted).accuracy, mlp().evaluate(repeated).accuracy)
    for ours, theirs in zip(one_step(mlp(), weighted), one_step(mlp(), repeated), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, 1], "has 2"), ([1, -1, 1], "negative"), ([0, 0, 0], "no sample counts")],
)
def test_unusable_sample_weights_are_refused(weights, message):
    with pytest.raises(DataError, match=message):
        mlp().fit(Data(*blobs(3), sample_weights=weights))


def two_heads():
    b = GraphBuilder()
    h = dense(b, b.input((1, 6), name="x"), 8, activation="RELU")
    return b.build(b.op("SOFTMAX", dense(b, h, 3, 1), name="kind"), dense(b, h, 2, 2, name="box"))


def test_each_output_has_its_own_loss_and_weight():
    (x, kinds), boxes, losses = blobs(8), normal(8, 2), {"kind": "focal", "box": "huber"}
    targets = {"kind": kinds, "box": boxes}
    alone = {
        name: one_step(two_heads(), Data(x, {name: targets[name]}), loss=losses[name])
        for name in losses
    }
    both = {"loss": losses, "loss_weight": {"box": 0.25}}
    loss, gradients = one_step(two_heads(), Data(x, targets), **both)
    assert_close(loss, alone["kind"][0] + 0.25 * alone["box"][0])
    assert_close(
        gradients, [a + b / 4 for a, b in zip(alone["kind"][1], alone["box"][1], strict=True)], 1e-4
    )
    (epoch,) = two_heads().fit(Data(x, targets), Settings(**both, epochs=1, learning_rate=0)).epochs
    assert_close(dict(epoch.losses), {name: alone[name][0] for name in alone})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": {"boxes": "mse"}}, "its outputs are 'kind', 'box'"),
        ({"loss": ["huber", "bce"]}, "both huber and bce"),
        ({"loss_weight": {"kind": 0, "box": 0}}, "every loss has the weight 0"),
        ({"loss_weight": ["2"]}, "OUTPUT=F"),
    ],
)
def test_losses_that_make_no_sense_are_refused(settings, message):
    x, kinds = blobs(8)
    with pytest.raises(SettingsError, match=message):
        two_heads().fit(Data(x, [kinds, normal(8, 2)]), Settings(**settings))


def test_fifty_thousand_classes_need_no_one_hot_rows():
    b = GraphBuilder()
    model = b.build(dense(b, b.input((1, 128, 2)), 50_000, keep_num_dims=True))
    labels = np.random.default_rng(0).integers(50_000, size=(4, 128))
    settings = Settings(epochs=1, learning_rate=0.01, threads=1, label_smoothing=0.1)
    tracemalloc.start()
    model.fit(Data(normal(4, 128, 2), labels), settings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * 4 * 128 * 50_000  # One sample's logits and their gradient.


def test_a_confusion_matrix_of_many_classes_is_never_copied_whole():
    b = GraphBuilder()
    model = b.build(dense(b, b.input((1, 2)), 2000))
    tracemalloc.start()
    (figures,) = model.evaluate(Data(normal(4, 2), np.array([0, 7, 7, 1999]))).outputs
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert figures.confusion.sum(axis=1)[[0, 7, 1999]].tolist() == [1, 2, 1]
    assert peak < 2 * 2000**2


def squared_error(outputs, targets):
    error = (outputs[0] - targets[0]).reshape(len(outputs[0]), -1)
    return (error**2).mean(axis=1), [(2 * error / error.shape[1]).reshape(outputs[0].shape)]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_users_squared_error_equals_mse(threads):
    data, own, built_in = Data(normal(20, 32, 32, 3), normal(20, 3)), cnn(32), cnn(32)
    common = {"learning_rate": 0.1, "optimizer": "sgd", "batch_size": 12, "threads": threads}
    ours = own.fit(data, Settings(loss=squared_error, **common)).epochs
    theirs = built_in.fit(data, Settings(loss="mse", **common)).epochs
    assert_close([e.loss for e in ours], [e.loss for e in theirs])
    assert_close(constants(own), constants(built_in))


def test_check_verifies_a_users_gradient():
    def doubled(outputs, targets):
        losses, (gradient,) = squared_error(outputs, targets)
        return losses, [2 * gradient]

    data = Data(normal(4, 6), normal(4, 3))
    assert mlp().check(data, Settings(loss=squared_error)) < 1e-6
    with pytest.raises(SettingsError, match="do not match finite differences"):
        mlp().check(data, Settings(loss=doubled))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda y: y.sum(axis=1), "must return each sample's loss and a list"),
        (lambda y: (y.sum(), [y]), "returned its losses as float32"),
        (lambda y: (y.sum(axis=1), [y[:, 0]]), "returned its gradient 0"),
    ],
)
def test_a_function_with_a_wrong_result_is_named(result, message):
    settings = Settings(loss=lambda outputs, targets: result(outputs[0]), learning_rate=0.1)
    with pytest.raises(SettingsError, match=message):
        mlp().fit(Data(normal(4, 6), normal(4, 3)), settings, Recorder())
