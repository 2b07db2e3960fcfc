"""Holds a tensor as a list of its rows, so that an unrolled loop reads or sets one row cheaply.

Converters set a row by concatenating the rows before it, the new row, and the rows after it.
Computed literally, a loop over a sequence would take time quadratic in the sequence's length.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..graph.ir import Operation
from ..graph.ops.base import Op, replace_axis
from ..graph.ops.joining import Concatenation
from ..graph.ops.site import Site
from ..graph.ops.slicing import Unpack
from ..graph.ops.views import View
from ..graph.value import Value, constant
from ..kernels.arrays import Shape
from .program import make_site

EmitFunction = Callable[[Op, Sequence[Value], Operation | None], Sequence[Value]]
"""Adds a node to the program that is being built, and returns its outputs."""

_MAX_ROWS_PER_ITERATION = 4  # Splitting a tensor with more rows costs more than the loop saves.


@dataclass(eq=False, slots=True)
class RowList(Value):
    """A lazy concatenation of `rows` along `axis`. A row may have any shape of the right size."""

    axis: int = 0
    rows: list[Value] = field(default_factory=list)
    operation: Operation | None = None
    materialized: Value | None = None  # The concatenation, once a node has needed it.


class RowLists:
    """Converts between ordinary values and `RowList`s, and emits the nodes that this takes.

    The argument `operation` of a method is the operation in the file that new nodes belong to.
    """

    def __init__(self, emit: EmitFunction) -> None:
        self._emit = emit
        self._splits: dict[tuple[Value, int], list[Value]] = {}
        self.trip_count = 0  # The iterations of the loop that is being unrolled.

    def reshape(self, value: Value, shape: Shape, operation: Operation | None = None) -> Value:
        return self._emit(View(make_site(value), shape), [value], operation)[0]

    def split(self, value: Value, axis: int, operation: Operation | None = None) -> list[Value]:
        """Return the rows of `value` along `axis`. Each value is split only once."""
        if isinstance(value, RowList) and value.axis == axis:
            return value.rows
        num_rows = value.shape[axis]
        value = self.materialize(value)
        if num_rows <= 1:
            return [value] * num_rows
        if (value, axis) not in self._splits:
            op = Unpack(Site("", [value], {"axis": axis}, [value.dtype] * num_rows))
            self._splits[value, axis] = list(self._emit(op, [value], operation))
        return self._splits[value, axis]

    def concatenate(
        self, rows: Sequence[Value], shape: Shape, axis: int, operation: Operation | None = None
    ) -> Value:
        """Join rows along `axis`, into one value of this shape."""
        if len(rows) == 1:
            return self.reshape(rows[0], shape, operation)
        parts = [self.reshape(row, replace_axis(shape, axis, 1), operation) for row in rows]
        return self._emit(Concatenation(make_site(*parts, axis=axis)), parts, operation)[0]

    def materialize(self, value: Value) -> Value:
        """Return the concatenation of a `RowList`, or any other value as it is."""
        if not isinstance(value, RowList):
            return value
        if value.materialized is None:
            if value.rows:
                result = self.concatenate(value.rows, value.shape, value.axis, value.operation)
            else:
                result = constant(np.zeros(value.shape, value.dtype))
            result.tensor = value.tensor
            value.materialized = result
        return value.materialized

    def select_rows(
        self, op: Op, inputs: Sequence[Value | None], has_loop_index: bool, operation: Operation
    ) -> Value | None:
        """Apply an operator that only selects or places whole rows, without copying any data.

        Return None if it is cheaper to run the operator as an ordinary node. `has_loop_index` says
        that it reads integers that change between the loop's iterations, as in `x[i]`.
        """
        axis = op.row_axis
        assert axis is not None
        operands = [value for value in inputs if value is not None]
        ((shape, dtype),) = op.outputs
        has_few_rows = operands[0].shape[axis] <= _MAX_ROWS_PER_ITERATION * self.trip_count
        is_split = any(isinstance(value, RowList) and value.axis == axis for value in operands)
        is_worth_splitting = is_split or (has_loop_index and has_few_rows)
        if not is_worth_splitting or all(value.is_constant for value in operands):
            return None
        rows = op.pick_rows(lambda slot: self.split(operands[slot], axis, operation))
        if len(shape) != len(operands[0].shape):  # The operator takes one row and drops the axis.
            return self.reshape(rows[0], shape, operation)
        varies = any(row.varies for row in rows)
        return RowList(shape, dtype, varies, axis=axis, rows=rows, operation=operation)
