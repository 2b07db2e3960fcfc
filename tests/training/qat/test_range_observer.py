"""The quantization ranges of hidden activations, which are updated during training."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings
from onert_train.analysis.layers import iter_layers
from onert_train.graph.activation_ranges import quantized_bounds
from onert_train.training.qat import range_observer
from onert_train.transforms.quantization.requantize import with_quantization_overrides
from tests.number_types import convert_model, graph_of, model_from_graph
from tests.support import Recorder, blobs, dense, mlp, normal
from tests.training.qat.helpers import predict_in_litert


def scale_hidden_ranges(model, factor):
    """Return a quantized model with its hidden activation ranges scaled by `factor`."""
    graph = graph_of(model)
    overrides = {}
    for layer in list(iter_layers(graph))[:-1]:
        quantization = graph.tensors[layer.output].quantization
        scale = quantization.scale.item() * factor
        overrides[layer.output] = scale, quantization.zero_point.item()
    return model_from_graph(with_quantization_overrides(graph, overrides))


def get_hidden_range(model):
    """Return the lowest and highest value that the first layer's output can represent."""
    graph = graph_of(model)
    return quantized_bounds(graph.tensors[next(iter_layers(graph)).output])


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("factor", [1 / 30, 60])
def test_wrong_hidden_range_is_corrected_during_training(dtype, factor, monkeypatch):
    x = normal(400, 6)
    y = np.abs(x) @ normal(6, 2)

    def make_model(range_factor):
        return scale_hidden_ranges(convert_model(mlp((6, 32, 2), None), dtype, x), range_factor)

    def train(model):
        history = model.fit(Data(x, y), Settings(epochs=20, learning_rate=0.01))
        return history, np.mean((predict_in_litert(model, x) - y) ** 2)

    with monkeypatch.context() as patch:
        patch.setattr(range_observer, "_UPDATE_FRACTIONS", ())  # Switches the range updates off.
        _, right_range_loss = train(make_model(1))
        _, wrong_range_loss = train(make_model(factor))
    model = make_model(factor)
    before = get_hidden_range(model)
    inputs = model.inputs
    history, loss = train(model)

    after = get_hidden_range(model)
    assert after.low == before.low == 0
    assert 0.1 < after.high / before.high * factor < 10
    assert wrong_range_loss > right_range_loss
    assert loss - right_range_loss < (wrong_range_loss - right_range_loss) / 3
    assert model.inputs == inputs
    assert history.after.loss == pytest.approx(loss, rel=0.03)


def test_relu6_that_is_folded_into_a_range_is_preserved():
    b = GraphBuilder()
    hidden = dense(b, b.input((1, 6)), 16, activation="RELU6")
    x = normal(200, 6) * 20
    model = convert_model(b.build(dense(b, hidden, 2), format="tflite"), "uint8", x)
    model.fit(Data(x, x[:, :2]), Settings(epochs=5, learning_rate=0.01))
    assert get_hidden_range(model).high == pytest.approx(6, abs=0.01)


def test_run_with_updated_ranges_resumes_to_the_same_bytes(tmp_path):
    x, y = blobs(200)
    initial = scale_hidden_ranges(convert_model(mlp(), "int8", x), 0.1)
    settings = Settings(epochs=5, keep_best=True)
    uninterrupted = initial.copy()
    uninterrupted.fit(Data(x, y), settings)

    settings = replace(settings, checkpoint_dir=str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        initial.copy().fit(Data(x, y), settings, Recorder(stop_after=10))
    resumed = initial.copy()
    resumed.fit(Data(x, y), settings)
    assert resumed.to_bytes() == uninterrupted.to_bytes()


def test_range_shared_by_a_relu_and_a_linear_layer_keeps_its_negative_side():
    b = GraphBuilder()
    inputs = b.input((1, 6))
    branches = dense(b, inputs, 8, 1, activation="RELU"), dense(b, inputs, 8)
    model = b.build(dense(b, b.op("CONCATENATION", *branches, axis=1), 2), format="tflite")
    x = normal(100, 6)
    (y,) = model.predict(x)
    model.fit(Data(x), Settings(quantize="int8", epochs=0))
    assert model.fit(Data(x, y), Settings(epochs=10, learning_rate=0)).after.loss < 0.002
