"""How sample weights and per-output loss weights enter the total loss."""

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, SettingsError
from tests.support import assert_close, blobs, dense, mlp, normal
from tests.tasks.losses.helpers import measure_loss_and_gradients


def test_sample_weight_equals_repeating_the_sample():
    x, y = blobs(9)
    repeats = np.array([0, 1, 2, 3, 1, 1, 0, 4, 1])
    weighted = Data(x, y, sample_weights=repeats)
    repeated = Data(x.repeat(repeats, 0), y.repeat(repeats))
    assert_close(mlp().evaluate(weighted).accuracy, mlp().evaluate(repeated).accuracy)
    loss, gradients = measure_loss_and_gradients(mlp(), weighted)
    expected_loss, expected_gradients = measure_loss_and_gradients(mlp(), repeated)
    assert_close(loss, expected_loss)
    assert_close(gradients, expected_gradients)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, 1], "has 2"), ([1, -1, 1], "negative"), ([0, 0, 0], "no sample counts")],
)
def test_invalid_sample_weights_are_refused(weights, message):
    with pytest.raises(DataError, match=message):
        mlp().fit(Data(*blobs(3), sample_weights=weights))


def make_two_head_model():
    b = GraphBuilder()
    features = dense(b, b.input((1, 6), name="x"), 8, activation="RELU")
    kind = b.op("SOFTMAX", dense(b, features, 3, 1), name="kind")
    return b.build(kind, dense(b, features, 2, 2, name="box"))


def test_each_output_has_its_own_loss_and_weight():
    x, kinds = blobs(8)
    boxes = normal(8, 2)
    kind_loss, kind_gradients = measure_loss_and_gradients(
        make_two_head_model(), Data(x, {"kind": kinds}), loss="focal"
    )
    box_loss, box_gradients = measure_loss_and_gradients(
        make_two_head_model(), Data(x, {"box": boxes}), loss="huber"
    )

    data = Data(x, {"kind": kinds, "box": boxes})
    settings = {"loss": {"kind": "focal", "box": "huber"}, "loss_weight": {"box": 0.25}}
    loss, gradients = measure_loss_and_gradients(make_two_head_model(), data, **settings)
    assert_close(loss, kind_loss + 0.25 * box_loss)
    expected = [a + 0.25 * b for a, b in zip(kind_gradients, box_gradients, strict=True)]
    assert_close(gradients, expected, 1e-4)

    history = make_two_head_model().fit(data, Settings(**settings, epochs=1, learning_rate=0))
    (epoch,) = history.epochs
    assert_close(dict(epoch.losses), {"kind": kind_loss, "box": box_loss})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": {"boxes": "mse"}}, "its outputs are 'kind', 'box'"),
        ({"loss": ["huber", "bce"]}, "both huber and bce"),
        ({"loss_weight": {"kind": 0, "box": 0}}, "every loss has the weight 0"),
        ({"loss_weight": ["2"]}, "OUTPUT=F"),
    ],
)
def test_invalid_loss_settings_are_refused(settings, message):
    x, kinds = blobs(8)
    with pytest.raises(SettingsError, match=message):
        make_two_head_model().fit(Data(x, [kinds, normal(8, 2)]), Settings(**settings))
