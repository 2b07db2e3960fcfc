"""Finds the tensors of the linear classifier at the end of a model, for `--add-classes`.

The head is the last layer, and the tail is the operators after it. Tensors are given by index.
"""

from typing import NamedTuple

from ..errors import SettingsError
from ..graph.ir import Graph
from ..graph.ops import get_op_def, op_label
from ..graph.ops.activations import Softmax
from ..graph.ops.base import ParameterRole, find_stored_tensor
from .heads import find_head


class LinearClassifier(NamedTuple):
    """The tensors of `logits = features @ weights.T + bias + sum(offsets)`."""

    features: int
    weights: int
    bias: int
    offsets: list[int]  # Further biases, which separate operators add after the layer.
    ends_in_softmax: bool


def find_classifier(graph: Graph, output: int) -> LinearClassifier:
    """Return the classifier that computes `output`. Its head must have a bias.

    Raises `SettingsError` if a per-class constant after the head is anything but an offset.
    """
    head, tail = find_head(graph, output)
    features, weights_input, bias_input = head.inputs[:3]
    weights = find_stored_tensor(graph, weights_input)
    num_classes = graph.tensors[weights].shape[0]
    offsets = []
    for operation in tail:
        for slot, index in enumerate(operation.inputs):
            constant = find_stored_tensor(graph, index)
            tensor = graph.tensors[constant]
            if tensor.data is not None and tensor.is_real and tensor.size == num_classes:
                if get_op_def(operation).roles.get(slot) is not ParameterRole.OFFSET:
                    raise SettingsError(f"--add-classes cannot extend {op_label(operation)}")
                offsets.append(constant)
    ends_in_softmax = any(get_op_def(operation).is_a(Softmax) for operation in tail)
    bias = find_stored_tensor(graph, bias_input)
    return LinearClassifier(features, weights, bias, offsets, ends_in_softmax)
