"""The data and model inspection that the quantization tests share."""

import numpy as np

from onert_train.analysis.layers import iter_layers
from tests.number_types import graph_of
from tests.support import blobs, require, run_litert

require("litert_quantizer")
X, Y = blobs(96, (12, 12, 3))
CLASS_NAMES = np.array(["a", "b", "c"])


def predict_in_litert(model, x=X):
    return run_litert(model.to_bytes(), [x], accelerated=True)[0][:, 0]


def get_layer_types(model):
    """Return the set of (weight type, output type) pairs among the model's layers."""
    graph = graph_of(model)
    return {
        (graph.tensors[layer.weights].type_name, graph.tensors[layer.output].type_name)
        for layer in iter_layers(graph)
    }
