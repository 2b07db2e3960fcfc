"""Quantization-aware training of the weight formats that ONE's `one-quantize` writes."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, Settings, load
from onert_train.analysis.layers import iter_layers
from onert_train.graph.storage import real_values, with_values
from tests.number_types import convert_model, graph_of, make_quantization, model_from_graph
from tests.training.qat.helpers import X, Y, get_layer_types


def make_per_channel_quantization(weights, axis, dtype):
    """Return the scales and the quantization: asymmetric for uint8, and symmetric for int16."""
    filters = np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)
    low, high = filters.min(1, initial=0), filters.max(1, initial=0)
    if dtype == "uint8":
        scales = (high - low) / 255
        zero_points = np.rint(-low / scales)
    else:
        scales = np.maximum(-low, high) / 32767
        zero_points = np.zeros_like(scales)
    return scales, make_quantization(scales, zero_points, axis)


def quantize_like_one_quantize(float_model, dtype):
    """Return a circle model whose activations and per-channel weights both have `dtype`."""
    float_graph = graph_of(float_model)
    graph = graph_of(convert_model(float_model, dtype, X, "circle"))
    edits = {}
    for layer, float_layer in zip(iter_layers(graph), iter_layers(float_graph), strict=True):
        weights = real_values(float_graph.tensors[float_layer.weights])
        axis = 3 if layer.operation.kind == "DEPTHWISE_CONV_2D" else 0
        scales, quantization = make_per_channel_quantization(weights, axis, dtype)
        empty = replace(graph.tensors[layer.weights], data=None, dtype=np.dtype(dtype))
        edits[layer.weights] = with_values(empty, weights, quantization)

        bias = real_values(float_graph.tensors[float_layer.bias])
        input_scale = graph.tensors[layer.input].quantization.scale
        bias_quantization = make_quantization(scales * input_scale)
        edits[layer.bias] = with_values(graph.tensors[layer.bias], bias, bias_quantization)
    return model_from_graph(graph.with_edits(edits), "circle")


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_one_quantize_formats_train_and_are_preserved(dtype, float_path):
    model = quantize_like_one_quantize(load(float_path), dtype)
    assert model.evaluate(Data(X), Settings(teacher=float_path)).metrics["agreement"] > 0.97

    relabelled = Data(X, (Y + 1) % 3)
    history = model.fit(relabelled, Settings(epochs=30, learning_rate=0.01))
    written = load(model.to_bytes())
    assert written.evaluate(relabelled).accuracy == history.final.accuracy > 0.9
    assert get_layer_types(written) == {(dtype, dtype)}
    graph = graph_of(written)
    for layer in iter_layers(graph):
        inputs, weights, bias = (
            graph.tensors[i].quantization for i in (layer.input, layer.weights, layer.bias)
        )
        np.testing.assert_allclose(bias.scale, inputs.scale * weights.scale, rtol=1e-6)
        assert weights.zero_point.any() == (dtype == "uint8")
