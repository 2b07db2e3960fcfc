"""Which ranges of quantized activations follow the trained weights.

Ahead of a trained layer, training runs through each tensor's clamp, and a range moves a few times
in a run. Behind the last ones nothing can make up for a clamp, so there training runs without one,
and the range is measured at the end.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..graph.ir import OMITTED, Graph, Quantization, Tensor
from ..graph.ops import rule_of
from ..graph.ops.base import Effect, Scale
from ..graph.ranges import quantized_bounds, same_quantization
from ..graph.storage import covering
from ..graph.structure import downstream_of, execution_order, upstream_of
from .parameters import WEIGHT_ROLES, Parameter

_CHOOSING = (Scale.FREE, Scale.CLAMPING, Scale.KEPT)
_MARGIN = 1.1  # Deployment meets values a little beyond the training data's.


class RangeGroup(NamedTuple):
    members: list[int]  # They must share one quantization.
    measured: list[int]  # Those that a run computes from its samples.


def open_groups(
    graph: Graph, outputs: Sequence[int], parameters: Sequence[Parameter]
) -> list[RangeGroup]:
    """Those behind the last trained layers."""
    layers = {use.operation for p in parameters if p.role in WEIGHT_ROLES for use in p.uses}
    last = upstream_of(graph, outputs, lambda operation: operation not in layers)
    return _groups(graph, outputs, parameters, last)


def inner_groups(
    graph: Graph, outputs: Sequence[int], parameters: Sequence[Parameter]
) -> list[RangeGroup]:
    """All others that the trained weights act on. The frozen front's stay."""
    last = {index for group in open_groups(graph, outputs, parameters) for index in group.members}
    moving = downstream_of(graph, {parameter.tensor for parameter in parameters})
    groups = _groups(graph, outputs, parameters, upstream_of(graph, outputs))
    return [g for g in groups if last.isdisjoint(g.members) and moving.issuperset(g.measured)]


def _groups(
    graph: Graph, outputs: Sequence[int], parameters: Sequence[Parameter], among: set[int]
) -> list[RangeGroup]:
    trained = {parameter.tensor for parameter in parameters}
    computed = upstream_of(graph, outputs) & downstream_of(graph, graph.inputs)
    groups, seen = [], set[int]()
    for index in sorted(among & computed & downstream_of(graph, trained), reverse=True):
        if index not in seen and (members := growing_together(graph, index)):
            seen.update(members)
            if trained.isdisjoint(members):
                groups.append(RangeGroup(members, [i for i in members if i in computed]))
    measured = {index: group.measured for group in groups for index in group.measured}
    twins = counterparts(graph, measured)
    others = {frozenset(growing_together(graph, i)): measured[own] for i, own in twins.items()}
    return groups + [RangeGroup(sorted(members), own) for members, own in others.items() if members]


def counterparts(graph: Graph, tensors: Collection[int]) -> dict[int, int]:
    """What other signatures compute in the same way from the same layers as these."""
    ways: dict[int, int] = {}
    numbers: dict[Hashable, int] = {}
    for operation in execution_order(graph) if tensors and graph.entries[1:] else ():
        rule, known = rule_of(operation), tuple(ways[i] for i in operation.inputs if i in ways)
        weights = tuple(map(operation.input, rule.layer_slots[1:2]))
        for position, index in enumerate(operation.outputs if known or weights else ()):
            way = operation.kind, position, weights, () if weights else known
            is_same = rule.effect is Effect.RESHAPE
            ways[index] = known[0] if is_same else numbers.setdefault(way, len(numbers))
    own = {ways[index]: index for index in tensors if index in ways}
    others = (i for i in ways if ways[i] in own and not graph.runs(graph.producers[i]))
    return {index: own[ways[index]] for index in others}


def growing_together(graph: Graph, start: int) -> list[int]:
    """The tensors that must share this one's quantization. None if that cannot change."""
    tensor = graph.tensors[start]
    if not tensor.quantization or tensor.dtype.itemsize > 2:
        return []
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
                    and same_quantization(graph.tensors[other], tensor)
                }
    is_free = graph.pinned.isdisjoint(group) and all(_has_free_scale(graph, i) for i in group)
    return group if is_free else []


def _has_free_scale(graph: Graph, index: int) -> bool:
    tensor, producer = graph.tensors[index], graph.producers.get(index)
    readers = [rule_of(op) for op, _ in graph.consumers[index] if rule_of(op).reads_values]
    if not producer:  # A constant can be stored anew, such as the operand of a Maximum.
        return tensor.data is not None and all(rule.scale is Scale.KEPT for rule in readers)
    is_bound = any(rule.scale is Scale.BOUND for rule in readers)
    return rule_of(producer).scale in _CHOOSING and not is_bound


def widened(tensor: Tensor, low: float, high: float) -> Quantization:
    """An activation's quantization, with its range grown to hold [low, high] if it does not."""
    old_low, old_high, step = quantized_bounds(tensor)
    low = low * _MARGIN if low < old_low - step else old_low
    high = high * _MARGIN if high > old_high + step else old_high
    return covering(tensor, np.array([low]), np.array([high]))
