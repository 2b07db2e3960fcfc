"""Tests of adding biases to layers that have none."""

import pytest

from onert_train import Data, GraphBuilder, Settings, SettingsError
from tests.builders.reference_runtimes import (
    open_onert_session,
    predict_with_litert,
    predict_with_micro,
)
from tests.number_types import convert_model
from tests.support import (
    Recorder,
    assert_close,
    blobs,
    normal,
    run_litert,
)
from tests.transforms.helpers import train_and_list_changes


@pytest.mark.parametrize("omitted", [(), (None,)])
def test_add_bias_restores_a_dropped_bias(omitted):
    b = GraphBuilder()
    y = b.op("FULLY_CONNECTED", b.input((1, 6)), normal(3, 6), *omitted)
    model = b.build(y, format="tflite")
    data = blobs()
    assert train_and_list_changes(model, data) == [1]
    assert train_and_list_changes(model, data, add_bias=True, train_bias_only=True) == [3]
    assert_close(model.predict(data[0])[0], run_litert(model.to_bytes(), data[:1])[0][:, 0])


def upsampler(format, kind="float32", activation="NONE"):
    """Return a model with one transposed convolution that has no bias."""
    b = GraphBuilder()
    options = {"stride_h": 2, "stride_w": 2, "activation": activation}
    sizes = b.constant([1, 4, 4, 3])
    weights = b.constant(normal(3, 2, 2, 2))
    y = b.op("TRANSPOSE_CONV", sizes, weights, b.input((1, 2, 2, 2)), **options)
    return convert_model(b.build(y), kind, normal(4, 2, 2, 2), format)


def train_added_bias(model, path):
    """Add and train a bias, save the model, and return its inputs, outputs and messages."""
    x = normal(4, 2, 2, 2)
    recorder = Recorder()
    (before,) = model.predict(x)
    settings = Settings(
        epochs=5, learning_rate=0.05, add_bias=True, train_bias_only=True, loss="mse"
    )
    model.fit(Data(x, before + 1), settings, recorder)
    model.save(path)
    assert (model.predict(x)[0] - before).mean() > 0.05
    return x, model.predict(x)[0], recorder


def test_every_runtime_loads_a_tflite_file_with_an_added_bias(tmp_path):
    x, y, _ = train_added_bias(upsampler("tflite"), path := tmp_path / "m.tflite")
    assert open_onert_session(path).output_size() == 1
    for runtime in predict_with_litert, predict_with_micro:
        assert_close(runtime(path, x), y)


def test_an_integer_transposed_convolution_gets_no_bias_that_onert_would_refuse(tmp_path):
    with pytest.raises(SettingsError, match="nothing would train"):
        train_added_bias(upsampler("tflite", "int8"), tmp_path / "m.tflite")


@pytest.mark.parametrize("activation", ["NONE", "RELU"])
def test_onert_loads_a_circle_file_with_an_added_bias(activation, tmp_path):
    """onert's CPU backend has no kernel for the operator, so LiteRT checks the outputs."""
    model = upsampler("circle", activation=activation)
    path = tmp_path / "m.circle"
    x, y, _ = train_added_bias(model, path)
    assert open_onert_session(path).output_size() == 1
    path.write_bytes(path.read_bytes().replace(b"CIR0", b"TFL3", 1))
    assert_close(predict_with_litert(path, x), y)
