"""Channel rules: how each operator ties together the channels that pruning must remove at once.

Every output channel of a layer gets an id. An operator's rule says which ids its outputs carry,
and which parts of its constants go with them. An operator without a rule keeps all its channels.

Fang et al. 2023, "DepGraph: Towards Any Structural Pruning".
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.arrays import Array, Shape
from ..ir import OMITTED, Graph, Operation
from .base import ParameterRole, find_stored_tensor, get_op_def, is_stored_constant

KEPT = 0
"""The id of every channel that cannot be removed."""


class Channels(NamedTuple):
    """The channel id at each position along one axis of a tensor."""

    axis: int
    ids: Array


class ConstantSlice(NamedTuple):
    """An operator's constant input, which loses the positions of removed channels."""

    operation: Operation
    slot: int
    channels: Channels


class ChannelCount(NamedTuple):
    """An element of a static input, such as a shape, that counts the channels `ids`."""

    operation: Operation
    slot: int
    position: int
    ids: Array


class ChannelTracer:
    """Collects what the operators' rules say about a graph. Tensors are given by index."""

    def __init__(self, graph: Graph, shapes: Mapping[int, Shape]) -> None:
        self.graph = graph
        self.shapes = shapes
        self.channels: dict[int, Channels] = {}  # Of the activations that have any.
        self.slices: list[ConstantSlice] = []
        self.counts: list[ChannelCount] = []
        self.readers: list[Operation] = []  # The layers whose weights mix the channels of an input.
        self._parents = [KEPT]  # A union-find forest over the ids.

    def create_ids(self, count: int) -> Array:
        ids = np.arange(len(self._parents), len(self._parents) + count)
        self._parents += ids.tolist()
        return ids

    def tie(self, ids: Array, others: Array) -> None:
        """Make each channel stay or go together with its counterpart in `others`."""
        for pair in zip(ids.tolist(), others.tolist(), strict=True):
            low, high = sorted(map(self._find_root, pair))
            self._parents[high] = low

    def _find_root(self, channel: int) -> int:
        parents = self._parents
        while parents[channel] != channel:
            parents[channel] = parents[parents[channel]]
            channel = parents[channel]
        return channel

    def find_roots(self) -> Array:
        """Return, for each id, the lowest id that it is tied to."""
        return np.array([self._find_root(channel) for channel in range(len(self._parents))])

    def keep_ids(self, ids: Array) -> None:
        self.tie(ids, np.full(len(ids), KEPT))

    def keep(self, tensors: Iterable[int]) -> None:
        """Keep all channels of these tensors."""
        for index in tensors:
            if index in self.channels:
                self.keep_ids(self.channels[index].ids)

    def get_ids(self, index: int, axis: int) -> Array:
        """Return a tensor's ids along an axis. If its channels lie on another, they are kept."""
        shape = self.shapes[index]
        channels = self.channels.get(index)
        if channels and channels.axis == axis % len(shape):
            return channels.ids
        self.keep([index])
        return np.full(shape[axis], KEPT)

    def set_ids(self, index: int, axis: int, ids: Array) -> None:
        self.channels[index] = Channels(axis % len(self.shapes[index]), ids)

    def read_ints(self, operation: Operation, slot: int) -> list[int] | None:
        """Return the values of a static input, or None if the graph computes them."""
        index = operation.input(slot)
        data = None if index == OMITTED else self.graph.tensors[index].data
        return None if data is None else list(map(int, data.flat))

    def slice_constant(self, operation: Operation, slot: int, axis: int, ids: Array) -> None:
        """Remove a constant's positions along with the channels, or else keep the channels."""
        index = operation.input(slot)
        if index == OMITTED:
            return
        tensor = self.graph.tensors[find_stored_tensor(self.graph, index)]
        is_packed = tensor.positions is not None or tensor.stored_as
        has_blocks = tensor.quantization and tensor.quantization.block
        if tensor.data is None or is_packed or has_blocks or not tensor.shape:
            self.keep_ids(ids)
        else:
            channels = Channels(axis % len(tensor.shape), ids)
            self.slices.append(ConstantSlice(operation, slot, channels))

    def count_channels(self, operation: Operation, slot: int, position: int, ids: Array) -> None:
        """Shrink an element of a static input by one for each of these ids that is removed."""
        if self.read_ints(operation, slot) is None:
            self.keep_ids(ids)
        else:
            self.counts.append(ChannelCount(operation, slot, position, ids))


def pass_channels(tracer: ChannelTracer, operation: Operation) -> None:
    """Trace an operator that works on each element of its first input alone."""
    if channels := tracer.channels.get(operation.inputs[0]):
        tracer.channels[operation.outputs[0]] = channels


