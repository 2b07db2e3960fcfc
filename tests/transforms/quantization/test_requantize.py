"""Tests that trained models are saved in their original number types. LiteRT runs the files."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, ModelError, Settings
from onert_train.graph.ir import Quantization
from onert_train.kernels.backend import load_backend
from tests.builders.reference_runtimes import predict_with_litert, predict_with_micro
from tests.number_types import INTEGER_TYPES, convert_model, graph_of
from tests.support import (
    assert_close,
    blobs,
    constants,
    normal,
    run_litert,
    state_of,
)
from tests.transforms.linear_models import INPUTS, SETTINGS, litert_outputs
from tests.transforms.quantized_models import (
    KINDS,
    X,
    Y,
    build_classifier,
    litert_loss_and_accuracy,
    range_quantization,
    save_and_load,
    tensors_of,
)


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_model_is_saved_in_its_original_types(kind, backend, tmp_path):
    model = build_classifier(kind)
    original = tensors_of(model)
    loss_before, _ = litert_loss_and_accuracy(model)
    history = model.fit(Data(X, Y), Settings(epochs=10, learning_rate=0.02, backend=backend))
    saved = save_and_load(model, tmp_path)
    assert [t.dtype for t in tensors_of(saved)] == [t.dtype for t in original]
    assert history.final.loss == saved.evaluate(Data(X, Y), Settings(backend=backend)).loss
    assert history.final.accuracy > 0.9
    for accelerated in False, True:
        loss, accuracy = litert_loss_and_accuracy(saved, accelerated)
        assert loss < loss_before / 4
        assert abs(accuracy - history.final.accuracy) <= 0.01


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_scales_grow_within_the_constraints_of_integer_kernels(kind):
    model = build_classifier(kind)
    before = [t.quantization for t in tensors_of(model)]
    model.fit(Data(X, Y), Settings(epochs=10, learning_rate=0.02))
    after = [t.quantization for t in tensors_of(model)]
    graph = state_of(model).graph
    conv, pool, _, dense, reshape, softmax = graph.operations
    for index in 0, conv.outputs[0], pool.outputs[0], softmax.outputs[0]:
        assert after[index] is before[index]
    assert after[reshape.outputs[0]] is after[dense.outputs[0]]
    assert after[dense.outputs[0]].scale > 2 * before[dense.outputs[0]].scale
    for data, weights, bias in conv.inputs, dense.inputs:
        assert (after[weights].scale > before[weights].scale).any()
        np.testing.assert_allclose(
            after[bias].scale, after[data].scale * after[weights].scale, rtol=1e-6
        )
        error = np.abs(constants(model)[weights] - state_of(model).master_weights[weights])
        assert (
            error.reshape(after[weights].scale.size, -1).max(axis=1) <= 0.501 * after[weights].scale
        ).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_zero_learning_rate_keeps_every_stored_value(kind):
    model = build_classifier(kind)
    before = constants(model)
    model.fit(Data(X, Y), Settings(epochs=1, learning_rate=0))
    assert all(np.array_equal(before[i], values) for i, values in constants(model).items())


def test_updates_below_one_float16_step_add_up():
    b = GraphBuilder()
    weight = b.op("DEQUANTIZE", b.constant([[1.0]], np.float16))
    model = b.build(b.op("FULLY_CONNECTED", b.input((1, 1)), weight))
    stepper = model.stepper(Settings(optimizer="sgd", learning_rate=1e-4, loss="mae"))
    for _ in range(100):
        stepper.step(np.ones((1, 1)), np.full((1, 1), 9.0))
        model.to_bytes()
    assert constants(model)[0] == np.float16(1.01)


def test_a_weight_that_outgrows_float16_is_not_written(tmp_path):
    model = build_classifier("float16")
    model.stepper(Settings(optimizer="sgd", learning_rate=1e9)).step(X, Y)
    with pytest.raises(ModelError, match="not finite in float16"):
        model.save(tmp_path / "m.tflite")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_data_in_the_input_type_is_taken_as_quantized(kind):
    model = build_classifier(kind)
    scale, zero_point = tensors_of(model)[0].quantization.broadcast(0)
    quantized_input = (
        np.rint(X / scale + zero_point).clip(np.iinfo(kind).min, np.iinfo(kind).max).astype(kind)
    )
    np.testing.assert_array_equal(model.predict(quantized_input)[0], model.predict(X)[0])
    assert np.abs(model.predict(X)[0] - run_litert(model.to_bytes(), [X])[0][:, 0]).max() <= 2 / 256


def test_an_integer_model_with_float_input_and_output_trains():
    b = GraphBuilder()
    x = b.op("QUANTIZE", b.input((1, 72)))
    w = b.constant(np.rint(normal(4, 72) * 30).clip(-127, 127), np.int8)
    y = b.op("FULLY_CONNECTED", x, b.op("CAST", w, dtype=np.float32))
    b._operations[1:] = [replace(b._operations[2], index=1, inputs=(x, w, -1))]
    for index, quantization in {
        x: range_quantization(-2, 2, np.int8),
        w: Quantization(np.float32([0.001]), np.zeros(1, int)),
        y: range_quantization(-1, 1, np.int8),
    }.items():
        b._tensors[index] = replace(
            b._tensors[index], dtype=np.dtype(np.int8), quantization=quantization
        )
    model = b.build(b.op("DEQUANTIZE", y), format="tflite")
    x = X.reshape(-1, 72)
    model.fit(Data(x, 20 * x[:, :4]), Settings(epochs=60, learning_rate=0.1, add_bias=True))
    assert np.abs(run_litert(model.to_bytes(), [x])[0][:, 0] - 20 * x[:, :4]).mean() < 1


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_a_frozen_layer_computes_in_integers_and_matches_litert(kind, monkeypatch):
    native = load_backend("auto")
    calls = []
    if not native.has_integer_microkernel():
        pytest.skip("this processor has no tile for 16-bit products")
    original = native.convolve_quantized
    monkeypatch.setattr("onert_train.compiler.passes.layers._MIN_INTEGER_MATMUL_SIZE", 1)
    monkeypatch.setattr(native, "convolve_quantized", lambda *a: (calls.append(a), original(*a)))
    model = build_classifier(kind)
    actual = model.predict(X)[0]
    expected = run_litert(model.to_bytes(), [X], False)[0][:, 0]
    assert {call[4].shape[-1] for call in calls} == {8, 4}
    assert np.abs(actual - expected).max() <= 1 / 256
    assert_close(actual, model.predict(X, Settings(backend="numpy"))[0], 1 / 64)


@pytest.mark.parametrize("short_biases", [False, True])
@pytest.mark.parametrize("edit", ["new head", "added bias", "dequantized"])
@pytest.mark.parametrize("layer", ["FULLY_CONNECTED", "CONV_2D"])
def test_new_int16_biases_have_the_layers_type(layer, edit, short_biases, tmp_path):
    b = GraphBuilder()
    x, y = blobs(12, (1, 1, 6))
    weights = normal(3, 6) if layer == "FULLY_CONNECTED" else normal(3, 1, 1, 6)
    bias = None if edit == "added bias" else normal(3)
    logits = b.op("RESHAPE", b.op(layer, b.input((1, 1, 1, 6)), weights, bias), [1, 3])
    model = convert_model(b.build(logits), "int16", x, short_biases=short_biases)
    if edit == "new head":
        model.replace_head(5)
    elif edit == "dequantized":
        model.dequantize()
    model.fit(Data(x, y), Settings(epochs=3, learning_rate=0.05, add_bias=True, loss="cce"))
    graph = graph_of(model)
    expected = np.float32 if edit == "dequantized" else np.int32 if short_biases else np.int64
    assert graph.tensors[graph.operations[0].inputs[2]].dtype == expected
    model.save(path := tmp_path / "m.tflite")
    for runtime in predict_with_litert, predict_with_micro:
        assert_close(runtime(path, x), model.predict(x)[0], 1e-3)


@pytest.mark.parametrize("kind", ["hybrid", "int8", "int16"])
@pytest.mark.parametrize("dead", [slice(0, 1), slice(None)], ids=["one", "all"])
def test_all_zero_filters_with_scale_zero_train(dead, kind):
    b = GraphBuilder()
    weights = normal(2, 1, 1, 1)
    weights[dead] = 0
    x = INPUTS.reshape(-1, 1, 1, 1)
    y = b.op("CONV_2D", b.input((1, 1, 1, 1)), weights, np.zeros(2, np.float32))
    model = convert_model(b.build(y), kind, x)
    targets = INPUTS * [2, -1] + 1
    assert graph_of(model).tensors[1].quantization.scale[0] == 0
    model.fit(Data(x, targets), replace(SETTINGS, epochs=80))
    assert_close(litert_outputs(model, x), targets, 0.02)


@pytest.mark.parametrize("kind", ["int8", "int16"])
def test_an_all_zero_filter_takes_a_trained_bias(kind):
    b = GraphBuilder()
    x = INPUTS.reshape(-1, 1, 1, 1)
    weights = np.float32([0, 1]).reshape(2, 1, 1, 1)
    y = b.op("CONV_2D", b.input((1, 1, 1, 1)), weights, np.zeros(2, np.float32))
    model = convert_model(b.build(y), kind, x)
    targets = INPUTS * [0, 1] + 2
    model.fit(Data(x, targets), replace(SETTINGS, epochs=80, train_bias_only=True))
    assert_close(litert_outputs(model, x), targets, 0.02)


@pytest.mark.parametrize("kind", INTEGER_TYPES)
def test_an_average_pool_rounds_its_ties_as_the_integer_kernels_do(kind):
    b = GraphBuilder()
    x = normal(16, 5, 5, 4)
    window = {"filter_h": 2, "filter_w": 2, "stride_h": 2, "stride_w": 2}
    model = convert_model(
        b.build(b.op("AVERAGE_POOL_2D", b.input((1, 5, 5, 4)), **window)), kind, x
    )
    scale = model.inputs[0].quantization[0]
    x = np.rint(x / scale) * np.float32(scale)
    assert_close(model.predict(x)[0].reshape(16, -1), litert_outputs(model, x), 1e-6)
