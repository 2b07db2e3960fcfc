"""Reduced precision in, the same types out. LiteRT judges the written files."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, ModelError, Settings, load
from onert_train.compiler.passes import Passes
from onert_train.graph.ir import Quantization
from onert_train.graph.ops.adapters import Adapted
from onert_train.graph.storage import holding
from onert_train.kernels.backend import load_backend
from onert_train.model import state_of
from tests.support import assert_close, constants, gradient_of, make_learner, normal, run_litert

X = np.random.default_rng(0).uniform(-1, 1, (240, 6, 6, 2)).astype(np.float32)
X += normal(4, 1, 1, 2)[np.arange(240) % 4] / 2
X, Y = X.clip(-2, 2), np.arange(240) % 4
KINDS = ("float16", "int8 weights", "int8", "uint8")


def spanning(low, high, dtype):
    scale = np.float32([(high - low) / 255])
    return Quantization(scale, np.rint(np.iinfo(dtype).min - low / scale).astype(np.int64))


def build(kind):
    """A convolution and a dense layer. The uint8 form has its ReLU6 in the range alone."""
    b = GraphBuilder()
    dtype = np.dtype(kind) if kind in ("int8", "uint8") else None

    def activation(index, low, high):
        if dtype:
            b._tensors[index] = replace(
                b._tensors[index], dtype=dtype, quantization=spanning(low, high, dtype)
            )
        return index

    def stored(values, stored_type, quantization=None):
        index = b.constant(values)
        b._tensors[index] = holding(
            replace(b._tensors[index], dtype=np.dtype(stored_type), data=None), values, quantization
        )
        return index

    def layer(op, x, w, bias, **options):
        if kind == "float16":
            return b.op(
                op, x, *(b.op("DEQUANTIZE", stored(v, np.float16)) for v in (w, bias)), **options
            )
        largest = (
            np.abs(w).reshape(len(w), -1).max(axis=1) if kind == "int8" else np.abs(w).max()[None]
        )
        scales = Quantization(largest / 127, np.full(largest.size, 128 * (kind == "uint8")))
        if dtype:
            bias = stored(
                bias,
                np.int32,
                Quantization(
                    scales.scale * b._tensors[x].quantization.scale, 0 * scales.zero_point
                ),
            )
        return b.op(op, x, stored(w, dtype or np.int8, scales), bias, **options)

    x = activation(b.input((1, 6, 6, 2)), -2, 2)
    x = layer(
        "CONV_2D",
        x,
        normal(8, 3, 3, 2) / 3,
        normal(8) / 3,
        activation="NONE" if kind == "uint8" else "RELU6",
    )
    x = activation(
        b.op(
            "AVERAGE_POOL_2D", activation(x, 0, 6), filter_h=3, filter_w=3, stride_h=3, stride_w=3
        ),
        0,
        6,
    )
    x = layer(
        "FULLY_CONNECTED",
        activation(b.op("RESHAPE", x, [1, 32]), 0, 6),
        normal(4, 32) / 20,
        normal(4) / 9,
    )
    x = activation(b.op("RESHAPE", activation(x, -1, 1), [1, 4]), -1, 1)
    return b.build(activation(b.op("SOFTMAX", x), 0, 255 / 256), format="tflite")


def litert_figures(model, accelerated=False):
    p = run_litert(model.to_bytes(), [X], accelerated)[0][:, 0]
    return -np.log(np.maximum(p[np.arange(len(Y)), Y], 1e-3)).mean(), np.mean(p.argmax(1) == Y)


def reloaded(model, tmp_path):
    model.save(tmp_path / "out.tflite")
    return load(tmp_path / "out.tflite")


def tensors(model):
    return state_of(model).graph.tensors


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_and_comes_back_in_its_own_types(kind, backend, tmp_path):
    model = build(kind)
    original, (loss_before, _) = tensors(model), litert_figures(model)
    history = model.fit(Data(X, Y), Settings(epochs=10, learning_rate=0.02, backend=backend))
    written = reloaded(model, tmp_path)
    assert [t.dtype for t in tensors(written)] == [t.dtype for t in original]
    assert history.final.loss == written.evaluate(Data(X, Y), Settings(backend=backend)).loss
    assert history.final.accuracy > 0.9
    for accelerated in False, True:
        loss, accuracy = litert_figures(written, accelerated)
        assert loss < loss_before / 4
        assert abs(accuracy - history.final.accuracy) <= 0.01


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_scales_are_refreshed_within_the_runtimes_rules(kind):
    model = build(kind)
    before = [t.quantization for t in tensors(model)]
    model.fit(Data(X, Y), Settings(epochs=10, learning_rate=0.02))
    after, graph = [t.quantization for t in tensors(model)], state_of(model).graph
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
        error = np.abs(constants(model)[weights] - state_of(model).masters[weights])
        assert (
            error.reshape(after[weights].scale.size, -1).max(axis=1) <= 0.501 * after[weights].scale
        ).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_rate_of_zero_keeps_every_stored_number(kind):
    model = build(kind)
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
    model = build("float16")
    model.stepper(Settings(optimizer="sgd", learning_rate=1e9)).step(X, Y)
    with pytest.raises(ModelError, match="not finite in float16"):
        model.save(tmp_path / "m.tflite")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_data_in_the_inputs_own_type_is_already_quantized(kind):
    model = build(kind)
    scale, zero_point = tensors(model)[0].quantization.broadcast(0)
    codes = (
        np.rint(X / scale + zero_point).clip(np.iinfo(kind).min, np.iinfo(kind).max).astype(kind)
    )
    np.testing.assert_array_equal(model.predict(codes)[0], model.predict(X)[0])
    assert np.abs(model.predict(X)[0] - run_litert(model.to_bytes(), [X])[0][:, 0]).max() <= 2 / 256


@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_writes_plain_float32(kind, tmp_path):
    model = build(kind)
    (quantized,) = model.predict(X)
    model.dequantize()
    assert np.abs(model.predict(X)[0] - quantized).mean() < 0.01
    model.fit(Data(X, Y), Settings(epochs=1, learning_rate=0.01))
    written = reloaded(model, tmp_path)
    assert {str(t.dtype) for t in tensors(written) if t.is_real} == {"float32"}
    assert "DEQUANTIZE" not in {op.kind for op in state_of(written).graph.operations}
    assert_close(model.predict(X)[0], run_litert(written.to_bytes(), [X])[0][:, 0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_head_keeps_the_types(kind):
    model = build(kind)
    types = [t.dtype for t in tensors(model)]
    model.replace_head(5)
    history = model.fit(Data(X, Y), Settings(epochs=10, learning_rate=0.02))
    assert [t.dtype for t in tensors(model)] == types
    assert history.final.accuracy > 0.9
    assert abs(litert_figures(model)[1] - history.final.accuracy) <= 0.01


def test_float_ports_around_an_integer_body():
    b = GraphBuilder()
    x = b.op("QUANTIZE", b.input((1, 72)))
    w = b.constant(np.rint(normal(4, 72) * 30).clip(-127, 127), np.int8)
    y = b.op("FULLY_CONNECTED", x, b.op("CAST", w, dtype=np.float32))
    b._operations[1:] = [replace(b._operations[2], index=1, inputs=(x, w, -1))]
    for index, quantization in {
        x: spanning(-2, 2, np.int8),
        w: Quantization(np.float32([0.001]), np.zeros(1, int)),
        y: spanning(-1, 1, np.int8),
    }.items():
        b._tensors[index] = replace(
            b._tensors[index], dtype=np.dtype(np.int8), quantization=quantization
        )
    model, x = b.build(b.op("DEQUANTIZE", y), format="tflite"), X.reshape(-1, 72)
    model.fit(Data(x, 20 * x[:, :4]), Settings(epochs=60, learning_rate=0.1, add_bias=True))
    assert np.abs(run_litert(model.to_bytes(), [x])[0][:, 0] - 20 * x[:, :4]).mean() < 1


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_a_frozen_layer_multiplies_integers_and_gives_litert_its_codes(kind, monkeypatch):
    native, calls = load_backend("auto"), []
    if not native.has_integer_tile():
        pytest.skip("this processor has no tile for 16-bit products")
    real = native.convolve_codes
    monkeypatch.setattr("onert_train.compiler.passes.layers._FEWEST", 1)
    monkeypatch.setattr(native, "convolve_codes", lambda *a: (calls.append(a), real(*a)))
    model = build(kind)
    ours, theirs = model.predict(X)[0], run_litert(model.to_bytes(), [X], False)[0][:, 0]
    assert {call[4].shape[-1] for call in calls} == {8, 4}
    assert np.abs(ours - theirs).max() <= 1 / 256
    assert_close(ours, model.predict(X, Settings(backend="numpy"))[0], 1 / 64)


@pytest.mark.parametrize("kind", KINDS)
def test_lora_forms_no_whole_gradient_and_learns_what_the_file_keeps(kind, backend):
    split, merged = (
        make_learner(build(kind), X, Y, Passes(split_adapters=on), backend=backend, lora_rank=2)
        for on in (True, False)
    )
    for learner in split, merged:
        learner.step(learner._source, learner._source.rows, 0.01)
    assert not any(type(step.node.op) is Adapted for step in split.plan.schedule.steps)
    assert_close(gradient_of(split)[0], gradient_of(merged)[0], 1e-4)

    model = build(kind)
    loss_before, _ = litert_figures(model)
    history = model.fit(Data(X, Y), Settings(epochs=10, learning_rate=0.02, lora_rank=2))
    loss, accuracy = litert_figures(model)
    assert loss < loss_before / 4
    assert abs(accuracy - history.final.accuracy) <= 0.01
