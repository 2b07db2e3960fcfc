"""Tests that the ranges of quantized activations follow the trained weights. LiteRT runs them."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from onert_train import Data, GraphBuilder
from onert_train.analysis.activation_ranges import narrow_range
from onert_train.graph.activation_ranges import quantized_bounds
from onert_train.graph.ir import Quantization, Tensor
from tests.builders.reference_runtimes import predict_with_litert, predict_with_micro
from tests.number_types import INTEGER_TYPES, convert_model
from tests.support import Recorder, assert_close, dense, run_litert
from tests.transforms.linear_models import (
    INPUTS,
    ONE,
    SETTINGS,
    TAILS,
    linear_model,
    litert_outputs,
)


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize(
    ("kind", "name"),
    [*product(["int8", "uint8"], ["nothing", "reshape"]), ("int8", "add"), ("int8", "mean")],
)
def test_an_output_range_that_starts_at_zero_is_not_a_relu(kind, name, dequantize):
    model = linear_model(kind, 3, TAILS[name][0])
    recorder = Recorder()
    if dequantize:
        model.dequantize()
    model.fit(Data(INPUTS, 2 * INPUTS), replace(SETTINGS, epochs=120), recorder)
    assert_close(litert_outputs(model, INPUTS), 2 * INPUTS, 0.02)
    assert recorder.said("not taken as a ReLU") == (kind == "uint8")


@pytest.mark.parametrize(
    ("name", "offset", "assumed_activation"), [("mean", 3, "RELU"), ("nothing", 5, "RELU6")]
)
def test_a_uint8_feature_extractor_keeps_its_clamp_with_a_warning(name, offset, assumed_activation):
    model = linear_model("uint8", offset, TAILS[name][0])
    recorder = Recorder()
    model.dequantize()
    model.fit(Data(INPUTS, 2 * INPUTS), SETTINGS, recorder)
    assert recorder.said(f"taken as a {assumed_activation} that the converter left out")
    assert litert_outputs(model, 100 * INPUTS).min() == 0


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_an_explicit_relu_is_kept_and_its_range_grows_past_six(kind, dequantize):
    model = linear_model(kind, 5, activation="RELU")
    if dequantize:
        model.dequantize()
    model.fit(Data(INPUTS, np.maximum(8 * INPUTS + 4, 0)), replace(SETTINGS, epochs=120))
    assert_close(litert_outputs(model, INPUTS), np.maximum(8 * INPUTS + 4, 0), 0.02)


@pytest.mark.parametrize("kind", INTEGER_TYPES)
@pytest.mark.parametrize("name", TAILS)
def test_a_range_grows_when_the_outputs_exceed_it(name, kind):
    tail, function = TAILS[name]
    model = linear_model(kind, 0, tail)
    targets = function(5 * INPUTS)
    model.fit(Data(INPUTS, targets), replace(SETTINGS, train="0", epochs=80))
    assert_close(litert_outputs(model, INPUTS), targets, 0.04)


@pytest.mark.parametrize(
    ("tail", "factor", "kind", "runtime"),
    [
        (lambda b, y: b.op("NEG", y), -5, "int8", predict_with_litert),
        (lambda b, y: b.op("NEG", y), -5, "int16", predict_with_litert),
        (lambda b, y: b.op("REDUCE_PROD", y, [1], keep_dims=True), 5, "int16", predict_with_litert),
        (lambda b, y: b.op("CUMSUM", y, b.constant(1)), 5, "int8", predict_with_micro),
        (lambda b, y: b.op("ADD_N", y, y), 10, "int8", predict_with_micro),
    ],
)
def test_a_range_grows_before_rare_integer_kernels(tail, factor, kind, runtime, tmp_path):
    model = linear_model(kind, 0, tail)
    model.fit(Data(INPUTS, factor * INPUTS), replace(SETTINGS, epochs=80))
    model.save(path := tmp_path / "m.tflite")
    assert_close(runtime(path, INPUTS), factor * INPUTS, 0.04)


@pytest.mark.parametrize("kind", INTEGER_TYPES)
def test_the_range_of_an_output_that_feeds_a_trained_layer_grows(kind):
    b = GraphBuilder()
    first = b.op("FULLY_CONNECTED", b.input((1, 1)), ONE, 0 * ONE[0])
    model = convert_model(b.build(first, dense(b, first, 1)), kind, INPUTS)
    model.fit(Data(INPUTS, [5 * INPUTS, -INPUTS]), replace(SETTINGS, epochs=150))
    outputs = [y[:, 0] for y in run_litert(model.to_bytes(), [INPUTS])]
    assert_close(outputs, [5 * INPUTS, -INPUTS], 0.04)


def test_a_range_narrows_only_if_most_of_it_is_unused():
    quantization = Quantization(np.float32([0.5]), np.int64([72]))  # From -100 to 27.5.
    tensor = Tensor("logits", (1, 4), np.dtype(np.int8), quantization=quantization)
    narrowed = replace(tensor, quantization=narrow_range(tensor, -10, 10))
    assert quantized_bounds(narrowed)[:2] == pytest.approx((-11, 11), abs=0.1)
    assert narrow_range(tensor, -60, 10) is None
    assert narrow_range(tensor, 0, 0) is None
