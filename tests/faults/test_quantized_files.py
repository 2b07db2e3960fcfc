"""Ranges and types of quantized files follow what was learned. LiteRT runs the results."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings
from tests.faults.number_types import INTEGERS, converted, from_graph, graph_of
from tests.faults.runtimes import in_litert, in_micro
from tests.support import Recorder, assert_close, blobs, dense, mlp, normal, run_litert

LINE = np.linspace(-1, 1, 32, dtype=np.float32)[:, None]
ONE = np.ones((1, 1), np.float32)
FIT = Settings(epochs=60, batch_size=32, learning_rate=0.3, loss="mse")


def line(kind, offset=0, ending=lambda b, y: y, activation="NONE"):
    """`y = x + offset`, calibrated from -1 to 1."""
    b = GraphBuilder()
    y = b.op("FULLY_CONNECTED", b.input((1, 1)), ONE, offset * ONE[0], activation=activation)
    return converted(b.build(ending(b, y)), kind, LINE)


def run(model, x):
    return run_litert(model.to_bytes(), [x])[0].reshape(len(x), -1)


@pytest.mark.parametrize("dequantizes", [False, True])
@pytest.mark.parametrize(
    ("kind", "name"),
    [*product(["int8", "uint8"], ["nothing", "reshape"]), ("int8", "add"), ("int8", "mean")],
)
def test_a_range_from_zero_at_the_end_is_no_relu(kind, name, dequantizes):
    model, recorder = line(kind, 3, ENDINGS[name][0]), Recorder()
    if dequantizes:
        model.dequantize()
    model.fit(Data(LINE, 2 * LINE), replace(FIT, epochs=120), recorder)
    assert_close(run(model, LINE), 2 * LINE, 0.02)
    assert recorder.said("not taken as a ReLU") == (kind == "uint8")


@pytest.mark.parametrize(
    ("name", "offset", "guess"), [("mean", 3, "RELU"), ("nothing", 5, "RELU6")]
)
def test_a_uint8_feature_extractor_keeps_its_clamp_with_a_warning(name, offset, guess):
    model, recorder = line("uint8", offset, ENDINGS[name][0]), Recorder()
    model.dequantize()
    model.fit(Data(LINE, 2 * LINE), FIT, recorder)
    assert recorder.said(f"taken as a {guess} that the converter left out")
    assert run(model, 100 * LINE).min() == 0


@pytest.mark.parametrize("dequantizes", [False, True])
@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_a_stated_relu_stays_one_and_grows_past_six(kind, dequantizes):
    model = line(kind, 5, activation="RELU")
    if dequantizes:
        model.dequantize()
    model.fit(Data(LINE, np.maximum(8 * LINE + 4, 0)), replace(FIT, epochs=120))
    assert_close(run(model, LINE), np.maximum(8 * LINE + 4, 0), 0.02)


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_a_hidden_range_from_zero_keeps_its_clamp_in_float(kind):
    x, model = blobs()[0], converted(mlp(ending=None), kind, blobs()[0])
    graph = graph_of(model)
    model = from_graph(graph.edited({}, [replace(graph.operations[0], options={})]))
    quantized = run(model, x)
    model.dequantize()
    assert_close(run(model, x), quantized, 0.03)


ENDINGS = {  # Each with what it makes of 5x.
    "nothing": (lambda b, y: y, lambda y: y),
    "reshape": (lambda b, y: b.op("RESHAPE", y, [1, 1, 1]), lambda y: y),
    "concatenation": (lambda b, y: b.op("CONCATENATION", y, y, axis=1), lambda y: y[:, [0, 0]]),
    "mean": (lambda b, y: b.op("MEAN", y, [1], keep_dims=True), lambda y: y),
    "sum": (lambda b, y: b.op("SUM", y, [1], keep_dims=True), lambda y: y),
    "add": (lambda b, y: b.op("ADD", y, y), lambda y: 2 * y),
    "mul": (lambda b, y: b.op("MUL", y, [0.5]), lambda y: y / 2),
    "maximum": (lambda b, y: b.op("MAXIMUM", y, [-0.5]), lambda y: np.maximum(y, -0.5)),
    "relu": (lambda b, y: b.op("RELU", y), lambda y: np.maximum(y, 0)),
    "leaky": (lambda b, y: b.op("LEAKY_RELU", y, alpha=0.5), lambda y: np.maximum(y, y / 2)),
    "tanh": (lambda b, y: b.op("TANH", y), np.tanh),
    "logistic": (lambda b, y: b.op("LOGISTIC", y), lambda y: 1 / (1 + np.exp(-y))),
    "frozen layer": (lambda b, y: b.op("FULLY_CONNECTED", y, -ONE, ONE[0]), lambda y: 1 - y),
}


@pytest.mark.parametrize("kind", INTEGERS)
@pytest.mark.parametrize("name", ENDINGS)
def test_every_outgrown_range_grows(name, kind):
    ending, function = ENDINGS[name]
    model, targets = line(kind, 0, ending), function(5 * LINE)
    model.fit(Data(LINE, targets), replace(FIT, train="0", epochs=80))
    assert_close(run(model, LINE), targets, 0.04)


@pytest.mark.parametrize(
    ("ending", "factor", "kind", "runtime"),
    [
        (lambda b, y: b.op("NEG", y), -5, "int8", in_litert),
        (lambda b, y: b.op("NEG", y), -5, "int16", in_litert),
        (lambda b, y: b.op("REDUCE_PROD", y, [1], keep_dims=True), 5, "int16", in_litert),
        (lambda b, y: b.op("CUMSUM", y, b.constant(1)), 5, "int8", in_micro),
        (lambda b, y: b.op("ADD_N", y, y), 10, "int8", in_micro),
    ],
)
def test_it_grows_ahead_of_rare_integer_kernels_too(ending, factor, kind, runtime, tmp_path):
    model = line(kind, 0, ending)
    model.fit(Data(LINE, factor * LINE), replace(FIT, epochs=80))
    model.save(path := tmp_path / "m.tflite")
    assert_close(runtime(path, LINE), factor * LINE, 0.04)


@pytest.mark.parametrize("short_biases", [False, True])
@pytest.mark.parametrize("edit", ["new head", "added bias", "dequantized"])
@pytest.mark.parametrize("layer", ["FULLY_CONNECTED", "CONV_2D"])
def test_new_int16_biases_have_the_layers_type(layer, edit, short_biases, tmp_path):
    b, (x, y) = GraphBuilder(), blobs(12, (1, 1, 6))
    weights = normal(3, 6) if layer == "FULLY_CONNECTED" else normal(3, 1, 1, 6)
    bias = None if edit == "added bias" else normal(3)
    logits = b.op("RESHAPE", b.op(layer, b.input((1, 1, 1, 6)), weights, bias), [1, 3])
    model = converted(b.build(logits), "int16", x, short_biases=short_biases)
    if edit == "new head":
        model.replace_head(5)
    elif edit == "dequantized":
        model.dequantize()
    model.fit(Data(x, y), Settings(epochs=3, learning_rate=0.05, add_bias=True, loss="cce"))
    graph = graph_of(model)
    expected = np.float32 if edit == "dequantized" else np.int32 if short_biases else np.int64
    assert graph.tensors[graph.operations[0].inputs[2]].dtype == expected
    model.save(path := tmp_path / "m.tflite")
    for runtime in in_litert, in_micro:
        assert_close(runtime(path, x), model.predict(x)[0], 1e-3)


@pytest.mark.parametrize("kind", ["hybrid", "int8", "int16"])
@pytest.mark.parametrize("dead", [slice(0, 1), slice(None)], ids=["one", "all"])
def test_dead_filters_with_the_scale_zero_train(dead, kind):
    b, weights = GraphBuilder(), normal(2, 1, 1, 1)
    weights[dead] = 0
    x = LINE.reshape(-1, 1, 1, 1)
    y = b.op("CONV_2D", b.input((1, 1, 1, 1)), weights, np.zeros(2, np.float32))
    model, targets = converted(b.build(y), kind, x), LINE * [2, -1] + 1
    assert graph_of(model).tensors[1].quantization.scale[0] == 0
    model.fit(Data(x, targets), replace(FIT, epochs=80))
    assert_close(run(model, x), targets, 0.02)


@pytest.mark.parametrize("kind", ["int8", "int16"])
def test_a_dead_filter_takes_a_trained_bias(kind):
    b, x = GraphBuilder(), LINE.reshape(-1, 1, 1, 1)
    weights = np.float32([0, 1]).reshape(2, 1, 1, 1)
    y = b.op("CONV_2D", b.input((1, 1, 1, 1)), weights, np.zeros(2, np.float32))
    model, targets = converted(b.build(y), kind, x), LINE * [0, 1] + 2
    model.fit(Data(x, targets), replace(FIT, epochs=80, train_bias_only=True))
    assert_close(run(model, x), targets, 0.02)


@pytest.mark.parametrize("kind", INTEGERS)
def test_an_average_pool_rounds_its_ties_as_the_integer_kernels_do(kind):
    b, x = GraphBuilder(), normal(16, 5, 5, 4)
    window = {"filter_h": 2, "filter_w": 2, "stride_h": 2, "stride_w": 2}
    model = converted(b.build(b.op("AVERAGE_POOL_2D", b.input((1, 5, 5, 4)), **window)), kind, x)
    scale = model.inputs[0].quantization[0]
    x = np.rint(x / scale) * np.float32(scale)
    assert_close(model.predict(x)[0].reshape(16, -1), run(model, x), 1e-6)


@pytest.mark.parametrize("kind", INTEGERS)
def test_a_range_that_an_output_shares_with_a_trained_layer_grows(kind):
    b = GraphBuilder()
    first = b.op("FULLY_CONNECTED", b.input((1, 1)), ONE, 0 * ONE[0])
    model = converted(b.build(first, dense(b, first, 1)), kind, LINE)
    model.fit(Data(LINE, [5 * LINE, -LINE]), replace(FIT, epochs=150))
    outputs = [y[:, 0] for y in run_litert(model.to_bytes(), [LINE])]
    assert_close(outputs, [5 * LINE, -LINE], 0.04)
