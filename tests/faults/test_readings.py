"""Files that a runtime reads otherwise than their tables suggest."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, ModelError, Settings, load
from onert_train.graph.ir import Graph, Operation, Tensor
from tests.circle.test_files import tflite, with_zip
from tests.faults.number_types import converted, from_graph, graph_of, grid, stored
from tests.faults.tables import patched
from tests.support import Recorder, assert_close, blobs, mlp, normal, run_litert

STEP = Settings(epochs=1, learning_rate=0.01, loss="mse")


def assert_agrees(model, x, tolerance=1e-5):
    assert_close(model.predict(x)[0], run_litert(model.to_bytes(), [x])[0][:, 0], tolerance)


def old_hybrid(kind, zero_point=0):
    b, shape = GraphBuilder(), (1, 1, 1, 2) if kind == "CONV_2D" else (1, 2)
    weights = np.float32([-1, 0.5]).reshape(shape)
    graph = graph_of(b.build(b.op(kind, b.input(shape), weights, np.zeros(1, np.float32))))
    codes = np.int8([-100, 50]).view(np.uint8).reshape(shape)
    tensor = Tensor("weights", shape, codes.dtype, codes, grid(0.01, zero_point))
    return from_graph(graph.edited({1: tensor})), np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("kind", "zero_point"), [("FULLY_CONNECTED", 0), ("CONV_2D", 0), ("CONV_2D", 128)]
)
def test_old_hybrid_weights_are_signed(kind, zero_point):
    model, x = old_hybrid(kind, zero_point)
    assert model.predict(x)[0].item() == pytest.approx(-0.5)
    assert_agrees(model, x)
    model.fit(Data(x, np.float32([[-6]])), replace(STEP, epochs=100, learning_rate=0.2))
    assert run_litert(model.to_bytes(), [x])[0].item() == pytest.approx(-6, abs=0.05)


@pytest.mark.parametrize("edit", [lambda m: m.replace_head(3), lambda m: m.dequantize()])
@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "CONV_2D"])
def test_old_hybrid_weights_stay_signed_through_edits(kind, edit):
    model, x = old_hybrid(kind)
    edit(model)
    assert_agrees(model, x)
    assert_agrees(load(model.to_bytes()), x)


def test_an_old_hybrid_embedding_is_signed():
    codes = np.int8([[-100, 50], [3, -4]]).view(np.uint8)
    tensors = (
        Tensor("ids", (1,), np.dtype(np.int32)),
        Tensor("table", (2, 2), codes.dtype, codes, grid(0.01)),
        Tensor("rows", (1, 2), np.dtype(np.float32)),
    )
    model = from_graph(
        Graph(tensors, (Operation(0, "EMBEDDING_LOOKUP", (0, 1), (2,)),), (0,), (2,))
    )
    assert_close(model.predict(np.int32([0]))[0], np.float32([[-1, 0.5]]))
    assert_agrees(model, np.int32([0, 1]))


def integer_lstm(cell_scale, steps=6):
    """One unit with open gates, whose cell adds up the signs of its inputs."""
    b, x_grid, h_grid = GraphBuilder(), grid(1 / 127), grid(1 / 128)
    x = b.input((1, steps, 1))
    weights = [b.constant([[w]]) for w in (0.01, 0.01, 4.0, 0.01, *[0.01] * 4)]
    biases = [b.constant([bias]) for bias in (4.0, 4.0, 0.0, 4.0)]
    states = [b.constant([[0.0]]), b.constant([[0.0]])]
    inputs = x, *weights, *[None] * 3, *biases, None, None, *states, *[None] * 4
    y = b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, activation="TANH")
    graph = graph_of(b.build(y))
    old, scales = graph.tensors, {i: grid(graph.tensors[i].data.max() / 127) for i in weights}
    tensors = {i: stored(old[i], np.int8, g) for i, g in (scales | {x: x_grid, y: h_grid}).items()}
    for bias, gate in zip(biases, weights, strict=False):
        tensors[bias] = stored(old[bias], np.int32, grid(scales[gate].scale * x_grid.scale))
    for state, dtype, g in zip(
        states, (np.int8, np.int16), (h_grid, grid(cell_scale)), strict=True
    ):
        tensors[state] = stored(replace(old[state], data=None, variable=True), dtype, g)
    between = [Tensor(f"gate{i}", (0,), np.dtype(np.int8), None, h_grid) for i in range(5)]
    tensors |= dict(enumerate(between, len(old)))

    def add_intermediates(root, subgraph):
        subgraph.operators[0].intermediates = list(range(len(old), len(old) + 5))

    return patched(from_graph(graph.edited(tensors)), add_intermediates)


@pytest.mark.parametrize(("cell_scale", "last"), [(2**-14, -0.017), (2**-12, 0.92)])
def test_an_integer_lstms_cell_saturates(cell_scale, last):
    """A cell that stops at 2 is empty after two steps down. One that goes up to 8 is not."""
    model, x = integer_lstm(cell_scale), np.float32([1, 1, 1, 1, -1, -1]).reshape(1, 6, 1)
    assert model.predict(x)[0][0, -1, 0] == pytest.approx(last, abs=0.02)
    assert_agrees(model, x, 0.02)


def test_a_trained_integer_lstm_runs_as_it_trained():
    model, x = integer_lstm(2**-14), np.sign(normal(16, 6, 1))
    history = model.fit(Data(x, x / 2), replace(STEP, epochs=30, learning_rate=0.2))
    assert history.final.loss < history.epochs[0].loss / 4
    assert_agrees(model, x, 0.04)


def spelling_a_zips_end(position):
    b, codes = GraphBuilder(), np.zeros((1, 64), np.int8)
    codes[0, position : position + 4] = 80, 75, 5, 6
    codes[0, position + 8 : position + 16] = 1
    graph = graph_of(b.build(b.op("FULLY_CONNECTED", b.input((1, 64)), normal(1, 64))))
    return from_graph(graph.edited({1: Tensor("w", (1, 64), codes.dtype, codes, grid(0.01))}))


@pytest.mark.parametrize("position", [0, 42, 60])
def test_weights_that_spell_the_end_of_a_zip_are_weights(position):
    model, x = spelling_a_zips_end(position), np.ones((2, 64), np.float32)
    assert b"PK\x05\x06" in model.to_bytes()
    model.fit(Data(x, np.ones((2, 1))), replace(STEP, add_bias=True))
    assert_agrees(model, x)


def test_a_real_zip_behind_such_weights_is_kept_and_a_damaged_one_named():
    content = with_zip(spelling_a_zips_end(0).to_bytes(), notes="mine")
    data, settings = Data(np.ones((2, 64)), np.ones((2, 1))), replace(STEP, add_bias=True)
    (model := load(content)).fit(data, settings)
    assert b"notes.txtmine" in model.to_bytes()
    with pytest.raises(ModelError, match="appended zip is damaged"):
        load(content.replace(b"PK\x01\x02", b"PK\x00\x00")).fit(data, settings)


WITH_ACTIVATION = {
    "CONV_2D": ((normal(2, 1, 1, 2), normal(2)), {}),
    "DEPTHWISE_CONV_2D": ((normal(1, 1, 1, 2), normal(2)), {}),
    "ADD": ((normal(2),), {}),
    "MUL": ((normal(2),), {}),
    "MAX_POOL_2D": ((), {"filter_h": 1, "filter_w": 1}),
}


@pytest.mark.parametrize("kind", WITH_ACTIVATION)
def test_a_fused_tanh_that_litert_ignores_is_ignored_with_a_warning(kind):
    b, x, (constants, options) = GraphBuilder(), 3 * normal(4, 2, 2, 2), WITH_ACTIVATION[kind]
    y = b.op("CONV_2D", b.input((1, 2, 2, 2)), normal(2, 1, 1, 2), normal(2))
    y = b.op(kind, y, *constants, activation="TANH", **options)
    model, recorder = b.build(y, format="tflite"), Recorder()
    model.fit(Data(x, x), STEP, recorder)
    assert recorder.said("ignore the fused TANH")
    assert np.abs(model.predict(x)[0]).max() > 1
    assert_agrees(model, x)


@pytest.mark.parametrize("dequantizes", [False, True])
def test_a_fused_tanh_on_a_hybrid_dense_layer_is_applied(dequantizes):
    b, x = GraphBuilder(), np.sign(normal(4, 3))  # Exact in the 8 bits that LiteRT gives it.
    y = b.op("FULLY_CONNECTED", b.input((1, 3)), 2 * normal(2, 3), normal(2), activation="TANH")
    model = converted(b.build(y), "hybrid", x)
    before = run_litert(model.to_bytes(), [x])[0][:, 0]
    if dequantizes:
        model.dequantize()
    assert_close(model.predict(x)[0], before)
    assert_agrees(model, x)


@pytest.mark.parametrize("size", [[2, 3], [4, 5], [7, 9], [1, 1], [4, 11]])
def test_a_nearest_resize_with_both_flags(size):
    b, flags = GraphBuilder(), {"align_corners": True, "half_pixel_centers": True}
    y = b.op("RESIZE_NEAREST_NEIGHBOR", b.input((1, 4, 5, 2)), size, **flags)
    assert_agrees(b.build(y, format="tflite"), normal(2, 4, 5, 2))


def without_options(root, subgraph):
    last = subgraph.operators[-1]
    last.builtinOptions, last.builtinOptionsType = None, tflite.BuiltinOptions.NONE


@pytest.mark.parametrize("kind", ["SOFTMAX", "LOG_SOFTMAX", "LEAKY_RELU", "GELU"])
def test_missing_options_are_zeros(kind):
    model, (x, _), recorder = patched(mlp(ending=kind), without_options), blobs(6), Recorder()
    assert_agrees(model, x)
    model.fit(Data(x, normal(6, 3)), STEP, recorder)
    assert recorder.said("has no beta") == (kind == "SOFTMAX")
