"""Stores trained float weights back in the model's own number types.

Scales grow where the new values need it, within the constraints of the runtimes' integer kernels:
some tensors must keep their scale, and a bias's scale must be the input's times the weights'.

Tensors are given by index. A signature is one of the file's entry points (`graph.entries`).
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...graph.activation_ranges import implied_activations, with_activation
from ...graph.ir import OMITTED, Graph, Quantization, Tensor
from ...graph.ops import get_op_def
from ...graph.ops.base import ScaleConstraint
from ...graph.storage import quantization_for_values, real_values, with_values
from ...kernels.arrays import Array
from ..biases import bias_quantization

QuantizationOverrides = Mapping[int, tuple[float, int]]
"""Per-tensor (scale, zero point) pairs that override those of the file, by tensor index."""

_ACCEPTS_ANY_INPUT_SCALE = (
    ScaleConstraint.FREE,
    ScaleConstraint.CLAMPING,
    ScaleConstraint.FLOAT_OUTPUT,
)
# The largest magnitude of a quantized bias, by its size in bytes. Half of int32 leaves room for the
# products. With larger values in int64, the multiplier from the accumulator to the output would be
# too small for the kernels, and become 0.
_MAX_QUANTIZED_BIAS = {4: 2**30, 8: 2**34}
_BIAS_LIMIT_TOLERANCE = 1.5  # A bias may exceed that limit by this factor before a scale grows.


def can_rescale(graph: Graph, index: int) -> bool:
    """Return whether a quantized constant's scale can change independently of other tensors'."""
    # 32 or 64 bits mean a bias, whose scale is derived. Other subgraphs rely on a pinned tensor.
    if graph.tensors[index].dtype.itemsize >= 4 or index in graph.pinned:
        return False
    return all(
        get_op_def(operation).scale in _ACCEPTS_ANY_INPUT_SCALE
        or slot in get_op_def(operation).free_weights
        or not graph.tensors[operation.outputs[0]].quantization
        for operation, slot in graph.consumers[index]
    )


def with_quantization_overrides(graph: Graph, overrides: QuantizationOverrides) -> Graph:
    """Return the graph with these scales and zero points, and affected constants requantized."""
    if not overrides:
        return graph
    ranges = {
        index: Quantization(np.array([scale], np.float32), np.array([zero_point], np.int64))
        for index, (scale, zero_point) in overrides.items()
    }
    return requantize(graph, {}, ranges)


def requantize(
    graph: Graph, values: Mapping[int, Array], ranges: Mapping[int, Quantization]
) -> Graph:
    """Return the graph with new float `values` in its constants and new quantization `ranges`.

    Both are by tensor index. Each constant keeps its number type. Biases are requantized wherever
    the scale of their layer's input or weights changes.
    """
    values = _extend_to_duplicate_biases(graph, values)
    quantizations = _choose_quantizations(graph, values, ranges)
    changed = set(values)
    for index, quantization in quantizations.items():
        if quantization is not graph.tensors[index].quantization:
            changed.add(index)
    tensors = {}
    for index in changed:
        tensor = graph.tensors[index]
        if tensor.data is None:
            tensors[index] = replace(tensor, quantization=quantizations[index])
        else:
            array = values[index] if index in values else real_values(tensor)
            tensors[index] = with_values(tensor, array, quantizations.get(index))
    edited = graph.with_edits(tensors)
    return _preserve_implied_relus(graph, edited) if ranges else edited


def find_duplicate_biases(graph: Graph) -> dict[int, int]:
    """Map each copy of an integer layer's bias to the first copy, which maps to itself.

    Where signatures share a layer, each stores the bias again, in the scale of its own input.
    """
    if len(graph.entries) < 2:
        return {}
    first_bias_by_weights: dict[int, int] = {}
    duplicates = {}
    for _, weights, bias in _integer_layers(graph):
        first_bias = first_bias_by_weights.setdefault(weights, bias)
        copy, original = graph.tensors[bias], graph.tensors[first_bias]
        tolerance = sum(t.quantization.scale for t in (copy, original) if t.quantization)
        if np.allclose(real_values(copy), real_values(original), atol=tolerance):
            duplicates[bias] = first_bias
    return duplicates


def _extend_to_duplicate_biases(graph: Graph, values: Mapping[int, Array]) -> dict[int, Array]:
    """Return `values`, with each bias's values also assigned to its copies in other signatures."""
    duplicates = find_duplicate_biases(graph)
    by_first_bias = {duplicates[index]: values[index] for index in values if index in duplicates}
    copies = {i: by_first_bias[first] for i, first in duplicates.items() if first in by_first_bias}
    return copies | dict(values)


