"""Telling a zip archive that is appended to a model from weights that only look like one."""

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, ModelError, Settings, load
from onert_train.graph.ir import Tensor
from tests.circle.helpers import append_text_files
from tests.number_types import graph_of, make_quantization, model_from_graph
from tests.support import assert_close, normal, run_litert

ZIP_END_SIGNATURE = b"PK\x05\x06"
ZIP_DIRECTORY_SIGNATURE = b"PK\x01\x02"
# Adding a bias changes the graph, so the writer has to move whatever is appended.
ADD_BIAS = Settings(epochs=1, learning_rate=0.01, loss="mse", add_bias=True)


def build_model_with_zip_signature(offset):
    """Return a model whose int8 weights hold a zip's end record at this offset."""
    quantized = np.zeros((1, 64), np.int8)
    quantized[0, offset : offset + 4] = list(ZIP_END_SIGNATURE)
    quantized[0, offset + 8 : offset + 16] = 1  # The record's entry counts and directory size.
    b = GraphBuilder()
    graph = graph_of(b.build(b.op("FULLY_CONNECTED", b.input((1, 64)), normal(1, 64))))
    weights = Tensor("w", (1, 64), quantized.dtype, quantized, make_quantization(0.01))
    return model_from_graph(graph.with_edits({1: weights}))


@pytest.mark.parametrize("offset", [0, 42, 60])
def test_weights_that_contain_a_zip_signature_are_not_read_as_a_zip(offset):
    model = build_model_with_zip_signature(offset)
    x = np.ones((2, 64), np.float32)
    assert ZIP_END_SIGNATURE in model.to_bytes()
    model.fit(Data(x, np.ones((2, 1))), ADD_BIAS)
    assert_close(model.predict(x)[0], run_litert(model.to_bytes(), [x])[0][:, 0])


def test_a_real_zip_after_such_weights_is_kept_and_a_damaged_one_is_an_error():
    content = append_text_files(build_model_with_zip_signature(0).to_bytes(), notes="mine")
    data = Data(np.ones((2, 64)), np.ones((2, 1)))
    model = load(content)
    model.fit(data, ADD_BIAS)
    assert b"notes.txtmine" in model.to_bytes()
    with pytest.raises(ModelError, match="appended zip is damaged"):
        load(content.replace(ZIP_DIRECTORY_SIGNATURE, b"PK\x00\x00")).fit(data, ADD_BIAS)
