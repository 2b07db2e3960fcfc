"""Tensors as lists of their rows, so that a loop which reads or sets one row pays for one.

Converters set a row by joining the rows ahead of it, the new one and those behind. Done as
written, a sequence would take time in the square of its length.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..graph.ir import Operation
from ..graph.ops.base import Op, replaced
from ..graph.ops.joining import Concatenation
from ..graph.ops.site import Site
from ..graph.ops.slicing import Unpack
from ..graph.ops.views import View
from ..graph.value import Value, constant
from ..kernels.arrays import Shape
from .program import site_of

Emit = Callable[[Op, Sequence[Value], Operation | None], Sequence[Value]]
_SPARE_ROWS = 4  # Taking a tensor apart pays if a loop has a round for every so many rows.


@dataclass(eq=False, slots=True)
class Stack(Value):
    """A row may have any shape."""

    axis: int = 0
    rows: list[Value] = field(default_factory=list)
    operation: Operation | None = None
    joined: Value | None = None


class Rows:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._apart: dict[tuple[Value, int], list[Value]] = {}
        self.rounds = 0  # Of the loop that is being unrolled.

    def viewed(self, value: Value, shape: Shape, operation: Operation | None = None) -> Value:
        return self._emit(View(site_of(value), shape), [value], operation)[0]

    def apart(self, value: Value, axis: int, operation: Operation | None = None) -> list[Value]:
        if isinstance(value, Stack) and value.axis == axis:
            return value.rows
        value, count = self.whole(value), value.shape[axis]
        if count <= 1:
            return [value] * count
        if (value, axis) not in self._apart:
            op = Unpack(Site("", [value], {"axis": axis}, [value.dtype] * count))
            self._apart[value, axis] = list(self._emit(op, [value], operation))
        return self._apart[value, axis]

    def joined(
        self, rows: Sequence[Value], shape: Shape, axis: int, operation: Operation | None = None
    ) -> Value:
        if len(rows) == 1:
            return self.viewed(rows[0], shape, operation)
        parts = [self.viewed(row, replaced(shape, axis, 1), operation) for row in rows]
        return self._emit(Concatenation(site_of(*parts, axis=axis)), parts, operation)[0]

    def whole(self, value: Value) -> Value:
        if not isinstance(value, Stack):
            return value
        if value.joined is None:
            value.joined = (
                self.joined(value.rows, value.shape, value.axis, value.operation)
                if value.rows
                else constant(np.zeros(value.shape, value.dtype))
            )
            value.joined.tensor = value.tensor
        return value.joined

    def picked(
        self, op: Op, inputs: Sequence[Value | None], is_indexed: bool, operation: Operation
    ) -> Value | None:
        """The result of an operator that has a `row_axis`, or None if it had better just run."""
        axis, given, ((shape, dtype),) = op.row_axis, [x for x in inputs if x], op.outputs
        assert axis is not None
        is_short = given[0].shape[axis] <= _SPARE_ROWS * self.rounds
        is_apart = any(isinstance(x, Stack) and x.axis == axis for x in given)
        if not (is_apart or (is_indexed and is_short)) or all(x.is_constant for x in given):
            return None
        rows = op.pick_rows(lambda slot: self.apart(given[slot], axis, operation))
        if len(shape) != len(given[0].shape):
            return self.viewed(rows[0], shape, operation)
        varies = any(row.varies for row in rows)
        return Stack(shape, dtype, varies, axis=axis, rows=rows, operation=operation)
