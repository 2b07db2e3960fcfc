"""Loss functions that the user supplies."""

import pytest

from onert_train import Data, Settings, SettingsError
from tests.support import Recorder, assert_close, cnn, constants, mlp, normal


def squared_error(outputs, targets):
    """Return each sample's mean squared error, and its gradient with respect to the output."""
    error = (outputs[0] - targets[0]).reshape(len(outputs[0]), -1)
    return (error**2).mean(axis=1), [(2 * error / error.shape[1]).reshape(outputs[0].shape)]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_custom_squared_error_trains_like_mse(threads):
    data = Data(normal(20, 32, 32, 3), normal(20, 3))
    common = {"learning_rate": 0.1, "optimizer": "sgd", "batch_size": 12, "threads": threads}
    custom, builtin = cnn(32), cnn(32)
    custom_epochs = custom.fit(data, Settings(loss=squared_error, **common)).epochs
    builtin_epochs = builtin.fit(data, Settings(loss="mse", **common)).epochs
    assert_close([epoch.loss for epoch in custom_epochs], [epoch.loss for epoch in builtin_epochs])
    assert_close(constants(custom), constants(builtin))


def test_check_verifies_the_gradient_of_a_custom_loss():
    def loss_with_wrong_gradient(outputs, targets):
        losses, (gradient,) = squared_error(outputs, targets)
        return losses, [2 * gradient]

    data = Data(normal(4, 6), normal(4, 3))
    assert mlp().check(data, Settings(loss=squared_error)) < 1e-6
    with pytest.raises(SettingsError, match="do not match finite differences"):
        mlp().check(data, Settings(loss=loss_with_wrong_gradient))


@pytest.mark.parametrize(
    ("make_result", "message"),
    [
        (lambda y: y.sum(axis=1), "must return each sample's loss and a list"),
        (lambda y: (y.sum(), [y]), "returned its losses as float32"),
        (lambda y: (y.sum(axis=1), [y[:, 0]]), "returned its gradient 0"),
    ],
)
def test_malformed_result_is_reported(make_result, message):
    settings = Settings(loss=lambda outputs, targets: make_result(outputs[0]), learning_rate=0.1)
    with pytest.raises(SettingsError, match=message):
        mlp().fit(Data(normal(4, 6), normal(4, 3)), settings, Recorder())
