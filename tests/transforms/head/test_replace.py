"""Tests of replacing a model's head."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings, SettingsError
from tests.builders.flatbuffer_edits import with_signature
from tests.number_types import graph_of, model_from_graph
from tests.support import (
    assert_close,
    blobs,
    dense,
    normal,
    run_litert,
)
from tests.transforms.helpers import run_signature, train_and_list_changes
from tests.transforms.quantized_models import (
    KINDS,
    X,
    Y,
    build_classifier,
    litert_loss_and_accuracy,
    tensors_of,
)


@pytest.mark.parametrize("head", ["dense", "convolution", "separate bias"])
def test_a_new_head_resizes_the_operators_after_it(head):
    b = GraphBuilder()
    x = b.op(
        "MEAN",
        b.op("CONV_2D", b.input((1, 4, 4, 3)), normal(8, 3, 3, 3), normal(8)),
        [1, 2],
        keep_dims=True,
    )
    if head == "convolution":
        x = b.op(
            "RESHAPE", b.op("CONV_2D", x, normal(7, 1, 1, 8), normal(7)), [1, 7], new_shape=[1, 7]
        )
    elif head == "dense":
        x = dense(b, x, 7)
    else:
        x = b.op("ADD", b.op("FULLY_CONNECTED", x, normal(7, 8)), normal(7))
    model = b.build(b.op("SOFTMAX", x), format="tflite")
    data = blobs(shape=(4, 4, 3))
    model.replace_head(3)
    train_and_list_changes(model, data, epochs=10)
    (litert_output,) = run_litert(model.to_bytes(), data[:1])
    assert litert_output.shape == (60, 1, 3)
    assert_close(model.predict(data[0])[0], litert_output[:, 0])
    assert np.mean(litert_output.argmax(-1).ravel() == data[1]) > 0.95


def test_an_unsupported_head_is_named_in_the_error():
    b = GraphBuilder()
    y = b.op("DEPTHWISE_CONV_2D", b.input((1, 4, 4, 3)), normal(1, 3, 3, 3), normal(3))
    with pytest.raises(SettingsError, match="ends at @0_DepthwiseConv2D"):
        b.build(y).replace_head(3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_head_keeps_the_number_types(kind):
    model = build_classifier(kind)
    types = [t.dtype for t in tensors_of(model)]
    model.replace_head(5)
    history = model.fit(Data(X, Y), Settings(epochs=10, learning_rate=0.02))
    assert [t.dtype for t in tensors_of(model)] == types
    assert history.final.accuracy > 0.9
    assert abs(litert_loss_and_accuracy(model)[1] - history.final.accuracy) <= 0.01


def dynamic_shape_classifier(form):
    """Return a Dense over [None, None, 8], in one of the forms that converters give it."""
    b = GraphBuilder()
    x = b.input((1, 1, 8))
    weights = normal(3, 8)
    if form == "kept rank":
        y = b.op("FULLY_CONNECTED", x, weights, normal(3), keep_num_dims=True)
    else:
        rows = b.op("FULLY_CONNECTED", b.op("RESHAPE", x, [-1, 8]), weights, None)
        shape = b.op("SHAPE", x, out_type=2)
        leading_sizes = b.op("GATHER", shape, [0, 1], shape=(2,), dtype=np.int32)
        if form == "constant":
            sizes = [1, -1, 3]
        elif form == "joined":
            sizes = b.op("CONCATENATION", leading_sizes, [3], shape=(3,), dtype=np.int32)
        else:
            parts = b.multi_op("UNPACK", 2, leading_sizes, num=2, shape=(), dtype=np.int32)
            packed = *parts, b.constant(3)
            sizes = b.op("PACK", *packed, values_count=3, shape=(3,), dtype=np.int32)
        y = b.op("ADD", b.op("RESHAPE", rows, sizes, shape=(1, 1, 3)), normal(3))
    graph = graph_of(b.build(b.op("SOFTMAX", y)))
    sequences = {i: t for i, t in enumerate(graph.tensors) if len(t.shape) == 3}
    dynamic = {i: replace(t, signature=(-1, -1, t.shape[2])) for i, t in sequences.items()}
    return with_signature(model_from_graph(graph.with_edits(dynamic)))


@pytest.mark.parametrize("form", ["kept rank", "constant", "joined", "packed"])
def test_dynamic_sizes_stay_dynamic_after_a_new_head(form):
    model = dynamic_shape_classifier(form)
    x = normal(1, 7, 8)
    model.replace_head(5)
    model.fit(Data(x, np.arange(7)[None] % 5), Settings(epochs=1, learning_rate=0.05))
    assert model.outputs[0].signature == (-1, -1, 5)
    (y,) = run_signature(model, x)
    assert y.shape == (1, 7, 5)
    assert_close(y, model.predict(x)[0])
