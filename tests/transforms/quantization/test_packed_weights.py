"""Tests of int4 and bfloat16 weights, and of constants that stay packed until a step needs them."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings, SettingsError, load
from onert_train.compiler import emitter
from onert_train.compiler.passes import Passes
from onert_train.graph.storage import with_values
from tests.builders.flatbuffer_edits import edit_flatbuffer
from tests.circle.helpers import tflite
from tests.number_types import convert_model, graph_of, make_quantization, model_from_graph
from tests.support import assert_close, dense, gradient_of, make_trainer, normal, run_litert

# LiteRT quantizes each input row to 8 bits for integer weights. These rows survive that exactly.
X = np.rint(normal(64, 64) * 32).clip(-128, 127) / 32
X[:, :2] = [[-4, 127 / 32], [127 / 32, -4]] * 32
Y = X @ normal(64, 6) / 8
SETTINGS = Settings(epochs=40, learning_rate=0.01)
KINDS = "int4", "int4 by channel", "int4 in blocks", "bfloat16"


def packed_model(kind):
    """Return a model with one dense layer, whose weights are stored as `kind`."""
    b = GraphBuilder()
    w = normal(6, 64, seed=1) / 8
    x = b.input((1, 64))
    weights = b.constant(w)
    template = replace(b._tensors[weights], data=None)
    if kind == "bfloat16":
        b._tensors[weights] = with_values(replace(template, stored_as=kind), w)
        weights = b.op("CAST", weights, dtype=np.float32)
    else:
        scales = make_quantization(np.abs(w).max(axis=1 if kind == "int4 by channel" else None) / 7)
        b._tensors[weights] = with_values(
            replace(template, dtype=np.dtype(np.int8), stored_as="int4"), w, scales
        )
    model = b.build(b.op("FULLY_CONNECTED", x, weights, normal(6), name="y"), format="tflite")
    return edit_flatbuffer(model, _make_blockwise) if kind == "int4 in blocks" else model


def _make_blockwise(root, subgraph):
    """Patch the flatbuffer so that the layer's weights have one scale per block of 32."""
    scales = tflite.TensorT()
    buffer = tflite.BufferT()
    details = tflite.BlockwiseQuantizationT()
    buffer.data = np.linspace(0.03, 0.07, 12).astype(np.float16).view(np.uint8)
    scales.shape = [6, 2]
    scales.type = tflite.TensorType.FLOAT16
    scales.buffer = len(root.buffers)
    details.scales = len(subgraph.tensors)
    details.zeroPoints = -1
    details.blockSize = 32
    parameters = subgraph.tensors[1].quantization = tflite.QuantizationParametersT()
    parameters.detailsType = tflite.QuantizationDetails.BlockwiseQuantization
    parameters.details = details
    root.buffers.append(buffer)
    subgraph.tensors.append(scales)


def litert_outputs(model):
    is_cast = graph_of(model).operations[0].kind == "CAST"
    return run_litert(model.to_bytes(), [X], accelerated=not is_cast)[0][:, 0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rank", [None, 5])
def test_packed_weights_train_and_keep_their_type(kind, rank, backend):
    model = packed_model(kind)
    size = graph_of(model).tensors[1].data.nbytes
    before = litert_outputs(model)
    tolerance = 2**-8 if kind == "int4 in blocks" else 1e-5  # XNNPACK has those scales in bfloat16.
    assert_close(model.predict(X)[0], before, tolerance)
    assert model.check(Data(X, Y)) < 1e-5
    model.fit(Data(X, Y), replace(SETTINGS, backend=backend, lora_rank=rank))
    saved = load(model.to_bytes())
    assert_close(saved.predict(X)[0], after := litert_outputs(model), tolerance)
    assert np.mean((after - Y) ** 2) < np.mean((before - Y) ** 2) * (0.6 if rank else 0.15)
    assert graph_of(saved).tensors[1].data.nbytes == size


@pytest.mark.parametrize("kind", KINDS)
def test_dequantizing_keeps_the_outputs(kind):
    model = packed_model(kind)
    (before,) = model.predict(X)
    model.dequantize()
    assert_close(run_litert(model.to_bytes(), [X])[0][:, 0], before)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_new_head_is_stored_in_four_bits(kind):
    model = packed_model(kind)
    history = model.fit(Data(X, Y[:, :4].argmax(1)), replace(SETTINGS, num_classes=4))
    assert history.after.accuracy > 0.9 and graph_of(model).tensors[1].data.nbytes == 4 * 32
    assert_close(model.predict(X)[0], litert_outputs(model))


def test_replacing_a_blockwise_head_fails_with_advice():
    with pytest.raises(SettingsError, match=r"blockwise weights .* add --dequantize"):
        packed_model("int4 in blocks").replace_head(3)


def test_bfloat16_keeps_updates_below_half_a_step():
    model = packed_model("bfloat16")
    history = model.fit(Data(X, Y), Settings(epochs=1, learning_rate=5e-5, batch_size=64))
    saved, start = (m.weights()["t1"] for m in (load(model.to_bytes()), packed_model("bfloat16")))
    update = model.weights()["t1"] - start
    assert np.vdot(saved - start, update) > 0.8 * np.vdot(update, update)
    assert history.after.loss < history.before.loss


def embedding_model(width):
    """Return a float16 embedding table followed by dense layers with int8 weights."""
    b = GraphBuilder()
    table = b.constant(normal(2 * width, width))
    x = b.op("RESHAPE", b.op("GATHER", table, b.input((1, 1), np.int32)), [1, width])
    for seed in range(3):
        x = dense(b, x, width, seed, activation="RELU")
    graph = graph_of(convert_model(b.build(dense(b, x, 2)), "hybrid", None))
    packed = replace(graph.tensors[table], dtype=np.dtype(np.float16))
    graph = graph.with_edits({table: with_values(packed, graph.tensors[table].data)})
    return model_from_graph(graph)


def test_decoding_in_each_step_gives_the_same_gradients(monkeypatch, backend):
    x = np.arange(8)[:, None]
    y = normal(8, 2)
    gradients = []
    passes = Passes(multiply_packed=False)
    for limit in emitter.MAX_DECODED_WEIGHTS, 0:
        monkeypatch.setattr(emitter, "MAX_DECODED_WEIGHTS", limit)
        trainer = make_trainer(
            embedding_model(160), x, y, passes, train_bias_only=True, backend=backend
        )
        gradients.append(gradient_of(trainer)[0])
    steps = [type(step.node.op).__name__ for step in trainer.plan.schedule.steps]
    assert steps.count("DequantizeConstant") == 5 and "QuantizedLookup" in steps
    assert_close(*gradients)


def test_loading_decodes_nothing():
    content = embedding_model(512).to_bytes()
    tracemalloc.start()
    try:
        load(content)
        assert tracemalloc.get_traced_memory()[1] < len(content) / 5
    finally:
        tracemalloc.stop()


def test_fake_quant_rounds_like_litert_and_passes_the_gradient():
    b = GraphBuilder()
    y = b.op("FAKE_QUANT", dense(b, b.input((1, 64)), 6), min=-1.3, max=0.9, num_bits=4)
    model = b.build(y, format="tflite")
    assert_close(model.predict(X)[0], run_litert(model.to_bytes(), [X])[0][:, 0])
    assert model.check(Data(X, Y)) < 1e-5
