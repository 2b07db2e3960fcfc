"""Static inputs, such as axes and paddings, work alike as constants and as model inputs."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, ModelError, Settings
from tests.support import assert_close, changed, constants, dense, normal

X = normal(4, 2, 3, 3)
CASES = {  # A valid value, its NumPy reference, an invalid value, and the input's name.
    "MEAN": (-1, lambda x: x.mean(-1), 7, "axes"),
    "SUM": ([1, 2], lambda x: x.sum((1, 2)), [1, -5], "axes"),
    "TRANSPOSE": ([0, 1, 3, 2], lambda x: x.swapaxes(2, 3), [0, 1, 1, 2], "perm"),
    "PAD": (
        [[0, 0], [1, 0], [0, 0], [0, 0]],
        lambda x: np.pad(x, [(0, 0), (1, 0), (0, 0), (0, 0)]),
        [[0, 0], [-1, 0], [0, 0], [0, 0]],
        "paddings",
    ),
    "RESHAPE": ([1, -1], lambda x: x.reshape(len(x), 18), [1, 17], "shape"),
    "EXPAND_DIMS": (2, lambda x: x[:, :, None], 5, "axis"),
}


def model_with_static_input(kind, value, dtype, shape):
    b = GraphBuilder()
    x, static_input = b.input((1, 2, 3, 3), name="x"), b.input(np.shape(value), dtype, "setting")
    return b.build(b.op(kind, x, static_input, shape=shape))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("kind", CASES)
def test_one_static_input_value_applies_to_all_samples(kind, dtype):
    valid, expected, _, _ = CASES[kind]
    (y,) = model_with_static_input(kind, valid, dtype, (1,)).predict([X, np.array(valid, dtype)])
    assert_close(y, expected(X))


@pytest.mark.parametrize("kind", CASES)
def test_invalid_values_give_the_same_error_at_load_time_and_run_time(kind):
    _, _, invalid, name = CASES[kind]
    b = GraphBuilder()
    y = b.op(kind, b.input((1, 2, 3, 3)), np.array(invalid, np.int32), shape=(1,))
    with pytest.raises(ModelError) as at_load:
        b.build(y)
    with pytest.raises(DataError) as at_step:
        model_with_static_input(kind, invalid, np.int32, (1,)).predict([X, np.array(invalid)])
    assert str(at_load.value).startswith("@0_")
    assert f"its {name} (input 1) is {invalid}" in str(at_load.value)
    assert str(at_load.value) in str(at_step.value)


def reducing_model():
    b = GraphBuilder()
    x, axis = b.input((1, 3, 3), name="x"), b.input((1,), np.int32, "axis")
    return b.build(dense(b, b.op("SUM", dense(b, x, 3, keep_num_dims=True), axis, shape=(1, 3)), 2))


def test_a_static_input_may_change_between_samples_and_steps():
    x, y, axes = normal(4, 3, 3), normal(4, 2), np.array([1, 2, 2, 1])
    model = reducing_model()
    per_sample = [model.predict([x[i : i + 1], axes[i : i + 1]])[0] for i in range(4)]
    assert_close(model.predict([x, axes])[0], np.concatenate(per_sample))
    assert not np.allclose(per_sample[1], model.predict([x[1:2], axes[:1]])[0])
    stepper = model.stepper(Settings(learning_rate=0))
    for axis in axes[:1], axes[1:2], axes:
        assert_close(stepper.step([x, axis], y), np.mean((model.predict([x, axis])[0] - y) ** 2))


def test_the_command_line_takes_a_static_input_by_name_and_reports_a_missing_one(cli):
    reducing_model().save("m.circle")
    for name, array in {"x": normal(5, 3, 3), "y": normal(5, 2), "axis": np.array([2])}.items():
        np.save(name, array)
    cli("m.circle", "--input", "axis=axis.npy", "--input", "x.npy", "--target", "y.npy")
    assert "Passed" in cli("check", "m.circle", "--input", "axis=axis.npy").out
    assert "--input axis=FILE" in cli("m.circle", status=1).err


def test_one_hot_and_slice_take_their_numbers_from_inputs():
    b = GraphBuilder()
    inputs = [
        b.input((1,), np.int32),
        b.input((), np.int32),
        b.input(()),
        b.input(()),
        b.input((2,), np.int64),
    ]
    one_hot = b.op("ONE_HOT", *inputs[:4], axis=-1, shape=(1, 1))
    model = b.build(b.op("SLICE", one_hot, inputs[4], np.array([1, -1]), shape=(1, 1)))
    (y,) = model.predict(
        [np.array([1, 3]), np.array(4), np.array(0.5), np.array(-2.0), np.array([0, 1])]
    )
    assert y.tolist() == [[0.5, -2, -2], [-2, -2, 0.5]]


def test_shape_arithmetic_is_folded_away():
    b = GraphBuilder()
    x = dense(b, b.input((1, 2, 3)), 4, keep_num_dims=True)
    batch = b.op("STRIDED_SLICE", b.op("SHAPE", x), [0], [1], [1], shrink_axis_mask=1)
    flat = b.op(
        "RESHAPE", x, b.op("PACK", batch, np.array(8, np.int32), values_count=2), shape=(1, 8)
    )
    model = b.build(flat)
    before = constants(model)
    history = model.fit(
        Data(normal(40, 2, 3), normal(40, 8)), Settings(learning_rate=0.1, threads=1, profile=True)
    )
    assert history.info.micro_batch == 32
    assert [entry.label for entry in history.profile] == [
        "@0_FullyConnected",
        "MeanSquaredErrorLoss",
        "optimizer",
    ]
    assert changed(before, model) == [1, 2]


def test_dynamic_sizes_come_from_the_data():
    b = GraphBuilder()
    x = b.input((1, 1, 1, 2))
    b._tensors[x] = replace(b._tensors[x], signature=(-1, -1, -1, 2))
    y = b.op("CONV_2D", x, np.ones((1, 3, 3, 2)), np.zeros(1), padding="VALID", shape=(1, 1, 1, 1))
    assert (
        b.build(y).predict(np.ones((2, 5, 4, 2)))[0].tolist() == np.full((2, 3, 2, 1), 18).tolist()
    )
