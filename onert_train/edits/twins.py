"""Finds the layers that two files of one network have in common, whatever their number types."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..graph.ir import OMITTED, Graph, Operation
from ..graph.ops import rule_of
from ..graph.ops.base import Role
from ..graph.storage import has_whole_rows, real_values, rows_of
from ..graph.structure import execution_order
from ..kernels.arrays import Array
from ..state import ModelState
from .parameters import stored_constant

_COMPARED, _ALIKE = 1 << 14, 0.5


class Layer(NamedTuple):
    operation: Operation
    data: int
    weights: int  # As stored.
    bias: int | None

    @property
    def output(self) -> int:
        return self.operation.outputs[0]

    def per_filter(self, values: Array) -> Array:
        """The sums of an array like its weights."""
        is_depthwise = Role.DEPTHWISE_FILTER in rule_of(self.operation).roles.values()
        axes = range(values.ndim - 1) if is_depthwise else range(1, values.ndim)
        return np.asarray(values.sum(tuple(axes)))


def layers_of(graph: Graph) -> Iterator[Layer]:
    """Those of this entry that have constant weights, in the order in which they run."""
    for operation in filter(graph.runs, execution_order(graph)):
        if slots := rule_of(operation).layer_slots:
            data, *constants = map(operation.input, slots)
            weights, bias = (None if i == OMITTED else stored_constant(graph, i) for i in constants)
            if weights is not None and graph.tensors[weights].data is not None:
                yield Layer(operation, data, weights, bias)


def _direction(graph: Graph, layer: Layer) -> Array:
    tensor = graph.tensors[layer.weights]
    if has_whole_rows(tensor):
        tensor = rows_of(tensor, slice(1 + _COMPARED * tensor.shape[0] // tensor.size))
    values = real_values(tensor).reshape(-1)[:_COMPARED]
    return np.asarray(values / (np.linalg.norm(values) or 1))


def twin_layers(
    model: ModelState, other: ModelState, but: Collection[int] = ()
) -> list[tuple[Layer, Layer]]:
    """A partner for each of the model's layers `but` those with these weights, or else none.

    Converters rename and reorder, so among layers of one form the most similar weights decide.
    """

    def form(state: ModelState, layer: Layer) -> Hashable:
        shapes = state.graph.tensors[layer.weights].shape, state.survey.shapes[layer.output][1:]
        return layer.operation.kind, shapes

    free, pairs, likenesses = defaultdict[Hashable, dict[int, Array]](dict), [], []
    theirs = list(layers_of(other.graph))
    for position, layer in enumerate(theirs):
        free[form(other, layer)][position] = _direction(other.graph, layer)
    for layer in (layer for layer in layers_of(model.graph) if layer.weights not in but):
        own, partners = _direction(model.graph, layer), free[form(model, layer)]
        if not partners:
            return []
        best = max(partners, key=lambda position: round(float(own @ partners[position]), 3))
        likenesses.append(own @ partners.pop(best))
        pairs.append((layer, theirs[best]))
    model.release_file()
    other.release_file()
    return pairs if pairs and np.median(likenesses) > _ALIKE else []
