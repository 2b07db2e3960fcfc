"""Puts trained values back into the file's types, within the runtimes' rules between scales."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..compiler.lowering import quantized_bounds, same_quantization
from ..graph.ir import OMITTED, Graph, Operation, Quantization, Tensor
from ..graph.ops import rule_of
from ..graph.ops.base import Effect, Scale
from ..graph.storage import covering, fitted, holding, real_values
from ..graph.structure import upstream_of
from ..kernels.arrays import Array
from .editor import bias_quantization

_FREE = (Scale.FREE, Scale.CLAMPING)
_READING_ANY = (*_FREE, Scale.DROPPED)
_BIAS_CODES = 2**30  # Half of int32, which leaves room for the products.
_RANGE_MARGIN = 1.1  # Deployment meets values a little beyond the training data's.


def may_rescale(graph: Graph, index: int) -> bool:
    """Whether a quantized constant's scale is its own, or is bound to another tensor's."""
    return graph.tensors[index].dtype.itemsize < 4 and all(
        rule_of(op).scale in _READING_ANY or not graph.tensors[op.outputs[0]].quantization
        for op, _ in graph.consumers[index]
    )


def store(graph: Graph, values: Mapping[int, Array], ranges: Mapping[int, Quantization]) -> Graph:
    """The graph with these real values in its constants, and these quantizations of activations."""
    tensors = {i: replace(graph.tensors[i], quantization=ranges[i]) for i in ranges}
    scales = {
        index: fitted(graph.tensors[index], array)
        for index, array in values.items()
        if graph.tensors[index].quantization and may_rescale(graph, index)
    }
    values = dict(values)
    layers = [
        indices
        for operation in graph.operations
        if (indices := _integer_layer(graph, operation))
        and any(index in values or index in ranges for index in indices)
    ]
    for data, weights, bias in layers:
        values.setdefault(bias, real_values(graph.tensors[bias]))
        scale = scales.get(weights) or graph.tensors[weights].quantization
        assert scale is not None
        wider = _with_room_for(values[bias], tensors.get(data, graph.tensors[data]), scale)
        if wider is not scale and may_rescale(graph, weights):
            values.setdefault(weights, real_values(graph.tensors[weights]))
            scales[weights] = wider
    for data, weights, bias in layers:
        old = graph.tensors[weights].quantization
        scale = scales.get(weights, old)
        if scale and (data in ranges or scale is not old):
            scales[bias] = bias_quantization(tensors.get(data, graph.tensors[data]), scale)
    for index, array in values.items():
        tensors[index] = holding(graph.tensors[index], array, scales.get(index))
    return graph.edited(tensors)


def _integer_layer(graph: Graph, operation: Operation) -> Sequence[int]:
    """The data, weights and bias of a layer that computes in integers."""
    indices = [operation.input(slot) for slot in rule_of(operation).layer_slots]
    if not indices or OMITTED in indices or any(graph.tensors[i].data is None for i in indices[1:]):
        return ()
    return indices if all(graph.tensors[index].quantization for index in indices) else ()


def _with_room_for(bias: Array, data: Tensor, weights: Quantization) -> Quantization:
    """A channel with tiny weights needs a larger scale before its bias fits into int32."""
    assert data.quantization is not None
    if data.dtype.itemsize > 1:
        return weights
    largest = np.abs(bias).reshape(weights.scale.size, -1).max(axis=1)
    needed = largest / (float(data.quantization.scale[0]) * _BIAS_CODES)
    if (needed <= 2 * weights.scale).all():
        return weights
    return replace(weights, scale=np.maximum(weights.scale, needed).astype(np.float32))


def output_groups(graph: Graph, outputs: Sequence[int]) -> list[list[int]]:
    """The quantized results of the last layers, in groups that must share one scale.

    Inside the network, training runs through each tensor's clamp, so the weights learn to fit the
    ranges. New labels can move the outputs anywhere, so their ranges follow the weights instead.
    """
    groups: list[list[int]] = []
    for index in sorted(upstream_of(graph, outputs, _is_epilogue), reverse=True):
        tensor = graph.tensors[index]
        is_8_bit = tensor.quantization and tensor.dtype.itemsize == 1
        if is_8_bit and not any(index in group for group in groups):
            group = _scale_group(graph, index)
            if all(_has_free_scale(graph, member) for member in group):
                groups.append(group)
    return groups


def _is_epilogue(operation: Operation) -> bool:
    """Whether it only moves, converts or squashes what the last layer has computed."""
    rule = rule_of(operation)
    converts = rule.effect is Effect.ENCODE or rule.scale is Scale.DROPPED
    return converts or rule.scale is Scale.KEPT or rule.effect is Effect.SQUASH


def _scale_group(graph: Graph, start: int) -> list[int]:
    group = [start]
    for index in group:
        around = [graph.producers.get(index), *(op for op, _ in graph.consumers[index])]
        for operation in around:
            if operation and rule_of(operation).scale is Scale.KEPT:
                group += {
                    other
                    for other in (*operation.inputs, *operation.outputs)
                    if other != OMITTED
                    and other not in group
                    and same_quantization(graph.tensors[other], graph.tensors[start])
                }
    return group


def _has_free_scale(graph: Graph, index: int) -> bool:
    producer = graph.producers.get(index)
    if not producer or rule_of(producer).scale not in (*_FREE, Scale.KEPT):
        return False
    return all(rule_of(reader).scale is not Scale.BOUND for reader, _ in graph.consumers[index])


def widened(tensor: Tensor, low: float, high: float) -> Quantization:
    """An activation's quantization, with its range grown to hold [low, high] if it does not."""
    old_low, old_high, step = quantized_bounds(tensor)
    low = low * _RANGE_MARGIN if low < old_low - step else old_low
    high = high * _RANGE_MARGIN if high > old_high + step else old_high
    return covering(tensor, np.array([low]), np.array([high]))
