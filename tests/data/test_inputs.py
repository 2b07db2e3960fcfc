"""Arrays are checked against a model's inputs, and normalised on request."""

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder
from tests.support import assert_close, cnn, normal


def test_bool_inputs_and_a_missing_channel_axis():
    b = GraphBuilder()
    x = normal(5, 4, 3) > 0
    assert (
        b.build(b.op("NEG", b.input((1, 4, 3, 1)))).predict(x)[0].tolist()
        == (-1.0 * x[..., None]).tolist()
    )


def test_channels_first_data_is_not_silently_reshaped():
    with pytest.raises(DataError, match=r"\[2,3,12,12\].*\[1,12,12,3\].*NCHW"):
        cnn().predict(normal(2, 3, 12, 12))


def test_an_index_outside_the_lookup_table_is_reported_with_its_row():
    b = GraphBuilder()
    model = b.build(b.op("GATHER", normal(9, 2), b.input((1, 3), np.int32)))
    with pytest.raises(DataError, match=r"row 1 holds 9.* 0 to 8"):
        model.predict(np.array([[0, 1, 2], [3, 9, 4]]))


@pytest.mark.parametrize("shape", [(1, 4, 5, 3), (1, 3, 4, 5)])
def test_mean_and_std_per_channel(shape):
    b = GraphBuilder()
    x = normal(2, *shape[1:])
    mean = np.array([1, 2, 3])
    (y,) = b.build(b.op("NEG", b.input(shape))).predict(Data(x, input_mean=[1, 2, 3], input_std=2))
    assert_close(y, ((mean if shape[-1] == 3 else mean[:, None, None]) - x) / 2)
