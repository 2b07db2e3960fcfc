"""Shapes, signatures, versions and metadata follow an edit."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings
from onert_train.circle.training_info import TrainingInfo, read_training_info, write_training_info
from onert_train.graph.ir import Operation, Tensor
from tests.faults.number_types import converted, from_graph, graph_of
from tests.faults.runtimes import in_litert, in_micro, onert_session
from tests.faults.tables import metadata_of, version_of, with_metadata, with_signature, words
from tests.support import Recorder, assert_close, blobs, dense, normal, require

litert = require("ai_edge_litert.interpreter")
X, Y = blobs(12)
STEP = Settings(epochs=1, learning_rate=0.05)


def open_dense(form):
    """A Dense over [None, None, 8], in the forms that converters give it."""
    b = GraphBuilder()
    x, weights = b.input((1, 1, 8)), normal(3, 8)
    if form == "kept rank":
        y = b.op("FULLY_CONNECTED", x, weights, normal(3), keep_num_dims=True)
    else:
        rows = b.op("FULLY_CONNECTED", b.op("RESHAPE", x, [-1, 8]), weights, None)
        shape = b.op("SHAPE", x, out_type=2)
        front = b.op("GATHER", shape, [0, 1], shape=(2,), dtype=np.int32)
        if form == "constant":
            sizes = [1, -1, 3]
        elif form == "joined":
            sizes = b.op("CONCATENATION", front, [3], shape=(3,), dtype=np.int32)
        else:
            parts = b.multi_op("UNPACK", 2, front, num=2, shape=(), dtype=np.int32)
            packed = *parts, b.constant(3)
            sizes = b.op("PACK", *packed, values_count=3, shape=(3,), dtype=np.int32)
        y = b.op("ADD", b.op("RESHAPE", rows, sizes, shape=(1, 1, 3)), normal(3))
    graph = graph_of(b.build(b.op("SOFTMAX", y)))
    sequences = {i: t for i, t in enumerate(graph.tensors) if len(t.shape) == 3}
    opened = {i: replace(t, signature=(-1, -1, t.shape[2])) for i, t in sequences.items()}
    return with_signature(from_graph(graph.edited(opened)))


def by_signature(model, x):
    results = litert.Interpreter(model_content=model.to_bytes()).get_signature_runner()(x0=x)
    return [results[name] for name in sorted(results)]


@pytest.mark.parametrize("form", ["kept rank", "constant", "joined", "packed"])
def test_open_sizes_stay_open_behind_a_new_head(form):
    model, x = open_dense(form), normal(1, 7, 8)
    model.replace_head(5)
    model.fit(Data(x, np.arange(7)[None] % 5), STEP)
    assert model.outputs[0].signature == (-1, -1, 5)
    (y,) = by_signature(model, x)
    assert y.shape == (1, 7, 5)
    assert_close(y, model.predict(x)[0])


@pytest.mark.parametrize("case", ["two conversions", "itself and a conversion", "the input"])
def test_every_output_survives_dequantizing(case):
    b = GraphBuilder()
    graph = graph_of(converted(b.build(dense(b, b.input((1, 6)), 3)), "int8", X, float_ports=True))
    first, _, last = graph.operations
    source = first.outputs[0] if case == "the input" else last.inputs[0]
    if case == "itself and a conversion":
        graph = replace(graph, outputs=(*graph.outputs, source))
    else:
        index, shape = len(graph.tensors), graph.tensors[source].shape
        graph = replace(
            graph.edited({index: Tensor("second", shape, np.dtype(np.float32))}),
            operations=(*graph.operations, Operation(3, "DEQUANTIZE", (source,), (index,))),
            outputs=(*graph.outputs, index),
        )
    model = with_signature(from_graph(graph))
    weights, bias = model.weights().values()
    y = X[:1] @ weights.T + bias
    model.dequantize()
    assert_close(by_signature(model, X[:1]), model.predict(X[:1]))
    assert_close(by_signature(model, X[:1]), [y, X[:1] if case == "the input" else y])


def upsampler(format, kind="float32", activation="NONE"):
    b, options = GraphBuilder(), {"stride_h": 2, "stride_w": 2, "activation": activation}
    sizes, weights = b.constant([1, 4, 4, 3]), b.constant(normal(3, 2, 2, 2))
    y = b.op("TRANSPOSE_CONV", sizes, weights, b.input((1, 2, 2, 2)), **options)
    return converted(b.build(y), kind, normal(4, 2, 2, 2), format)


def with_added_bias(model, path):
    x, recorder = normal(4, 2, 2, 2), Recorder()
    (before,) = model.predict(x)
    settings = replace(STEP, epochs=5, add_bias=True, train_bias_only=True, loss="mse")
    model.fit(Data(x, before + 1), settings, recorder)
    model.save(path)
    assert (model.predict(x)[0] - before).mean() > 0.05
    return x, model.predict(x)[0], recorder


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_a_bias_on_a_transposed_convolution_raises_its_version(kind, tmp_path):
    model = with_metadata(upsampler("tflite", kind), min_runtime_version=b"1.9.0".ljust(16, b"\0"))
    assert version_of(model, "TRANSPOSE_CONV") < 3
    x, y, recorder = with_added_bias(model, path := tmp_path / "m.tflite")
    assert version_of(model, "TRANSPOSE_CONV") == 3
    assert metadata_of(model)["min_runtime_version"].rstrip(b"\0") == b"2.3.0"
    assert recorder.said("but onert does not")
    for runtime in in_litert, in_micro:
        assert_close(runtime(path, x), y, 0.01 if kind == "int8" else 1e-5)


@pytest.mark.parametrize("activation", ["NONE", "RELU"])
def test_onert_loads_a_circle_file_with_that_bias(activation, tmp_path):
    """Its CPU backend has no kernel for the operator, so LiteRT judges the numbers."""
    model, path = upsampler("circle", activation=activation), tmp_path / "m.circle"
    x, y, _ = with_added_bias(model, path)
    assert onert_session(path).output_size() == 1
    path.write_bytes(path.read_bytes().replace(b"CIR0", b"TFL3", 1))
    assert_close(in_litert(path, x), y)


def planned():
    """With a plan for tflite-micro's arena that has no byte to spare."""
    b = GraphBuilder()
    hidden = b.op("FULLY_CONNECTED", b.input((1, 16)), normal(16, 16) / 4, None, activation="RELU")
    y = b.op("FULLY_CONNECTED", hidden, normal(16, 16, seed=1) / 4, None)
    model = converted(b.build(y), "int8", normal(12, 16))
    offsets = [{0: 0, hidden: 16, y: 0}.get(i, -1) for i in range(len(graph_of(model).tensors))]
    return with_metadata(model, OfflineMemoryAllocation=words(1, 0, len(offsets), *offsets))


