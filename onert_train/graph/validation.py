"""Validates a file's subgraphs: their tensor indices, their calls, and their size once inlined."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..errors import ModelError
from .ir import OMITTED, Graph, Operation
from .limits import MAX_CALL_DEPTH, MAX_OPERATORS, MAX_TENSORS
from .ops import find_op_def, get_op_def, op_label
from .ops.control_flow import ASSIGN, INLINED_KINDS, READ, Branches, Declaration, Loop, callees
from .traversal import execution_order

# The numbers of inputs and outputs.
_FIXED_ARITY = {"CALL_ONCE": (0, 0), "VAR_HANDLE": (0, 1), READ: (1, 1), ASSIGN: (2, 0)}


class _InlinedSize(NamedTuple):
    """The size of a subgraph, counting the subgraphs that it calls once for each call."""

    operators: int
    tensors: int
    call_depth: int


def check_subgraphs(subgraphs: Sequence[Graph], roots: Iterable[int]) -> None:
    """Raise ModelError if a subgraph is malformed, or inlining the `roots` would exceed a limit."""
    for number, graph in enumerate(subgraphs):
        try:
            _check_tensors(graph)
            execution_order(graph)  # Refuses cycles.
            for operation in graph.operations:
                if operation.kind in INLINED_KINDS:
                    _check_call(operation, subgraphs)
        except ModelError as error:
            prefix = f"in subgraph {number}, " if number else ""
            raise ModelError(f"{prefix}{error}") from None
    cache: dict[int, _InlinedSize] = {}
    sizes = [_inlined_size(subgraphs, root, cache, ()) for root in roots]
    _check_total(sum(size.operators for size in sizes), "operators", MAX_OPERATORS)
    _check_total(sum(size.tensors for size in sizes), "tensors", MAX_TENSORS)


def _check_total(total: int, noun: str, limit: int) -> None:
    if total > limit:
        raise ModelError(f"its calls add up to {total:,} {noun}; the limit is {limit:,}")


def _check_tensors(graph: Graph) -> None:
    """Check that indices are in range, and that each tensor that is read has exactly one source."""

    def check_indices(owner: str, indices: Iterable[int]) -> None:
        for index in indices:
            if not 0 <= index < len(graph.tensors):
                raise ModelError(
                    f"{owner} refers to tensor {index}, but there are {len(graph.tensors)}"
                )

    check_indices("the graph", (*graph.inputs, *graph.outputs))
    has_source = set(graph.inputs)
    if len(has_source) < len(graph.inputs):
        raise ModelError("the graph lists one input twice")
    for operation in graph.operations:
        check_indices(op_label(operation), (i for i in operation.inputs if i != OMITTED))
        check_indices(op_label(operation), operation.outputs)
        # A supported operator that neither calls a subgraph nor uses a variable.
        is_plain = find_op_def(operation) and operation.kind not in INLINED_KINDS
        if is_plain and (operation.input(0) == OMITTED or not operation.outputs):
            raise ModelError(f"{op_label(operation)} lacks its first input or its output")
        for index in operation.outputs:
            if index in has_source or graph.tensors[index].data is not None:
                raise ModelError(
                    f"{op_label(operation)} writes {graph.describe(index)}, which already has a "
                    "source"
                )
            has_source.add(index)
    for index, tensor in enumerate(graph.tensors):
        has_value = tensor.data is not None or tensor.variable or tensor.unreadable
        # Custom operators list their scratch memory as inputs.
        is_read = index in graph.outputs or any(find_op_def(op) for op, _ in graph.consumers[index])
        if is_read and index not in has_source and not has_value and tensor.size:
            raise ModelError(f"{graph.describe(index)} is read, but has no data and no producer")


def _check_call(operation: Operation, subgraphs: Sequence[Graph]) -> None:
    """Check a control-flow or variable operator's arity, and that of the subgraphs it calls."""
    if not _has_valid_arity(operation):
        raise ModelError(f"{op_label(operation)} lacks an input or output, or has one too many")
    op_def = get_op_def(operation)
    num_inputs = len(operation.inputs)
    if op_def.is_a(Branches):
        num_inputs -= 1  # The bodies do not get the condition.
    for position, number in enumerate(callees(operation)):
        if not 0 <= number < len(subgraphs):
            raise ModelError(
                f"{op_label(operation)} refers to subgraph {number}, but there are {len(subgraphs)}"
            )
        callee = subgraphs[number]
        if op_def.is_a(Declaration) and not callee.inputs:
            continue  # An initializer's outputs are ignored.
        is_condition = op_def.is_a(Loop) and position == 0
        num_outputs = 1 if is_condition else len(operation.outputs)
        if (len(callee.inputs), len(callee.outputs)) != (num_inputs, num_outputs):
            raise ModelError(
                f"{op_label(operation)} needs a subgraph with {num_inputs} inputs and "
                f"{num_outputs} "
                f"outputs, but subgraph {number} has {len(callee.inputs)} and {len(callee.outputs)}"
            )


def _has_valid_arity(operation: Operation) -> bool:
    num_inputs, num_outputs = len(operation.inputs), len(operation.outputs)
    op_def = get_op_def(operation)
    if OMITTED in operation.inputs:
        return False
    if operation.kind in _FIXED_ARITY:
        return (num_inputs, num_outputs) == _FIXED_ARITY[operation.kind]
    if op_def.is_a(Loop):
        return num_inputs == num_outputs > 0
    if not callees(operation):
        return False
    return num_inputs > 0 if op_def.is_a(Branches) else num_outputs > 0


def _inlined_size(
    subgraphs: Sequence[Graph],
    number: int,
    cache: dict[int, _InlinedSize],
    callers: tuple[int, ...],
) -> _InlinedSize:
    """Return the size of subgraph `number` once inlined. Refuse recursive or too deep calls."""
    if number in callers:
        chain = " -> ".join(map(str, (*callers[callers.index(number) :], number)))
        raise ModelError(f"its subgraphs call each other without end ({chain})")
    if number not in cache and len(callers) <= MAX_CALL_DEPTH:
        graph = subgraphs[number]
        called = (callee for operation in graph.operations for callee in callees(operation))
        sizes = [_inlined_size(subgraphs, callee, cache, (*callers, number)) for callee in called]
        cache[number] = _InlinedSize(
            operators=len(graph.operations) + sum(size.operators + 1 for size in sizes),
            tensors=len(graph.tensors) + sum(size.tensors for size in sizes),
            call_depth=max((size.call_depth + 1 for size in sizes), default=0),
        )
    if number not in cache or len(callers) + cache[number].call_depth > MAX_CALL_DEPTH:
        raise ModelError(f"its subgraphs call each other more than {MAX_CALL_DEPTH} deep")
    return cache[number]
