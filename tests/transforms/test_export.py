"""Tests that metadata with tensor or operator indices follows changes to the graph."""

from dataclasses import replace

import pytest

from onert_train import Data, GraphBuilder, Settings
from onert_train.circle.training_info import TrainingInfo, read_training_info, write_training_info
from tests.builders.flatbuffer_edits import pack_int32, read_metadata_entries, with_metadata
from tests.builders.reference_runtimes import predict_with_micro
from tests.number_types import convert_model, graph_of
from tests.support import Recorder, assert_close, blobs, dense, normal

X, Y = blobs(12)
ONE_EPOCH = Settings(epochs=1, learning_rate=0.05)


def model_with_memory_plan():
    """Return a model with an offline plan for tflite-micro's arena that has no byte to spare."""
    b = GraphBuilder()
    hidden = b.op("FULLY_CONNECTED", b.input((1, 16)), normal(16, 16) / 4, None, activation="RELU")
    y = b.op("FULLY_CONNECTED", hidden, normal(16, 16, seed=1) / 4, None)
    model = convert_model(b.build(y), "int8", normal(12, 16))
    offsets = [{0: 0, hidden: 16, y: 0}.get(i, -1) for i in range(len(graph_of(model).tensors))]
    return with_metadata(model, OfflineMemoryAllocation=pack_int32(1, 0, len(offsets), *offsets))


@pytest.mark.parametrize("edit", ["training", "added bias", "dequantized", "new head"])
def test_an_offline_memory_plan_is_updated_or_dropped_with_a_warning(edit, tmp_path):
    model = model_with_memory_plan()
    x = normal(12, 16)
    recorder = Recorder()
    if edit == "dequantized":
        model.dequantize()
    elif edit == "new head":
        model.replace_head(40)
    model.fit(Data(x, Y), replace(ONE_EPOCH, loss="cce", add_bias=edit == "added bias"), recorder)
    model.save(path := tmp_path / "m.tflite")
    plan_survives = edit in ("training", "added bias")
    assert ("OfflineMemoryAllocation" in read_metadata_entries(model)) == plan_survives
    assert recorder.said("OfflineMemoryAllocation no longer fits") != plan_survives
    assert_close(predict_with_micro(path, x), model.predict(x)[0], 0.02)


def test_operator_tables_follow_the_new_operator_indices():
    b = GraphBuilder()
    recorder = Recorder()
    model = b.build(dense(b, dense(b, b.input((1, 6)), 4), 3))
    info = TrainingInfo("adam", 0.1, 0.9, 0.99, 1e-7, "cce", "sum", 8, 1, (2,))
    model = with_metadata(
        convert_model(model, "int8", X, float_io=True),
        ONE_op_table=pack_int32(4, 0, 1, 10, 1, 2, 11, 12, 2, 1, 13, 3, 1, 14),
        ONE_source_table=b"names by origin",
        ONE_execution_plan_table=pack_int32(1, 0, 2, 0, 0),
        CIRCLE_TRAINING=write_training_info(info),
    )
    model.dequantize()
    model.fit(Data(X, Y), replace(ONE_EPOCH, loss="cce"), recorder)
    entries = read_metadata_entries(model)
    assert entries["ONE_op_table"] == pack_int32(2, 0, 2, 11, 12, 1, 1, 13)
    assert entries["ONE_source_table"] == b"names by origin"
    assert read_training_info(entries["CIRCLE_TRAINING"]).trainable_ops == (1,)
    assert "ONE_execution_plan_table" not in entries
    assert recorder.said("ONE_execution_plan_table no longer fits")