def _choose_quantizations(
    graph: Graph, values: Mapping[int, Array], ranges: Mapping[int, Quantization]
) -> dict[int, Quantization]:
    """Return `ranges`, plus the quantizations that weights and biases need to hold `values`."""
    tensors = graph.tensors
    quantizations = dict(ranges)
    for index, array in values.items():
        if tensors[index].quantization and can_rescale(graph, index):
            quantizations[index] = quantization_for_values(tensors[index], array)

    def current(index: int) -> Quantization:
        quantization = quantizations.get(index) or tensors[index].quantization
        assert quantization is not None
        return quantization

    updated = {*values, *ranges}
    for activation, weights, bias in _integer_layers(graph):
        if updated.isdisjoint((activation, weights, bias)):
            continue
        if tensors[weights].data is not None and can_rescale(graph, weights):
            bias_values = values[bias] if bias in values else real_values(tensors[bias])
            quantizations[weights] = _widen_weight_scales_for_bias(
                bias_values, tensors[bias], current(activation), current(weights)
            )
    # Layers may share weights, so the bias scales are derived once all weight scales are final.
    for activation, weights, bias in _integer_layers(graph):
        if any(current(i) is not tensors[i].quantization for i in (activation, weights)):
            quantizations[bias] = bias_quantization(current(activation), current(weights))
    return quantizations


def _integer_layers(graph: Graph) -> Iterator[Sequence[int]]:
    """Yield the input, weights and constant bias of each product that is computed in integers."""
    for operation in graph.operations:
        for slots in get_op_def(operation).products:
            indices = [operation.input(slot) for slot in slots]
            _, _, bias = indices
            is_integer = all(i != OMITTED and graph.tensors[i].quantization for i in indices)
            if is_integer and graph.tensors[bias].data is not None:
                yield indices


def _widen_weight_scales_for_bias(
    bias_values: Array, bias: Tensor, activation: Quantization, weights: Quantization
) -> Quantization:
    """Return the weights' quantization, with scales large enough for the bias to fit its type.

    The bias scale is proportional to the weight scale, so tiny weights can make a bias overflow.
    """
    largest = np.abs(bias_values).reshape(weights.scale.size, -1).max(axis=1)
    limit = _MAX_QUANTIZED_BIAS.get(bias.dtype.itemsize, math.inf)
    min_scale = largest / (float(activation.scale[0]) * limit)
    if (min_scale <= _BIAS_LIMIT_TOLERANCE * weights.scale).all():
        return weights
    return replace(weights, scale=np.maximum(weights.scale, min_scale).astype(np.float32))


def _preserve_implied_relus(before: Graph, after: Graph) -> Graph:
    """Add a fused ReLU wherever a range that began at 0 in `before` now lets negatives through.

    Such a range clipped negative values as a ReLU does. That ends when the range grows for another
    tensor that shares it.
    """
    still_implied = implied_activations(after)
    operations = [
        with_activation(after.producers[index], activation)
        for index, activation in implied_activations(before).items()
        if still_implied.get(index) != activation
    ]
    return after.with_edits({}, operations) if operations else after
