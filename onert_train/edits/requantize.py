"""Puts trained values back into the file's types, within the runtimes' rules between scales."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..graph.ir import OMITTED, Graph, Quantization, Tensor
from ..graph.ops import rule_of
from ..graph.ops.base import Scale
from ..graph.ranges import implied_activations, with_activation
from ..graph.storage import fitted, holding, real_values
from ..kernels.arrays import Array
from .editor import bias_quantization

_READING_ANY = (Scale.FREE, Scale.CLAMPING, Scale.DROPPED)
# By the bias's bytes. Half of int32 leaves room for the products. With more codes in int64, the
# factor from the sums to the output would be too small for the kernels, and become 0.
_BIAS_CODES = {4: 2**30, 8: 2**34}


def may_rescale(graph: Graph, index: int) -> bool:
    """Whether a quantized constant's scale is its own, or is bound to another tensor's."""
    is_own = graph.tensors[index].dtype.itemsize < 4 and index not in graph.pinned
    return is_own and all(
        rule_of(op).scale in _READING_ANY
        or slot in rule_of(op).free_weights
        or not graph.tensors[op.outputs[0]].quantization
        for op, slot in graph.consumers[index]
    )


Grids = Mapping[int, tuple[float, int]]
"""A scale and a zero point for whole tensors, in place of the file's."""


def regridded(graph: Graph, grids: Grids) -> Graph:
    ranges = {
        index: Quantization(np.array([scale], np.float32), np.array([zero_point], np.int64))
        for index, (scale, zero_point) in grids.items()
    }
    return store(graph, {}, ranges) if grids else graph


def store(graph: Graph, values: Mapping[int, Array], ranges: Mapping[int, Quantization]) -> Graph:
    """The graph with these real values in its constants, and with these new ranges."""
    old, values, scales = graph.tensors, _with_twins(graph, values), dict(ranges)
    for index, array in values.items():
        if old[index].quantization and may_rescale(graph, index):
            scales[index] = fitted(old[index], array)

    def grid(index: int) -> Quantization:
        quantization = scales.get(index) or old[index].quantization
        assert quantization is not None
        return quantization

    touched = {*values, *ranges}
    layers = [layer for layer in _integer_layers(graph) if touched.intersection(layer)]
    for data, weights, bias in layers:
        if old[weights].data is not None and may_rescale(graph, weights):
            offsets = values[bias] if bias in values else real_values(old[bias])
            scales[weights] = _with_room_for(offsets, old[bias], grid(data), grid(weights))
    for data, weights, bias in _integer_layers(graph):
        if any(grid(index) is not old[index].quantization for index in (data, weights)):
            scales[bias] = bias_quantization(grid(data), grid(weights))
    tensors = {}
    for index in {*values, *(i for i in scales if scales[i] is not old[i].quantization)}:
        if old[index].data is None:
            tensors[index] = replace(old[index], quantization=scales[index])
        else:
            array = values[index] if index in values else real_values(old[index])
            tensors[index] = holding(old[index], array, scales.get(index))
    edited = graph.edited(tensors)
    return _keeping_activations(graph, edited) if ranges else edited


def twin_biases(graph: Graph) -> dict[int, int]:
    """Each signature has a shared layer's bias in the scale of its own data. Gives the first's."""
    first, twins = dict[int, int](), {}
    for _, weights, bias in _integer_layers(graph) if graph.entries[1:] else ():
        pair = graph.tensors[bias], graph.tensors[first.setdefault(weights, bias)]
        step = sum(tensor.quantization.scale for tensor in pair if tensor.quantization)
        if np.allclose(real_values(pair[0]), real_values(pair[1]), atol=step):
            twins[bias] = first[weights]
    return twins


def _with_twins(graph: Graph, values: Mapping[int, Array]) -> dict[int, Array]:
    twins = twin_biases(graph)
    changed = {twins[index]: values[index] for index in values if index in twins}
    return {i: changed[first] for i, first in twins.items() if first in changed} | dict(values)


def _integer_layers(graph: Graph) -> Iterator[Sequence[int]]:
    """The data, weights and constant bias of each product that is computed in integers."""
    for operation in graph.operations:
        for slots in rule_of(operation).products:
            indices = [operation.input(slot) for slot in slots]
            is_integer = all(i != OMITTED and graph.tensors[i].quantization for i in indices)
            if is_integer and graph.tensors[indices[-1]].data is not None:
                yield indices


def _with_room_for(
    values: Array, bias: Tensor, data: Quantization, weights: Quantization
) -> Quantization:
    """A channel with tiny weights needs a larger scale before its bias fits."""
    largest = np.abs(values).reshape(weights.scale.size, -1).max(axis=1)
    needed = largest / (float(data.scale[0]) * _BIAS_CODES.get(bias.dtype.itemsize, math.inf))
    if (needed <= 1.5 * weights.scale).all():
        return weights
    return replace(weights, scale=np.maximum(weights.scale, needed).astype(np.float32))


def _keeping_activations(before: Graph, after: Graph) -> Graph:
    """Spells out a ReLU that a range held, if that range has grown past it for a neighbour."""
    still = implied_activations(after)
    operations = [
        with_activation(after.producers[index], activation)
        for index, activation in implied_activations(before).items()
        if still.get(index) != activation
    ]
    return after.edited({}, operations) if operations else after
