"""Checks of the graph's wiring, and walks over it."""

import heapq
from collections.abc import Callable, Iterable

from ..errors import ModelError
from .ir import OMITTED, Graph, Operation
from .ops import RULES, label, rule_of


def execution_order(graph: Graph) -> list[Operation]:
    """File order where that is valid. Refuses bad indices, missing sources and cycles."""
    _check_wiring(graph)
    position = {operation: i for i, operation in enumerate(graph.operations)}
    waiting = {
        operation: sum(tensor in graph.producers for tensor in operation.inputs)
        for operation in graph.operations
    }
    ready = [position[operation] for operation, count in waiting.items() if not count]
    order = []
    while ready:
        order.append(graph.operations[heapq.heappop(ready)])
        for tensor in order[-1].outputs:
            for consumer, _ in graph.consumers[tensor]:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    heapq.heappush(ready, position[consumer])
    for operation, count in waiting.items():
        if count:
            raise ModelError(f"{label(operation)} is in or behind a cycle")
    return order


def _check_wiring(graph: Graph) -> None:
    def check_indices(owner: str, indices: Iterable[int]) -> None:
        for index in indices:
            if not 0 <= index < len(graph.tensors):
                raise ModelError(
                    f"{owner} refers to tensor {index}, but there are {len(graph.tensors)}"
                )

    if not graph.inputs or not graph.outputs:
        raise ModelError("the graph has no input or no output")
    check_indices("the graph", (*graph.inputs, *graph.outputs))
    filled = set(graph.inputs)
    if len(filled) < len(graph.inputs):
        raise ModelError("the graph lists one input twice")
    for operation in graph.operations:
        check_indices(label(operation), (i for i in operation.inputs if i != OMITTED))
        check_indices(label(operation), operation.outputs)
        if operation.kind in RULES and (operation.input(0) == OMITTED or not operation.outputs):
            raise ModelError(f"{label(operation)} lacks its first input or its output")
        for index in operation.outputs:
            if index in filled or graph.tensors[index].data is not None:
                raise ModelError(
                    f"{label(operation)} writes {graph.describe(index)}, which already has a source"
                )
            filled.add(index)
    for index, tensor in enumerate(graph.tensors):
        has_value = tensor.data is not None or tensor.variable or tensor.unreadable
        # Custom operators list their scratch memory as inputs.
        is_read = index in graph.outputs or any(
            op.kind in RULES for op, _ in graph.consumers[index]
        )
        if is_read and index not in filled and not has_value and tensor.size:
            raise ModelError(f"{graph.describe(index)} is read, but has no data and no producer")


def upstream_of(
    graph: Graph,
    tensors: Iterable[int],
    passes: Callable[[Operation], bool] = lambda operation: True,
) -> set[int]:
    """These tensors and all that they are computed from, through the operations that pass."""
    found: set[int] = set()
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        if tensor != OMITTED and tensor not in found:
            found.add(tensor)
            producer = graph.producers.get(tensor)
            if producer and passes(producer):
                pending += producer.inputs
    return found


def downstream_of(graph: Graph, tensors: Iterable[int]) -> set[int]:
    """These tensors and all that is computed from their values."""
    found = set(tensors)
    pending = list(found)
    while pending:
        for operation, _ in graph.consumers[pending.pop()]:
            if rule_of(operation).reads_values:
                pending += set(operation.outputs) - found
                found.update(operation.outputs)
    return found


def operations_for(graph: Graph, outputs: Iterable[int]) -> list[Operation]:
    """The operations that these tensors need, in execution order."""
    needed = upstream_of(graph, outputs)
    return [op for op in execution_order(graph) if needed.intersection(op.outputs)]