@pytest.mark.parametrize("edit", ["training", "added bias", "dequantized", "new head"])
def test_an_offline_memory_plan_is_updated_or_dropped_with_a_note(edit, tmp_path):
    model, x, recorder = planned(), normal(12, 16), Recorder()
    if edit == "dequantized":
        model.dequantize()
    elif edit == "new head":
        model.replace_head(40)
    model.fit(Data(x, Y), replace(STEP, loss="cce", add_bias=edit == "added bias"), recorder)
    model.save(path := tmp_path / "m.tflite")
    is_kept = edit in ("training", "added bias")
    assert ("OfflineMemoryAllocation" in metadata_of(model)) == is_kept
    assert recorder.said("OfflineMemoryAllocation no longer fits") != is_kept
    assert_close(in_micro(path, x), model.predict(x)[0], 0.02)


def test_tables_of_operators_follow_their_new_positions():
    b, recorder = GraphBuilder(), Recorder()
    model = b.build(dense(b, dense(b, b.input((1, 6)), 4), 3))
    info = TrainingInfo("adam", 0.1, 0.9, 0.99, 1e-7, "cce", "sum", 8, 1, (2,))
    model = with_metadata(
        converted(model, "int8", X, float_ports=True),
        ONE_op_table=words(4, 0, 1, 10, 1, 2, 11, 12, 2, 1, 13, 3, 1, 14),
        ONE_source_table=b"names by origin",
        ONE_execution_plan_table=words(1, 0, 2, 0, 0),
        CIRCLE_TRAINING=write_training_info(info),
    )
    model.dequantize()
    model.fit(Data(X, Y), replace(STEP, loss="cce"), recorder)
    entries = metadata_of(model)
    assert entries["ONE_op_table"] == words(2, 0, 2, 11, 12, 1, 1, 13)
    assert entries["ONE_source_table"] == b"names by origin"
    assert read_training_info(entries["CIRCLE_TRAINING"]).trainable_ops == (1,)
    assert "ONE_execution_plan_table" not in entries
    assert recorder.said("ONE_execution_plan_table no longer fits")
