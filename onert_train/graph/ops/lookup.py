"""Gathers and embedding lookups: operators that select rows of a table by index.

Axis 0 of each array in a `Call` is the lane: one inference of the model.
"""

import math
from collections.abc import Callable, Collection

import numpy as np

from ...errors import DataError
from ...kernels.arrays import Array, Shape
from ..ir import Operation, format_shape
from .base import Call, Op, ParameterRole, Row, ScaleConstraint, TensorSpec, ValueEffect, op
from .resizing_rules import ResizedGraph, require_same_axes
from .site import Site


class Lookup(Op):
    """A base class that views the table as (batch, outer, rows, inner) and gathers along `rows`.

    The indices are viewed as (batch, picks). A subclass's constructor calls `configure`.
    For example, embedding [B,T] tokens in a [V,D] table has rows (V,), picks (B, T) and inner (D,).
    """

    table_slot, index_slot = 0, 1
    has_sparse_gradient = True

    def configure(
        self, site: Site, batch: Shape, outer: Shape, rows: Shape, picks: Shape, inner: Shape
    ) -> None:
        """Set the output to `(*batch, *outer, *picks, *inner)`, and validate constant indices."""
        self.label = site.label
        self.limits = rows  # The size of each indexed axis.
        self.table = (math.prod(batch), math.prod(outer), math.prod(rows), math.prod(inner))
        self.accumulates = (self.table_slot,)
        self.outputs = [
            TensorSpec((*batch, *outer, *picks, *inner), site.value(self.table_slot).dtype)
        ]
        indices = site.value(self.index_slot, "indices", kinds="iu")
        if indices.data is not None and (problem := self._out_of_range(indices.data)):
            site.fail(problem)

    def _out_of_range(self, indices: Array) -> str | None:
        """Return a message about the first index that is out of range, or None."""
        coordinates = indices.reshape(-1, len(self.limits))
        bad = np.argwhere((coordinates < 0) | (coordinates >= self.limits))
        if not len(bad):
            return None
        return (
            f"its indices (input {self.index_slot}) hold {coordinates[tuple(bad[0])]}, "
            f"but must lie in 0..{self.limits[bad[0][1]] - 1}"
        )

    def checked(self, indices: Array) -> Array:
        """Return the indices, or raise DataError if one is out of range."""
        if problem := self._out_of_range(indices):
            raise DataError(f"{self.label}: {problem}")
        return indices

    def _table_and_index(self, table: Array, indices: Array) -> tuple[Array, tuple[Array, ...]]:
        """Return the table with five axes, and the index that gathers the output from it.

        The gathered array is (lanes, batch, outer, picks, inner).
        """
        coordinates = self.checked(indices).reshape(
            len(indices), self.table[0], 1, -1, len(self.limits)
        )
        rows = np.ravel_multi_index(
            tuple(np.moveaxis(coordinates.astype(np.intp), -1, 0)), self.limits
        )
        leading = np.ix_(range(len(table)), range(self.table[0]), range(self.table[1]), [0])[:3]
        return table.reshape(len(table), *self.table), (*leading, np.asarray(rows))

    def forward(self, call: Call) -> None:
        table, index = self._table_and_index(
            call.inputs[self.table_slot], call.inputs[self.index_slot]
        )
        call.y[...] = table[index].reshape(call.y.shape)

    def reads(self, slot: int) -> Collection[int]:
        return (self.index_slot,)

    def _gradient_rows(self, call: Call) -> Array:
        """Return the row of the flattened table gradient that each row of `dy` adds to."""
        table, index = self._table_and_index(call.dx, call.inputs[self.index_slot])
        return np.asarray(np.ravel_multi_index(index, table.shape[:4]), np.int64).reshape(-1)

    def backward(self, call: Call) -> None:
        width = self.table[3]
        call.backend.scatter_add_rows(
            call.dy.reshape(-1, width), self._gradient_rows(call), call.dx.reshape(-1, width)
        )

    def gradient_spans(self, call: Call) -> tuple[Array, int]:
        """Return the flat offset of each table row that `backward` adds to, and a row's size."""
        return self._gradient_rows(call) * self.table[3], self.table[3]


def _resize_gather(resized: ResizedGraph, operation: Operation) -> None:
    require_same_axes(resized, operation, [operation.options.get("axis", 0)])


@op(
    "GATHER",
    "Gather",
    resize=_resize_gather,
    roles={0: ParameterRole.EMBEDDING},
    scale=ScaleConstraint.SAME,
    effect=ValueEffect.COPY,
)
class Gather(Lookup):
    """Selects slices along `axis`, like `tf.gather`."""

    def __init__(self, site: Site) -> None:
        table, indices = site.value(0).shape, site.value(1, "indices").shape
        axis = site.axis_option(len(table))
        batch_dims = int(site.options.get("batch_dims", 0))
        if batch_dims < 0:
            batch_dims += len(indices)
        site.require(
            0 <= batch_dims <= min(axis, len(indices))
            and table[:batch_dims] == indices[:batch_dims],
            f"the option batch_dims is {batch_dims}, for {format_shape(table)} and indices of "
            f"{format_shape(indices)}",
        )
        outer, rows, inner = table[batch_dims:axis], table[axis : axis + 1], table[axis + 1 :]
        self.configure(site, table[:batch_dims], outer, rows, indices[batch_dims:], inner)
        if (picked := site.value(1)).is_constant and len(indices) <= 1 and not batch_dims:
            self.row_axis = axis
            self.picked = picked.array.reshape(-1)

    def pick_rows(self, rows_of: Callable[[int], list[Row]]) -> list[Row]:
        """Return the output as a list of slices along `row_axis`, given those of the table."""
        rows = rows_of(0)
        return [rows[index] for index in self.picked]


@op(
    "GATHER_ND",
    "GatherNd",
    roles={0: ParameterRole.EMBEDDING},
    scale=ScaleConstraint.SAME,
    resize=require_same_axes,
)
class GatherNd(Lookup):
    """Selects slices at N-dimensional indices, like `tf.gather_nd`."""

    def __init__(self, site: Site) -> None:
        table, indices = site.value(0).shape, site.value(1, "indices").shape
        site.require(
            indices and 1 <= indices[-1] <= len(table),
            f"indices of {format_shape(indices)} do not fit a table of {format_shape(table)}",
        )
        self.configure(site, (), (), table[: indices[-1]], indices[:-1], table[indices[-1] :])


@op(
    "EMBEDDING_LOOKUP",
    "EmbeddingLookup",
    roles={1: ParameterRole.EMBEDDING},
    scale=ScaleConstraint.SAME,
)
class EmbeddingLookup(Lookup):
    """Selects rows of an embedding table. The indices are input 0, and the table is input 1."""

    table_slot, index_slot = 1, 0

    def __init__(self, site: Site) -> None:
        table = site.value(1, "table").shape
        site.require(table, "its table (input 1) cannot be a scalar")
        self.configure(site, (), (), table[:1], site.value(0, "indices").shape, table[1:])