def pass_last_axis(tracer: ChannelTracer, operation: Operation) -> None:
    """Trace an operator that works on each channel of an NHWC image alone, such as a pooling."""
    tracer.set_ids(operation.outputs[0], -1, tracer.get_ids(operation.inputs[0], -1))


def tie_operands(tracer: ChannelTracer, operation: Operation) -> None:
    """Trace an element-wise operator with several operands, such as a residual sum."""
    traced = [index for index in operation.inputs if index in tracer.channels]
    if not traced:
        return
    widest = max(traced, key=lambda index: len(tracer.channels[index].ids))
    axis, ids = tracer.channels[widest]
    axis -= len(tracer.shapes[widest])  # Broadcasting aligns the last axes.
    if tracer.shapes[operation.outputs[0]][axis] != len(ids):
        tracer.keep(operation.inputs)
        return
    for slot, index in enumerate(operation.inputs):
        shape = tracer.shapes[index]
        if len(shape) < -axis or shape[axis] != len(ids):
            tracer.keep([index])  # It is broadcast over the channels.
        elif is_stored_constant(tracer.graph, index):
            tracer.slice_constant(operation, slot, axis, ids)
        else:
            tracer.tie(ids, tracer.get_ids(index, axis))
    tracer.set_ids(operation.outputs[0], axis, ids)


def trace_layer(tracer: ChannelTracer, operation: Operation) -> None:
    """Trace a layer whose weights have the output channels first and the input channels last."""
    op_def = get_op_def(operation)
    data_slot, weights_slot, bias_slot = op_def.layer_slots
    data, weights = operation.inputs[data_slot], operation.inputs[weights_slot]
    output = operation.outputs[0]
    is_depthwise = op_def.roles[weights_slot] is ParameterRole.DEPTHWISE_FILTER
    input_ids = tracer.get_ids(data, -1)
    num_outputs = tracer.shapes[output][-1]
    # Weights that several layers share would have to be untied.
    is_shared = any(
        len(tracer.graph.consumers[index]) > 1
        for index in (weights, find_stored_tensor(tracer.graph, weights))
    )
    is_grouped = not is_depthwise and tracer.shapes[weights][-1] != len(input_ids)
    if is_shared or is_grouped:
        tracer.keep([data, weights])
        return
    tracer.keep([weights, operation.input(bias_slot)])  # In case other layers compute them.
    if is_depthwise:
        output_ids = np.repeat(input_ids, num_outputs // len(input_ids))
        tracer.slice_constant(operation, weights_slot, -1, output_ids)
    else:
        output_ids = tracer.create_ids(num_outputs)
        tracer.slice_constant(operation, weights_slot, 0, output_ids)
        tracer.slice_constant(operation, weights_slot, -1, input_ids)
        tracer.readers.append(operation)
    tracer.slice_constant(operation, bias_slot, -1, output_ids)
    tracer.set_ids(output, -1, output_ids)


def trace_view(tracer: ChannelTracer, operation: Operation) -> None:
    """Trace an operator that only changes the shape. Flattening repeats the channels' ids."""
    source, output = operation.inputs[0], operation.outputs[0]
    if source not in tracer.channels:
        return
    axis, ids = tracer.channels[source]
    stride = math.prod(tracer.shapes[source][axis + 1 :])
    shape = tracer.shapes[output]
    for new_axis in reversed(range(len(shape))):
        new_stride = math.prod(shape[new_axis + 1 :])
        span = shape[new_axis] * new_stride
        if stride % new_stride == 0 and span % (len(ids) * stride) == 0:
            new_ids = np.resize(np.repeat(ids, stride // new_stride), shape[new_axis])
            tracer.set_ids(output, new_axis, new_ids)
            return
    tracer.keep([source])


def trace_extension(tracer: ChannelTracer, operation: Operation) -> None:
    """Trace an operator that lengthens some axes. If it repeats the channels, they are kept."""
    channels = tracer.channels.get(operation.inputs[0])
    if channels and tracer.shapes[operation.outputs[0]][channels.axis] == len(channels.ids):
        pass_channels(tracer, operation)
    else:
        tracer.keep(operation.inputs)


def split_ids(
    tracer: ChannelTracer, source: int, axis: int, outputs: Sequence[int]
) -> Sequence[Array]:
    """Trace a split along `axis`. Return each part's ids if that is the channel axis."""
    if source not in tracer.channels:
        return []
    channels = tracer.channels[source]
    if channels.axis != axis % len(tracer.shapes[source]):
        tracer.channels |= dict.fromkeys(outputs, channels)
        return []
    sizes = [tracer.shapes[output][axis] for output in outputs]
    parts = np.split(channels.ids, np.cumsum(sizes)[:-1])
    for output, part in zip(outputs, parts, strict=True):
        tracer.set_ids(output, axis, part)
    return parts
