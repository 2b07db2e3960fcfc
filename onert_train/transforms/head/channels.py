"""Gives heads other output channels, made from their own, and resizes the decoding after them.

This serves heads whose channels are not just class scores: those of YOLOv5, and those for
keypoints. The *tail* is the operators after the heads. Tensors are given by index.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...errors import SettingsError
from ...graph.ir import OMITTED, Graph, Operation
from ...graph.ops import get_op_def, op_label
from ...graph.ops.base import ValueEffect, find_stored_tensor, replace_axis
from ...graph.ops.joining import Concatenation
from ...graph.ops.slicing import Slice, SplitV, StridedSlice, Transpose
from ...graph.ops.views import Reshape
from ...graph.storage import real_values, with_values
from ...kernels.arrays import Array, Shape
from ..graph_editor import GraphEditor
from .replace import set_layer_parameters
from .resize import resize_reshape


class ChannelMap(NamedTuple):
    """A head's new channels. Each is a weighted sum of the old ones, plus a bias."""

    weights: Array  # [new channels, old channels].
    bias: Array | float = 0


def map_channels(editor: GraphEditor, head: Operation, channels: ChannelMap) -> None:
    """Give a layer new filters and biases. A filter that is made of no old one is zero."""
    graph = editor.graph
    _, weights_slot, bias_slot = get_op_def(head).layer_slots

    def read(slot: int) -> Array:
        return real_values(graph.tensors[find_stored_tensor(graph, head.inputs[slot])])

    filters = np.tensordot(channels.weights, read(weights_slot), 1).astype(np.float32)
    bias = np.zeros(len(filters)) + channels.bias
    if head.input(bias_slot) != OMITTED:
        bias += channels.weights @ read(bias_slot).ravel()
    set_layer_parameters(editor, head, filters, bias.astype(np.float32), keeps_scale=True)


class _Growth(NamedTuple):
    """The axis of a tensor that changes its size, at its end."""

    axis: int
    amount: int


