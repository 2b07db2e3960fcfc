"""Tests of converting reduced-precision models to float32."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings
from onert_train.graph.ir import Operation, Tensor
from tests.builders.flatbuffer_edits import with_signature
from tests.number_types import convert_model, graph_of, model_from_graph
from tests.support import (
    assert_close,
    blobs,
    dense,
    mlp,
    run_litert,
    state_of,
)
from tests.transforms.helpers import run_signature
from tests.transforms.linear_models import litert_outputs
from tests.transforms.quantized_models import (
    KINDS,
    X,
    Y,
    build_classifier,
    save_and_load,
    tensors_of,
)


@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_writes_plain_float32(kind, tmp_path):
    model = build_classifier(kind)
    (quantized,) = model.predict(X)
    model.dequantize()
    assert np.abs(model.predict(X)[0] - quantized).mean() < 0.01
    model.fit(Data(X, Y), Settings(epochs=1, learning_rate=0.01))
    saved = save_and_load(model, tmp_path)
    assert {str(t.dtype) for t in tensors_of(saved) if t.is_real} == {"float32"}
    assert "DEQUANTIZE" not in {op.kind for op in state_of(saved).graph.operations}
    assert_close(model.predict(X)[0], run_litert(saved.to_bytes(), [X])[0][:, 0])


@pytest.mark.parametrize("case", ["two conversions", "itself and a conversion", "the input"])
def test_every_output_survives_dequantizing(case):
    b = GraphBuilder()
    x, _ = blobs(12)
    graph = graph_of(convert_model(b.build(dense(b, b.input((1, 6)), 3)), "int8", x, float_io=True))
    first, _, last = graph.operations
    source = first.outputs[0] if case == "the input" else last.inputs[0]
    if case == "itself and a conversion":
        graph = replace(graph, outputs=(*graph.outputs, source))
    else:
        index = len(graph.tensors)
        shape = graph.tensors[source].shape
        graph = replace(
            graph.with_edits({index: Tensor("second", shape, np.dtype(np.float32))}),
            operations=(*graph.operations, Operation(3, "DEQUANTIZE", (source,), (index,))),
            outputs=(*graph.outputs, index),
        )
    model = with_signature(model_from_graph(graph))
    weights, bias = model.weights().values()
    y = x[:1] @ weights.T + bias
    model.dequantize()
    assert_close(run_signature(model, x[:1]), model.predict(x[:1]))
    assert_close(run_signature(model, x[:1]), [y, x[:1] if case == "the input" else y])


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_a_hidden_range_that_starts_at_zero_becomes_a_relu(kind):
    x = blobs()[0]
    model = convert_model(mlp(activation=None), kind, blobs()[0])
    graph = graph_of(model)
    model = model_from_graph(graph.with_edits({}, [replace(graph.operations[0], options={})]))
    quantized = litert_outputs(model, x)
    model.dequantize()
    assert_close(litert_outputs(model, x), quantized, 0.03)
