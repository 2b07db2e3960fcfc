"""Where LiteRT runs a file differently from what its fields suggest, the reader follows LiteRT."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Model, Settings, load
from onert_train.graph.ir import Graph, Operation, Tensor
from tests.builders.flatbuffer_edits import edit_flatbuffer
from tests.circle.helpers import tflite
from tests.number_types import (
    convert_model,
    graph_of,
    make_quantization,
    model_from_graph,
    quantize_tensor,
)
from tests.support import Recorder, assert_close, blobs, mlp, normal, run_litert

SHORT_RUN = Settings(epochs=1, learning_rate=0.01, loss="mse")


def assert_matches_litert(model, x, tolerance=1e-5):
    assert_close(model.predict(x)[0], run_litert(model.to_bytes(), [x])[0][:, 0], tolerance)


def build_legacy_hybrid_model(kind, zero_point=0):
    """Return a model whose int8 weights are declared uint8, as in old converters, and an input."""
    shape = (1, 1, 1, 2) if kind == "CONV_2D" else (1, 2)
    b = GraphBuilder()
    weights = np.float32([-1, 0.5]).reshape(shape)
    graph = graph_of(b.build(b.op(kind, b.input(shape), weights, np.zeros(1, np.float32))))
    quantized = np.int8([-100, 50]).view(np.uint8).reshape(shape)
    tensor = Tensor(
        "weights", shape, quantized.dtype, quantized, make_quantization(0.01, zero_point)
    )
    return model_from_graph(graph.with_edits({1: tensor})), np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("kind", "zero_point"), [("FULLY_CONNECTED", 0), ("CONV_2D", 0), ("CONV_2D", 128)]
)
def test_legacy_hybrid_weights_are_signed(kind, zero_point):
    model, x = build_legacy_hybrid_model(kind, zero_point)
    assert model.predict(x)[0].item() == pytest.approx(-0.5)
    assert_matches_litert(model, x)
    model.fit(Data(x, np.float32([[-6]])), replace(SHORT_RUN, epochs=100, learning_rate=0.2))
    assert run_litert(model.to_bytes(), [x])[0].item() == pytest.approx(-6, abs=0.05)


@pytest.mark.parametrize("edit", [lambda model: model.replace_head(3), Model.dequantize])
@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "CONV_2D"])
def test_legacy_hybrid_weights_stay_signed_through_edits(kind, edit):
    model, x = build_legacy_hybrid_model(kind)
    edit(model)
    assert_matches_litert(model, x)
    assert_matches_litert(load(model.to_bytes()), x)


def test_a_legacy_hybrid_embedding_table_is_signed():
    quantized = np.int8([[-100, 50], [3, -4]]).view(np.uint8)
    tensors = (
        Tensor("ids", (1,), np.dtype(np.int32)),
        Tensor("table", (2, 2), quantized.dtype, quantized, make_quantization(0.01)),
        Tensor("rows", (1, 2), np.dtype(np.float32)),
    )
    lookup = Operation(0, "EMBEDDING_LOOKUP", (0, 1), (2,))
    model = model_from_graph(Graph(tensors, (lookup,), (0,), (2,)))
    assert_close(model.predict(np.int32([0]))[0], np.float32([[-1, 0.5]]))
    assert_matches_litert(model, np.int32([0, 1]))


def build_integer_lstm(cell_scale):
    """Return an int8 LSTM of one unit with open gates, whose cell sums the signs of six inputs."""
    b = GraphBuilder()
    x = b.input((1, 6, 1))
    # The gates are in the order input, forget, cell, output.
    input_weights = [b.constant([[weight]]) for weight in (0.01, 0.01, 4.0, 0.01)]
    recurrent_weights = [b.constant([[0.01]]) for _ in range(4)]
    biases = [b.constant([bias]) for bias in (4.0, 4.0, 0.0, 4.0)]
    hidden_state = b.constant([[0.0]])
    cell_state = b.constant([[0.0]])
    no_peepholes = [None] * 3
    no_projection = [None] * 2
    no_layer_norm = [None] * 4
    inputs = [x, *input_weights, *recurrent_weights, *no_peepholes, *biases, *no_projection]
    inputs += [hidden_state, cell_state, *no_layer_norm]
    y = b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, activation="TANH")
    graph = graph_of(b.build(y))

    input_quantization = make_quantization(1 / 127)
    output_quantization = make_quantization(1 / 128)
    edits = {}

    def quantize(index, dtype, quantization, **changes):
        edits[index] = quantize_tensor(
            replace(graph.tensors[index], **changes), dtype, quantization
        )

    quantize(x, np.int8, input_quantization)
    quantize(y, np.int8, output_quantization)
    for weight in input_weights + recurrent_weights:
        quantize(weight, np.int8, make_quantization(graph.tensors[weight].data.max() / 127))
    for bias, weight in zip(biases, input_weights, strict=True):
        scale = edits[weight].quantization.scale * input_quantization.scale
        quantize(bias, np.int32, make_quantization(scale))
    quantize(hidden_state, np.int8, output_quantization, data=None, variable=True)
    quantize(cell_state, np.int16, make_quantization(cell_scale), data=None, variable=True)
    intermediates = [len(graph.tensors) + number for number in range(5)]
    for number, index in enumerate(intermediates):
        edits[index] = Tensor(f"gate{number}", (0,), np.dtype(np.int8), None, output_quantization)

    def add_intermediates(root, subgraph):
        subgraph.operators[0].intermediates = intermediates

    return edit_flatbuffer(model_from_graph(graph.with_edits(edits)), add_intermediates)


@pytest.mark.parametrize(("cell_scale", "last_output"), [(2**-14, -0.017), (2**-12, 0.92)])
def test_the_cell_state_of_an_integer_lstm_saturates(cell_scale, last_output):
    """After four steps up and two down, a cell limited to 2 is back at 0, unlike one up to 8."""
    model = build_integer_lstm(cell_scale)
    x = np.float32([1, 1, 1, 1, -1, -1]).reshape(1, 6, 1)
    assert model.predict(x)[0][0, -1, 0] == pytest.approx(last_output, abs=0.02)
    assert_matches_litert(model, x, 0.02)


def test_an_integer_lstm_still_matches_litert_after_training():
    model = build_integer_lstm(2**-14)
    x = np.sign(normal(16, 6, 1))
    history = model.fit(Data(x, x / 2), replace(SHORT_RUN, epochs=30, learning_rate=0.2))
    assert history.final.loss < history.epochs[0].loss / 4
    assert_matches_litert(model, x, 0.04)


OPS_WITH_FUSED_ACTIVATION = {  # Each with its constant inputs and its options.
    "CONV_2D": ((normal(2, 1, 1, 2), normal(2)), {}),
    "DEPTHWISE_CONV_2D": ((normal(1, 1, 1, 2), normal(2)), {}),
    "ADD": ((normal(2),), {}),
    "MUL": ((normal(2),), {}),
    "MAX_POOL_2D": ((), {"filter_h": 1, "filter_w": 1}),
}


@pytest.mark.parametrize("kind", OPS_WITH_FUSED_ACTIVATION)
def test_a_fused_tanh_that_litert_ignores_is_ignored_with_a_warning(kind):
    op_constants, options = OPS_WITH_FUSED_ACTIVATION[kind]
    b = GraphBuilder()
    y = b.op("CONV_2D", b.input((1, 2, 2, 2)), normal(2, 1, 1, 2), normal(2))
    model = b.build(b.op(kind, y, *op_constants, activation="TANH", **options), format="tflite")
    x = 3 * normal(4, 2, 2, 2)
    recorder = Recorder()
    model.fit(Data(x, x), SHORT_RUN, recorder)
    assert recorder.said("ignore the fused TANH")
    assert np.abs(model.predict(x)[0]).max() > 1
    assert_matches_litert(model, x)


@pytest.mark.parametrize("dequantize", [False, True])
def test_a_fused_tanh_on_a_hybrid_dense_layer_is_applied(dequantize):
    x = np.sign(normal(4, 3))  # LiteRT quantizes the input to 8 bits, which keeps these exact.
    b = GraphBuilder()
    y = b.op("FULLY_CONNECTED", b.input((1, 3)), 2 * normal(2, 3), normal(2), activation="TANH")
    model = convert_model(b.build(y), "hybrid", x)
    expected = run_litert(model.to_bytes(), [x])[0][:, 0]
    if dequantize:
        model.dequantize()
    assert_close(model.predict(x)[0], expected)
    assert_matches_litert(model, x)


@pytest.mark.parametrize("size", [[2, 3], [4, 5], [7, 9], [1, 1], [4, 11]])
def test_nearest_resize_with_both_align_corners_and_half_pixel_centers(size):
    b = GraphBuilder()
    options = {"align_corners": True, "half_pixel_centers": True}
    y = b.op("RESIZE_NEAREST_NEIGHBOR", b.input((1, 4, 5, 2)), size, **options)
    assert_matches_litert(b.build(y, format="tflite"), normal(2, 4, 5, 2))


def remove_last_options(root, subgraph):
    operator = subgraph.operators[-1]
    operator.builtinOptions = None
    operator.builtinOptionsType = tflite.BuiltinOptions.NONE


@pytest.mark.parametrize("kind", ["SOFTMAX", "LOG_SOFTMAX", "LEAKY_RELU", "GELU"])
def test_missing_options_are_read_as_zeros(kind):
    model = edit_flatbuffer(mlp(activation=kind), remove_last_options)
    x, _ = blobs(6)
    assert_matches_litert(model, x)
    recorder = Recorder()
    model.fit(Data(x, normal(6, 3)), replace(SHORT_RUN, allow_worse=True), recorder)
    assert recorder.said("has no beta") == (kind == "SOFTMAX")
