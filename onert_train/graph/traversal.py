"""Graph traversals: execution order, and the tensors upstream and downstream of others."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from ..errors import ModelError
from .ir import OMITTED, Graph, Operation
from .ops import get_op_def, op_label


def execution_order(graph: Graph) -> list[Operation]:
    """Return the operations in topological order, as close to file order as possible.

    Raises ModelError if the graph has a cycle.
    """
    position = {operation: i for i, operation in enumerate(graph.operations)}
    num_pending_inputs = {
        operation: sum(tensor in graph.producers for tensor in operation.inputs)
        for operation in graph.operations
    }
    ready = [position[operation] for operation, count in num_pending_inputs.items() if not count]
    order = []
    while ready:
        order.append(graph.operations[heapq.heappop(ready)])
        for tensor in order[-1].outputs:
            for consumer, _ in graph.consumers[tensor]:
                num_pending_inputs[consumer] -= 1
                if not num_pending_inputs[consumer]:
                    heapq.heappush(ready, position[consumer])
    for operation, count in num_pending_inputs.items():
        if count:
            raise ModelError(f"{op_label(operation)} is in or behind a cycle")
    return order


def upstream_of(
    graph: Graph,
    tensors: Iterable[int],
    passes: Callable[[Operation], bool] = lambda operation: True,
    through_time: bool = True,
    ends: Collection[int] = (),
) -> set[int]:
    """Return these tensors and all the tensors that they are computed from.

    The search goes only through operations for which `passes` is true, and stops at `ends`. With
    `through_time`, it follows recurrent states into the previous time step.
    """
    reached: set[int] = set()
    pending = list(tensors)
    previous_step = dict(graph.states if through_time else ())
    while pending:
        tensor = pending.pop()
        if tensor != OMITTED and tensor not in reached:
            reached.add(tensor)
            producer = graph.producers.get(tensor)
            if tensor not in ends and (producer is None or passes(producer)):
                pending += graph.links.get(tensor, producer.inputs if producer else ())
            pending.append(previous_step.get(tensor, OMITTED))
    return reached


def downstream_of(graph: Graph, tensors: Iterable[int], with_gradient: bool = False) -> set[int]:
    """Return these tensors and all the tensors that are computed from their values.

    With `with_gradient`, the search follows only differentiable operations and tensors.
    """
    dependents = defaultdict[int, list[int]](list)
    for tensor, sources in graph.links.items():
        for source in sources:
            dependents[source].append(tensor)
    for state in graph.states:
        dependents[state.after].append(state.before)
    reached = set(tensors)
    pending = list(reached)
    while pending:
        tensor = pending.pop()
        readers = (op for op, _ in graph.consumers[tensor] if get_op_def(op).reads_values)
        readers = (op for op in readers if get_op_def(op).gradient or not with_gradient)
        results = {i for op in readers for i in op.outputs if i not in graph.links}
        results.update(dependents.get(tensor, ()))
        if with_gradient:
            results = {index for index in results if graph.tensors[index].is_differentiable}
        pending += results - reached
        reached |= results
    return reached


def operations_for(graph: Graph, outputs: Iterable[int]) -> list[Operation]:
    """Return the operations that are needed to compute `outputs`, in execution order."""
    needed = upstream_of(graph, outputs)
    return [op for op in execution_order(graph) if needed.intersection(op.outputs)]
