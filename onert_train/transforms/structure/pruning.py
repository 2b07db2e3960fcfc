"""Removes channels from a graph: structured pruning, after which every layer is still dense."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...analysis.channel_groups import ChannelGroups
from ...graph.ir import Graph, Operation, Tensor
from ...graph.ops.base import replace_axis
from ...kernels.arrays import Array, Shape
from ..graph_editor import GraphEditor
from .editing import get_stored_constant, set_constant, with_ints, with_shape


def remove_channels(
    graph: Graph, shapes: Mapping[int, Shape], groups: ChannelGroups, is_kept: Array
) -> Graph:
    """Return the graph with only the channels whose ids `is_kept` marks. Indices stay the same."""
    constants: dict[tuple[Operation, int], Tensor] = {}

    def get_constant(operation: Operation, slot: int) -> Tensor:
        return constants.get((operation, slot)) or get_stored_constant(graph, operation, slot)

    for operation, slot, (axis, ids) in groups.slices:
        if not is_kept[ids].all():
            constants[operation, slot] = _select(get_constant(operation, slot), axis, is_kept[ids])
    for operation, slot, position, ids in groups.counts:
        if removed := np.count_nonzero(~is_kept[ids]):
            tensor = get_constant(operation, slot)
            values = np.array(tensor.data)
            values.flat[position] -= removed
            constants[operation, slot] = with_ints(tensor, values)

    editor = GraphEditor(graph)
    for (operation, slot), tensor in constants.items():
        set_constant(editor, operation, slot, tensor)
    for index, (axis, ids) in groups.channels.items():
        if graph.tensors[index].shape:
            shape = replace_axis(shapes[index], axis, int(is_kept[ids].sum()))
            tensor = graph.tensors[index]
            editor.tensors[index] = _with_channels(tensor, shape, axis)
    return editor.build()


def _with_channels(tensor: Tensor, shape: Shape, axis: int) -> Tensor:
    """Return an activation with this shape. Its dynamic axes, such as a height, stay dynamic."""
    if not (tensor.dynamic_axes and tensor.signature and len(tensor.shape) == len(shape)):
        return with_shape(tensor, shape)
    return replace(
        tensor,
        shape=replace_axis(tensor.shape, axis, shape[axis]),
        signature=replace_axis(tensor.signature, axis, shape[axis]),
    )


def _select(tensor: Tensor, axis: int, mask: Array) -> Tensor:
    """Return the slices of a constant that `mask` marks, with their stored values and scales."""
    assert tensor.data is not None
    data = np.compress(mask, tensor.data.reshape(tensor.shape), axis)
    quantization = tensor.quantization
    is_per_channel = quantization and quantization.scale.size > 1
    if quantization and is_per_channel and (quantization.axis == axis or data.ndim == 1):
        scale, zero_point = quantization.scale[mask], quantization.zero_point[mask]
        quantization = replace(quantization, scale=scale, zero_point=zero_point)
    return replace(tensor, shape=data.shape, signature=None, data=data, quantization=quantization)