class TailResizer:
    """Follows the heads' channels through the tail, and edits its shapes and constants.

    The channels are either items of `item_size` values each, as keypoints are, or else several
    anchors whose values end in the classes.
    """

    def __init__(
        self, editor: GraphEditor, shapes: Mapping[int, Shape], item_size: int | None = None
    ) -> None:
        self._editor = editor
        self._shapes = shapes
        self._item_size = item_size
        self._growths: dict[int, _Growth] = {}

    def resize(self, channels: Mapping[Operation, int], tail: Sequence[Operation]) -> None:
        """Resize the outputs of the heads to these numbers of channels, and then the tail."""
        for head, count in channels.items():
            shape = self._shapes[head.outputs[0]]
            self._growths[head.outputs[0]] = _Growth(len(shape) - 1, count - shape[-1])
        for operation in tail:
            source = next((index for index in operation.inputs if index in self._growths), None)
            if source is not None and get_op_def(operation).reads_values:
                self._growths |= self._follow(operation, source)
        for index, (axis, amount) in self._growths.items():
            tensor = self._editor.graph.tensors[index]
            shape = self._shapes[index]
            size = shape[axis] + amount
            signature = tensor.signature and replace_axis(tensor.signature, axis, size)
            resized = replace(tensor, shape=replace_axis(shape, axis, size), signature=signature)
            self._editor.tensors[index] = resized

    def _follow(self, operation: Operation, source: int) -> dict[int, _Growth]:
        op_def = get_op_def(operation)
        axis, amount = self._growths[source]
        output = operation.outputs[0]
        rank = len(self._shapes[output])
        if op_def.is_a(Transpose):
            order = self._read_constant(operation, 1) % rank
            return {output: _Growth(order.tolist().index(axis), amount)}
        if op_def.is_a(Concatenation) and operation.options.get("axis", 0) % rank == axis:
            amounts = (self._growths[i].amount for i in operation.inputs if i in self._growths)
            return {output: _Growth(axis, sum(amounts))}
        if op_def.is_a(SplitV):
            return self._follow_split(operation, source)
        if op_def.is_a(Slice) or op_def.is_a(StridedSlice):
            return self._follow_slice(operation, source)
        if op_def.effect is ValueEffect.RESHAPE:
            return {output: self._follow_reshape(operation, source)}
        axis += rank - len(self._shapes[source])
        if self._shapes[output][axis] != self._shapes[source][self._growths[source].axis]:
            raise _make_error(operation)
        self._extend_operands(operation, axis - rank, amount)
        return {output: _Growth(axis, amount)}

    def _follow_reshape(self, operation: Operation, source: int) -> _Growth:
        """Items stay on the outer part of an axis that is split, and classes on the inner."""
        axis, amount = self._growths[source]
        before = self._shapes[source]
        after = self._shapes[operation.outputs[0]]
        skipped = 0 if self._item_size else 1
        axes = range(1, len(after)) if self._item_size else reversed(range(1, len(after)))
        for new_axis in axes:
            growth, remainder = divmod(after[new_axis] * amount, before[axis])
            is_aligned = math.prod(after[new_axis + skipped :]) == math.prod(
                before[axis + skipped :]
            )
            if is_aligned and not remainder:
                if get_op_def(operation).is_a(Reshape):
                    size = after[new_axis] + growth
                    resize_reshape(self._editor, operation, self._shapes, new_axis, size)
                return _Growth(new_axis, growth)
        raise _make_error(operation)

    def _follow_split(self, operation: Operation, source: int) -> dict[int, _Growth]:
        growth = self._growths[source]
        if self._read_constant(operation, 2)[0] % len(self._shapes[source]) != growth.axis:
            return dict.fromkeys(operation.outputs, growth)
        self._add_to_bound(operation, 1, len(operation.outputs) - 1, growth.amount)
        return {operation.outputs[-1]: growth}

    def _follow_slice(self, operation: Operation, source: int) -> dict[int, _Growth]:
        growth = self._growths[source]
        before = self._shapes[source]
        after = self._shapes[operation.outputs[0]]
        if len(after) != len(before):
            raise _make_error(operation)
        begin = self._read_constant(operation, 1)
        position = growth.axis  # In the slice's arguments, which may skip axes.
        if ellipsis := operation.options.get("ellipsis_mask", 0):
            first_skipped = ellipsis.bit_length() - 1
            if position >= first_skipped:
                position = max(first_skipped, position + len(begin) - len(before))
        is_whole = position >= len(begin) or ellipsis >> position & 1
        if not is_whole:
            is_from_start = operation.options.get("begin_mask", 0) >> position & 1
            start = 0 if is_from_start else begin[position] % before[growth.axis]
            if start + after[growth.axis] < before[growth.axis]:
                return {}  # It takes values before those that change.
            if not operation.options.get("end_mask", 0) >> position & 1:
                self._add_to_bound(operation, 2, position, growth.amount)
        return {operation.outputs[0]: growth}

    def _add_to_bound(self, operation: Operation, slot: int, position: int, amount: int) -> None:
        """Add to a size or an end, unless it already means all that remains."""
        values = self._read_constant(operation, slot).copy()
        if 0 < values[position] < np.iinfo(np.int32).max:
            values[position] += amount
            tensor = self._editor.graph.tensors[operation.inputs[slot]]
            self._editor.set_constant_input(operation, slot, replace(tensor, data=values))

    def _extend_operands(self, operation: Operation, axis_from_end: int, amount: int) -> None:
        """Resize the constants that have a value for each channel, by repeating their last item."""
        period = self._item_size or 1
        for slot, index in enumerate(operation.inputs):
            tensor = self._editor.graph.tensors[index]
            if tensor.data is None or len(tensor.shape) < -axis_from_end:
                continue
            size = tensor.shape[axis_from_end]
            if size > 1:
                last_item = np.arange(max(size - period, 0), size)
                positions = np.r_[:size, np.resize(last_item, max(amount, 0))][: size + amount]
                values = real_values(tensor).take(positions, axis_from_end)
                resized = with_values(replace(tensor, shape=values.shape, signature=None), values)
                self._editor.set_constant_input(operation, slot, resized)

    def _read_constant(self, operation: Operation, slot: int) -> Array:
        data = self._editor.graph.tensors[operation.inputs[slot]].data
        if data is None:
            raise _make_error(operation)
        return data.reshape(-1)


def _make_error(operation: Operation) -> SettingsError:
    return SettingsError(f"the new heads cannot be followed through {op_label(operation)}")


def remap_heads(
    graph: Graph,
    shapes: Mapping[int, Shape],
    maps: Mapping[Operation, ChannelMap],
    tail: Sequence[Operation],
    item_size: int | None = None,
) -> Graph:
    """Return the graph with new channels in these heads. `item_size` is as for `TailResizer`."""
    editor = GraphEditor(graph, edited_together=list(maps))
    for head, channels in maps.items():
        map_channels(editor, head, channels)
    counts = {head: len(channels.weights) for head, channels in maps.items()}
    TailResizer(editor, shapes, item_size).resize(counts, tail)
    return editor.build()
