"""Finds the constants and resource variables that several subgraphs share.

A resource variable is TensorFlow's mutable variable. Operators reach it through a *handle*, the
output of a VAR_HANDLE operator.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import ModelError
from ..kernels.arrays import Array
from .ir import Graph, Operation, Tensor
from .ops import get_op_def, op_label
from .ops.control_flow import ASSIGN, INLINED_KINDS, READ, Branches, Loop, callees
from .traversal import execution_order

Variable = tuple[bytes, bytes]
"""A resource variable, identified by its container and its name."""

# Unequal constants with one fingerprint are rare. This limit keeps them from taking quadratic time.
_MAX_COMPARISONS = 8


class FileLocation(NamedTuple):
    """The location of a tensor or an operator in the file: its subgraph and its index there."""

    subgraph: int
    number: int


def equal_constants(subgraphs: Mapping[int, Graph]) -> Iterator[list[FileLocation]]:
    """Yield the locations of each real-valued constant that is in more than one subgraph."""
    by_fingerprint = defaultdict[Hashable, list[list[FileLocation]]](list)

    def tensor_at(place: FileLocation) -> Tensor:
        return subgraphs[place.subgraph].tensors[place.number]

    for subgraph, graph in subgraphs.items():
        for number, tensor in enumerate(graph.tensors):
            if tensor.data is not None and tensor.is_real and not tensor.variable:
                groups = by_fingerprint[_fingerprint(tensor)]
                for group in groups[-_MAX_COMPARISONS:]:
                    if _are_equal(tensor_at(group[0]), tensor):
                        group.append(FileLocation(subgraph, number))
                        break
                else:
                    groups.append([FileLocation(subgraph, number)])
    for groups in by_fingerprint.values():
        yield from (group for group in groups if group[0].subgraph != group[-1].subgraph)


def _fingerprint(tensor: Tensor) -> Hashable:
    """Return a key that equal constants share. It reads only the two ends of the data."""
    assert tensor.data is not None
    values = tensor.data.reshape(-1)
    quantization = tensor.quantization
    ends = values[:64].tobytes(), values[-64:].tobytes()
    scales = quantization and (
        quantization.axis,
        quantization.block,
        quantization.scale[:64].tobytes(),
    )
    return tensor.type_name, tensor.shape, tensor.unreadable, ends, scales


def _are_equal(a: Tensor, b: Tensor) -> bool:
    pairs = [(a.data, b.data), (a.positions, b.positions)]
    if a.quantization and b.quantization:
        pairs.append((a.quantization.scale, b.quantization.scale))
        pairs.append((a.quantization.zero_point, b.quantization.zero_point))
    return all(_are_equal_arrays(x, y) for x, y in pairs)


def _are_equal_arrays(a: Array | None, b: Array | None) -> bool:
    if a is None or b is None:
        return a is b
    # Views of the same memory need not be read.
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b)


class Access(NamedTuple):
    """A read or a write of a resource variable."""

    variable: Variable
    value: Tensor | None  # What is read or assigned; None if an unknown operator takes the handle.
    writes: bool


def variable_of(handle: Operation) -> Variable:
    """Return the variable that a VAR_HANDLE operation refers to."""
    return handle.options.get("container") or b"", handle.options.get("shared_name") or b""


def find_accesses(
    subgraphs: Sequence[Graph], number: int, operands: Sequence[Variable | None] = ()
) -> Iterator[Access]:
    """Yield each variable access in subgraph `number` and in the subgraphs that it calls.

    `operands` has, for each input of the subgraph, the variable that it is a handle of, or None.
    """
    graph = subgraphs[number]
    if not any(operands) and not any(
        operation.kind in INLINED_KINDS for operation in graph.operations
    ):
        return
    handles = dict(zip(graph.inputs, operands, strict=False))
    for operation in execution_order(graph):
        variables = [handles.get(index) for index in operation.inputs]
        op_def = get_op_def(operation)
        if operation.kind == "VAR_HANDLE":
            handles[operation.outputs[0]] = variable_of(operation)
        elif operation.kind in (READ, ASSIGN):
            if variables[0] is None:
                raise ModelError(f"{op_label(operation)} has no variable's handle as its input 0")
            is_write = operation.kind == ASSIGN
            value = operation.inputs[1] if is_write else operation.outputs[0]
            yield Access(variables[0], graph.tensors[value], is_write)
        elif operation.kind not in INLINED_KINDS:
            yield from (Access(variable, None, writes=True) for variable in variables if variable)
        elif operation.kind != "CALL_ONCE":
            # A branch's first input is its condition, which the bodies do not get.
            arguments = variables[1:] if op_def.is_a(Branches) else variables
            for callee in callees(operation):
                yield from find_accesses(subgraphs, callee, arguments)
            if op_def.is_a(Loop):
                handles.update(zip(operation.outputs, variables, strict=True))
