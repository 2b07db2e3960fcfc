"""Lists a model's layers, and matches them with those of another file of the same network.

Matching pairs a quantized model's layers with those of the float model that it was converted from.
Tensors are given by index. `layer_slots` has the positions of a layer's data, weights and bias
among its inputs, and is empty for other operators.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..graph.ir import OMITTED, Graph, Operation
from ..graph.ops import get_op_def
from ..graph.ops.base import ParameterRole, find_stored_tensor
from ..graph.storage import can_slice_rows, real_values, slice_rows
from ..graph.traversal import execution_order
from ..kernels.arrays import Array
from ..state import ModelState

_MAX_COMPARED_WEIGHTS = 1 << 14  # Per layer.
_MIN_MEDIAN_SIMILARITY = 0.5  # The cosine similarity above which two files are one network.


class Layer(NamedTuple):
    """An operator with constant weights, and the tensors of its input, weights and bias."""

    operation: Operation
    input: int  # The input activation.
    weights: int  # The stored constant, before any Dequantize. The same holds for the bias.
    bias: int | None

    @property
    def output(self) -> int:
        return self.operation.outputs[0]

    def sum_per_filter(self, values: Array) -> Array:
        """Sum an array with the shape of the weights over all axes but the output channel's."""
        is_depthwise = ParameterRole.DEPTHWISE_FILTER in get_op_def(self.operation).roles.values()
        axes = range(values.ndim - 1) if is_depthwise else range(1, values.ndim)
        return np.asarray(values.sum(tuple(axes)))


def weights_input(operation: Operation) -> int | None:
    """Return the tensor at a layer's weights input, or None if the operator is not a layer."""
    slots = get_op_def(operation).layer_slots
    if not slots:
        return None
    _, weights_slot, _ = slots
    return operation.input(weights_slot)


def iter_layers(graph: Graph) -> Iterator[Layer]:
    """Yield the active signature's layers that have constant weights, in execution order."""
    for operation in filter(graph.entry_contains, execution_order(graph)):
        slots = get_op_def(operation).layer_slots
        if not slots:
            continue
        activation, weights, bias = map(operation.input, slots)
        if weights == OMITTED:
            continue
        stored_weights = find_stored_tensor(graph, weights)
        stored_bias = None if bias == OMITTED else find_stored_tensor(graph, bias)
        if graph.tensors[stored_weights].data is not None:
            yield Layer(operation, activation, stored_weights, stored_bias)


def match_layers(
    model: ModelState, other: ModelState, excluded_weights: Collection[int] = ()
) -> list[tuple[Layer, Layer]]:
    """Pair each layer of `model` with its counterpart in `other`, whatever their number types.

    Layers with `excluded_weights` are skipped. The list is empty if the two files are not the same
    network. Converters rename and reorder layers, so a layer's counterpart is the one with the most
    similar weights among those of the same type and shape.
    """
    other_layers = list(iter_layers(other.graph))
    unmatched = defaultdict[Hashable, dict[int, Array]](dict)
    for position, layer in enumerate(other_layers):
        unmatched[_type_and_shapes(other, layer)][position] = _unit_weights(other.graph, layer)
    pairs = []
    similarities = []
    for layer in iter_layers(model.graph):
        if layer.weights in excluded_weights:
            continue
        weights = _unit_weights(model.graph, layer)
        candidates = unmatched[_type_and_shapes(model, layer)]
        if not candidates:
            return []
        # Rounding lets the earliest of almost equally similar layers win.
        best = max(candidates, key=lambda position: round(float(weights @ candidates[position]), 3))
        similarities.append(weights @ candidates.pop(best))
        pairs.append((layer, other_layers[best]))
    model.release_mapped_pages()
    other.release_mapped_pages()
    return pairs if pairs and np.median(similarities) > _MIN_MEDIAN_SIMILARITY else []


def _type_and_shapes(state: ModelState, layer: Layer) -> Hashable:
    """Return the layer's operator type, weight shape and output shape without the batch axis."""
    weight_shape = state.graph.tensors[layer.weights].shape
    return layer.operation.kind, weight_shape, state.report.shapes[layer.output][1:]


def _unit_weights(graph: Graph, layer: Layer) -> Array:
    """Return the layer's first weights as a unit vector, for cosine similarity."""
    tensor = graph.tensors[layer.weights]
    if can_slice_rows(tensor):  # Decode only the rows that are compared.
        num_rows = 1 + _MAX_COMPARED_WEIGHTS * tensor.shape[0] // tensor.size
        tensor = slice_rows(tensor, slice(num_rows))
    values = real_values(tensor).reshape(-1)[:_MAX_COMPARED_WEIGHTS]
    return np.asarray(values / (np.linalg.norm(values) or 1))
