"""Finds the quantized activations whose ranges must follow the weights during training.

An activation's scale and zero point define the range of values that it can hold. Two cases differ:

- Inner activations come before a trained layer. Training clamps them to their range, as the
  deployed model does, and updates the range a few times per run.
- Output activations come after the last trained layers, where no weights can compensate for
  clamping. Training does not clamp them, and measures their range at the end.

Tensors are given by index. A signature is one of the file's entry points (`graph.entries`), and
training runs only one. An operator's `ScaleConstraint` says how its integer kernel ties the scales
of its inputs and outputs: SAME means that they must be equal, and FREE that they are independent.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..graph.activation_ranges import quantized_bounds, same_quantization
from ..graph.ir import OMITTED, Graph, Quantization, Tensor
from ..graph.ops import get_op_def
from ..graph.ops.base import ScaleConstraint, ValueEffect
from ..graph.storage import scale_and_zero_point, widen_quantization
from ..graph.traversal import downstream_of, execution_order, upstream_of
from .layers import weights_input
from .parameters import WEIGHT_ROLES, Parameter

# The kinds of integer kernel that do not prescribe their output's scale.
_ADJUSTABLE_OUTPUT_SCALES = (ScaleConstraint.FREE, ScaleConstraint.CLAMPING, ScaleConstraint.SAME)
_RANGE_MARGIN = 1.1  # A deployed model sees values a little beyond those of the training data.


class RangeGroup(NamedTuple):
    """Tensors that must share one scale and zero point, and so are updated together."""

    members: list[int]
    measured: list[int]  # The activations, computed from the samples, that determine the range.


def find_output_range_groups(
    graph: Graph, outputs: Sequence[int], parameters: Sequence[Parameter]
) -> list[RangeGroup]:
    """Return the groups of activations between the last trained layers and `outputs`."""
    layers = {use.operation for p in parameters if p.role in WEIGHT_ROLES for use in p.uses}
    after_last_layers = upstream_of(graph, outputs, lambda operation: operation not in layers)
    return _find_groups(graph, outputs, parameters, after_last_layers)


def find_inner_range_groups(
    graph: Graph, outputs: Sequence[int], parameters: Sequence[Parameter]
) -> list[RangeGroup]:
    """Return the groups before the last trained layers, except those of the frozen backbone."""
    output_groups = find_output_range_groups(graph, outputs, parameters)
    output_tensors = {index for group in output_groups for index in group.members}
    affected = downstream_of(graph, {parameter.tensor for parameter in parameters})
    return [
        group
        for group in _find_groups(graph, outputs, parameters, upstream_of(graph, outputs))
        if output_tensors.isdisjoint(group.members) and affected.issuperset(group.measured)
    ]


def _find_groups(
    graph: Graph, outputs: Sequence[int], parameters: Sequence[Parameter], candidates: set[int]
) -> list[RangeGroup]:
    """Return the groups of those `candidates` that depend on both the samples and `parameters`."""
    trained = {parameter.tensor for parameter in parameters}
    activations = upstream_of(graph, outputs) & downstream_of(graph, graph.inputs)
    groups = []
    seen: set[int] = set()
    for index in sorted(candidates & activations & downstream_of(graph, trained), reverse=True):
        if index in seen:
            continue
        members = find_shared_scale_group(graph, index)
        seen.update(members)
        if members and trained.isdisjoint(members):
            groups.append(RangeGroup(members, [i for i in members if i in activations]))
    return groups + _groups_in_other_signatures(graph, groups)


def _groups_in_other_signatures(graph: Graph, groups: Sequence[RangeGroup]) -> list[RangeGroup]:
    """Return the groups in other signatures that take their range from one of `groups`.

    Training does not run those signatures, but it changes the weights that they share.
    """
    measured = {index: group.measured for group in groups for index in group.measured}
    measured_by_members = {
        frozenset(find_shared_scale_group(graph, other)): measured[index]
        for other, index in find_equivalent_tensors(graph, measured).items()
    }
    return [
        RangeGroup(sorted(members), sources)
        for members, sources in measured_by_members.items()
        if members
    ]


def find_equivalent_tensors(graph: Graph, tensors: Collection[int]) -> dict[int, int]:
    """Map tensors of other signatures to the one in `tensors` that is computed in the same way."""
    if not tensors or len(graph.entries) < 2:
        return {}
    numbers = _number_values(graph)
    tensor_by_number = {numbers[index]: index for index in tensors if index in numbers}
    return {
        index: tensor_by_number[number]
        for index, number in numbers.items()
        if number in tensor_by_number and not graph.entry_contains(graph.producers[index])
    }


def _number_values(graph: Graph) -> dict[int, int]:
    """Number the tensors after layers so that those computed in the same way get the same number.

    This is a compiler's value numbering, except that a layer is identified by its weights alone
    and that reshapes are ignored.
    """
    numbers: dict[int, int] = {}
    number_by_expression: dict[Hashable, int] = {}
    for operation in execution_order(graph):
        weights = weights_input(operation)
        operands = tuple(numbers[index] for index in operation.inputs if index in numbers)
        if weights is None and not operands:
            continue
        for position, index in enumerate(operation.outputs):
            if get_op_def(operation).effect is ValueEffect.RESHAPE:
                numbers[index] = operands[0]
            else:
                expression = operation.kind, position, operands if weights is None else weights
                next_number = len(number_by_expression)
                numbers[index] = number_by_expression.setdefault(expression, next_number)
    return numbers


def find_shared_scale_group(graph: Graph, start: int) -> list[int]:
    """Return the tensors that must share the quantization of `start`, including `start`.

    The list is empty if the tensor is not quantized to 8 or 16 bits, or if a kernel or another
    subgraph fixes its quantization.
    """
    tensor = graph.tensors[start]
    if not tensor.quantization or tensor.dtype.itemsize > 2:
        return []
    group = [start]
    for index in group:  # A breadth-first search: the list grows during the loop.
        neighbours = [graph.producers.get(index), *(op for op, _ in graph.consumers[index])]
        for operation in neighbours:
            if operation and get_op_def(operation).scale is ScaleConstraint.SAME:
                group += {
                    other
                    for other in (*operation.inputs, *operation.outputs)
                    if other != OMITTED
                    and other not in group
                    and same_quantization(graph.tensors[other], tensor)
                }
    # A pinned tensor is one that another subgraph relies on.
    if graph.pinned.isdisjoint(group) and all(_has_adjustable_scale(graph, i) for i in group):
        return group
    return []


def _has_adjustable_scale(graph: Graph, index: int) -> bool:
    """Return whether the kernels that write and read the tensor allow another scale for it."""
    producer = graph.producers.get(index)
    readers = [get_op_def(op) for op, _ in graph.consumers[index] if get_op_def(op).reads_values]
    if not producer:  # A constant, such as the operand of a Maximum, can be quantized again.
        is_constant = graph.tensors[index].data is not None
        return is_constant and all(op_def.scale is ScaleConstraint.SAME for op_def in readers)
    if any(op_def.scale is ScaleConstraint.UNKNOWN for op_def in readers):
        return False
    return get_op_def(producer).scale in _ADJUSTABLE_OUTPUT_SCALES


def narrow_range(tensor: Tensor, low: float, high: float) -> Quantization | None:
    """Return a quantization for just [low, high], if that leaves half of the range unused."""
    assert tensor.quantization is not None
    old_low, old_high, _ = quantized_bounds(tensor)
    low, high = low * _RANGE_MARGIN, high * _RANGE_MARGIN
    if tensor.dtype.itemsize > 1 or not 0 < high - low < (old_high - old_low) / 2:
        return None
    scale, zero_point = scale_and_zero_point(tensor, low, high)
    return replace(
        tensor.quantization,
        scale=np.full_like(tensor.quantization.scale, scale),
        zero_point=np.full_like(tensor.quantization.zero_point, zero_point),
    )


def widen_range(tensor: Tensor, low: float, high: float) -> Quantization:
    """Return a quantization for the activation whose range covers [low, high].

    The tensor's current quantization is returned if it covers that range to within one step.
    """
    old_low, old_high, step = quantized_bounds(tensor)
    low = low * _RANGE_MARGIN if low < old_low - step else old_low
    high = high * _RANGE_MARGIN if high > old_high + step else old_high
    return widen_quantization(tensor, np.array([low]), np.array([high]))
