"""Finds the groups of channels that pruning can remove, from the operators' channel rules.

A *channel* here is everything that must go at once: a filter of one or more layers, and its
slices of all tensors and constants after them. A *group* has the channels of the same tensors.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..graph.ir import Graph, Operation
from ..graph.ops import get_op_def
from ..graph.ops.channels import KEPT, ChannelCount, Channels, ChannelTracer, ConstantSlice
from ..graph.traversal import execution_order
from ..kernels.arrays import Array, Shape


@dataclass(frozen=True, eq=False)
class ChannelGroups:
    """A graph's removable channels, and where they occur. Tied channels share an id."""

    num_ids: int
    groups: Sequence[Array]  # The ids of each group.
    channels: Mapping[int, Channels]  # By activation.
    slices: Sequence[ConstantSlice]
    counts: Sequence[ChannelCount]
    readers: Sequence[Operation]  # The layers whose weights mix removable channels.


def find_channel_groups(graph: Graph, shapes: Mapping[int, Shape]) -> ChannelGroups:
    """Apply every operator's channel rule. Inputs, outputs and states keep their channels."""
    tracer = ChannelTracer(graph, shapes)
    for operation in execution_order(graph):
        rule = get_op_def(operation).channels
        if rule and graph.entry_contains(operation) and operation.within is None:
            rule(tracer, operation)
        else:
            tracer.keep(operation.inputs)
    tracer.keep(graph.pinned)
    tracer.keep(state.after for state in graph.states)
    tracer.keep(index for entry in graph.entries for index in entry.outputs)
    tracer.keep(graph.outputs)

    roots = tracer.find_roots()
    channels = {
        index: Channels(axis, roots[ids])
        for index, (axis, ids) in tracer.channels.items()
        if roots[ids].any()
    }
    slices = [
        item._replace(channels=Channels(item.channels.axis, roots[item.channels.ids]))
        for item in tracer.slices
        if roots[item.channels.ids].any()
    ]
    counts = [item._replace(ids=roots[item.ids]) for item in tracer.counts]
    readers = [op for op in tracer.readers if get_layer_input(op) in channels]
    return ChannelGroups(len(roots), _group(channels), channels, slices, counts, readers)


def get_layer_input(operation: Operation) -> int:
    """Return the activation that a layer reads."""
    return operation.inputs[get_op_def(operation).layer_slots[0]]


def _group(channels: Mapping[int, Channels]) -> list[Array]:
    """Return the ids in groups of those that occur in the same tensors equally often."""
    places = defaultdict[int, list[int]](list)
    for index, (_, ids) in channels.items():
        for channel in ids[ids != KEPT].tolist():
            places[channel].append(index)
    groups = defaultdict[tuple[int, ...], list[int]](list)
    for channel in sorted(places):
        groups[tuple(places[channel])].append(channel)
    return list(map(np.array, groups.values()))
