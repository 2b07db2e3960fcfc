"""Weights in types that NumPy lacks, and constants that stay packed until a step needs them."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings, SettingsError, load
from onert_train.compiler import emitting
from onert_train.compiler.passes import Passes
from onert_train.graph.storage import holding
from tests.circle.test_files import tflite
from tests.faults.number_types import converted, from_graph, graph_of, grid
from tests.faults.tables import patched
from tests.support import assert_close, dense, gradient_of, make_learner, normal, run_litert

# LiteRT rounds each row to 8 bits beside integer weights. These rows have no more.
X = np.rint(normal(64, 64) * 32).clip(-128, 127) / 32
X[:, :2] = [[-4, 127 / 32], [127 / 32, -4]] * 32
Y = X @ normal(64, 6) / 8
STEPS = Settings(epochs=40, learning_rate=0.01)
KINDS = "int4", "int4 by channel", "int4 in blocks", "bfloat16"


def network(kind):
    b, w = GraphBuilder(), normal(6, 64, seed=1) / 8
    x, weights = b.input((1, 64)), b.constant(w)
    plain = replace(b._tensors[weights], data=None)
    if kind == "bfloat16":
        b._tensors[weights] = holding(replace(plain, stored_as=kind), w)
        weights = b.op("CAST", weights, dtype=np.float32)
    else:
        scales = grid(np.abs(w).max(axis=1 if kind == "int4 by channel" else None) / 7)
        b._tensors[weights] = holding(
            replace(plain, dtype=np.dtype(np.int8), stored_as="int4"), w, scales
        )
    model = b.build(b.op("FULLY_CONNECTED", x, weights, normal(6), name="y"), format="tflite")
    return patched(model, _in_blocks) if kind == "int4 in blocks" else model


def _in_blocks(root, subgraph):
    scales, buffer, details = tflite.TensorT(), tflite.BufferT(), tflite.BlockwiseQuantizationT()
    buffer.data = np.linspace(0.03, 0.07, 12).astype(np.float16).view(np.uint8)
    scales.shape, scales.type, scales.buffer = [6, 2], tflite.TensorType.FLOAT16, len(root.buffers)
    details.scales, details.zeroPoints, details.blockSize = len(subgraph.tensors), -1, 32
    parameters = subgraph.tensors[1].quantization = tflite.QuantizationParametersT()
    parameters.detailsType = tflite.QuantizationDetails.BlockwiseQuantization
    parameters.details = details
    root.buffers.append(buffer)
    subgraph.tensors.append(scales)


def in_litert(model):
    is_cast = graph_of(model).operations[0].kind == "CAST"
    return run_litert(model.to_bytes(), [X], accelerated=not is_cast)[0][:, 0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rank", [None, 5])
def test_it_trains_in_its_own_type(kind, rank, backend):
    model = network(kind)
    size, before = graph_of(model).tensors[1].data.nbytes, in_litert(model)
    tolerance = 2**-8 if kind == "int4 in blocks" else 1e-5  # XNNPACK has those scales in bfloat16.
    assert_close(model.predict(X)[0], before, tolerance)
    assert model.check(Data(X, Y)) < 1e-5
    model.fit(Data(X, Y), replace(STEPS, backend=backend, lora_rank=rank))
    written = load(model.to_bytes())
    assert_close(written.predict(X)[0], after := in_litert(model), tolerance)
    assert np.mean((after - Y) ** 2) < np.mean((before - Y) ** 2) * (0.6 if rank else 0.15)
    assert graph_of(written).tensors[1].data.nbytes == size


@pytest.mark.parametrize("kind", KINDS)
def test_dequantizing_keeps_the_results(kind):
    model = network(kind)
    (before,) = model.predict(X)
    model.dequantize()
    assert_close(run_litert(model.to_bytes(), [X])[0][:, 0], before)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_new_head_has_four_bits_too(kind):
    model = network(kind)
    history = model.fit(Data(X, Y[:, :4].argmax(1)), replace(STEPS, num_classes=4))
    assert history.after.accuracy > 0.9 and graph_of(model).tensors[1].data.nbytes == 4 * 32
    assert_close(model.predict(X)[0], in_litert(model))


def test_a_blockwise_head_is_refused_with_a_way_out():
    with pytest.raises(SettingsError, match=r"blockwise weights .* add --dequantize"):
        network("int4 in blocks").replace_head(3)


def test_bfloat16_keeps_updates_below_half_a_step():
    model = network("bfloat16")
    history = model.fit(Data(X, Y), Settings(epochs=1, learning_rate=5e-5, batch_size=64))
    written, start = (m.weights()["t1"] for m in (load(model.to_bytes()), network("bfloat16")))
    update = model.weights()["t1"] - start
    assert np.vdot(written - start, update) > 0.8 * np.vdot(update, update)
    assert history.after.loss < history.before.loss


def large(width):
    b = GraphBuilder()
    table = b.constant(normal(2 * width, width))
    x = b.op("RESHAPE", b.op("GATHER", table, b.input((1, 1), np.int32)), [1, width])
    for seed in range(3):
        x = dense(b, x, width, seed, activation="RELU")
    graph = graph_of(converted(b.build(dense(b, x, 2)), "hybrid", None))
    packed = replace(graph.tensors[table], dtype=np.dtype(np.float16))
    graph = graph.edited({table: holding(packed, graph.tensors[table].data)})
    return from_graph(graph)


def test_decoding_in_each_step_gives_the_same_gradients(monkeypatch, backend):
    x, y, found = np.arange(8)[:, None], normal(8, 2), []
    passes = Passes(multiply_packed=False)
    for most in emitting.MOST_DECODED, 0:
        monkeypatch.setattr(emitting, "MOST_DECODED", most)
        learner = make_learner(large(160), x, y, passes, train_bias_only=True, backend=backend)
        found.append(gradient_of(learner)[0])
    steps = [type(step.node.op).__name__ for step in learner.plan.schedule.steps]
    assert steps.count("Decode") == 5 and "DecodingLookup" in steps
    assert_close(*found)


def test_loading_decodes_nothing():
    content = large(512).to_bytes()
    tracemalloc.start()
    try:
        load(content)
        assert tracemalloc.get_traced_memory()[1] < len(content) / 5
    finally:
        tracemalloc.stop()


def test_a_fake_quantization_rounds_as_litert_does_and_passes_the_gradient():
    b = GraphBuilder()
    y = b.op("FAKE_QUANT", dense(b, b.input((1, 64)), 6), min=-1.3, max=0.9, num_bits=4)
    model = b.build(y, format="tflite")
    assert_close(model.predict(X)[0], run_litert(model.to_bytes(), [X])[0][:, 0])
    assert model.check(Data(X, Y)) < 1e-5
