"""Operators that write or read at indices from another tensor: scatters, segments, diagonals.

Axis 0 of each array in a `Call` is the lane: one inference of the model. `self.apply("MUL", a, b)`
adds an inner operator and returns its symbolic result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np

from ...errors import DataError
from ...kernels.arrays import Array, Shape
from ..ir import format_shape
from ..value import Value, constant
from .base import OUTPUT, Call, Op, Row, ScaleConstraint, TensorSpec, define, op
from .decomposition import DecomposedOp
from .site import Site

_MAX_MATRIX_ELEMENTS = 1 << 26  # A diagonal is written through a mask of the matrix's size.


@op("DYNAMIC_UPDATE_SLICE", "DynamicUpdateSlice", scale=ScaleConstraint.SAME)
class UpdateSlice(Op):
    """Copies input 0 and overwrites a slice of it with input 1, starting at input 2.

    The start is clamped so that the update fits.
    """

    def __init__(self, site: Site) -> None:
        x, update = site.same_type_inputs((0, 1))
        starts = site.value(2, "start", kinds="iu")
        fits = len(x.shape) == len(update.shape) == starts.size
        self.update_shape = update.shape
        self.max_start = np.subtract(x.shape, update.shape if fits else 0)
        site.require(
            fits and (self.max_start >= 0).all(),
            f"its update {format_shape(update.shape)} or its start does not fit "
            f"{format_shape(x.shape)}",
        )
        self.outputs = [TensorSpec(x.shape, x.dtype)]
        # If the update replaces a fixed range along one axis, the compiler can use `pick_rows`.
        if starts.is_constant and np.count_nonzero(self.max_start) == 1:
            self.row_axis = axis = int(self.max_start.argmax())
            self.rows = next(self._update_slices(starts.array))[1 + axis]

    def _update_slices(self, starts: Array) -> Iterator[tuple[slice, ...]]:
        """Yield the index of the updated slice in each lane, or once if the start is shared."""
        for lane, corner in enumerate(
            starts.reshape(len(starts), -1).clip(0, self.max_start).tolist()
        ):
            spans = (
                slice(start, start + n) for start, n in zip(corner, self.update_shape, strict=True)
            )
            lanes = slice(lane, lane + 1) if len(starts) > 1 else slice(None)
            yield lanes, *spans

    def pick_rows(self, rows_of: Callable[[int], list[Row]]) -> list[Row]:
        """Return the output as a list of slices along `row_axis`, given those of each input."""
        rows = list(rows_of(0))
        rows[self.rows] = rows_of(1)
        return rows

    def forward(self, call: Call) -> None:
        call.y[...] = call.x
        update = np.broadcast_to(call.inputs[1], (len(call.y), *self.update_shape))
        for index in self._update_slices(call.inputs[2]):
            call.y[index] = update[index[0]]

    def reads(self, slot: int) -> Collection[int]:
        """Keep the start indices for `backward`."""
        return (2,)

    def backward(self, call: Call) -> None:
        if call.slot == 0:
            call.dx[...] = call.dy
        for index in self._update_slices(call.inputs[2]):
            if call.slot == 0:
                call.dx[index] = 0
            else:
                call.dx[index[0]] = call.dy[index]


class Scatter(Op):
    """A base class that reduces rows of the data, with `ufunc`, into the output rows they index.

    A subclass's constructor calls `configure`.
    """

    data_slot, index_slot = 1, 0
    ufunc: np.ufunc = np.add
    drops_negative = False  # Whether a negative index skips its row, instead of being an error.

    def configure(self, site: Site, limits: Shape, batch: Shape, row: Shape) -> None:
        """Check that the data is `(*batch, *row)`, and set the output to `(*limits, *row)`.

        `limits` is the size of each indexed axis, and `batch` has one element per index.
        """
        data = site.value(self.data_slot, "data", kinds="fiub")
        site.require(
            data.shape == (*batch, *row),
            f"its data is {format_shape(data.shape)}, not {format_shape((*batch, *row))}",
        )
        self.label = site.label
        self.limits = limits
        self.row_size = math.prod(row)
        self.outputs = [TensorSpec((*limits, *row), data.dtype)]

    def _target_rows(self, indices: Array, lanes: int) -> tuple[tuple[Array, Array], Array]:
        """Return the (lane, output row) of each data row that is used, and a mask of those rows."""
        coordinates = indices.reshape(len(indices), -1, len(self.limits))
        coordinates = np.broadcast_to(coordinates, (lanes, *coordinates.shape[1:]))
        is_used: Array = np.asarray((coordinates >= 0).all(-1) | (not self.drops_negative))
        if ((coordinates[is_used] < 0) | (coordinates[is_used] >= self.limits)).any():
            raise DataError(f"{self.label}: its indices lie outside {format_shape(self.limits)}")
        rows = np.ravel_multi_index(tuple(coordinates[is_used].astype(np.intp).T), self.limits)
        return (is_used.nonzero()[0], np.asarray(rows)), is_used

    def _as_rows(self, array: Array, lanes: int) -> Array:
        """Return the array as (lanes, rows, row size)."""
        array = array if len(array) == lanes else np.broadcast_to(array, (lanes, *array.shape[1:]))
        return array.reshape(lanes, -1, self.row_size)

    def forward(self, call: Call) -> None:
        lanes = len(call.y)
        dtype = call.y.dtype
        targets, is_used = self._target_rows(call.inputs[self.index_slot], lanes)
        if self.ufunc.identity is None:
            type_info = np.finfo(np.float32) if dtype.kind == "f" else np.iinfo(dtype)
            call.y.fill(type_info.min if self.ufunc is np.maximum else type_info.max)
        else:
            call.y.fill(self.ufunc.identity)
        data = self._as_rows(call.inputs[self.data_slot], lanes)
        self.ufunc.at(self._as_rows(call.y, lanes), targets, data[is_used])

    def reads(self, slot: int) -> Collection[int]:
        """Keep the indices for `backward`. Except in a sum, also keep the data and the output."""
        return (self.index_slot,) if self.ufunc is np.add else (0, 1, OUTPUT)

    def backward(self, call: Call) -> None:
        lanes = len(call.dy)
        targets, is_used = self._target_rows(call.inputs[self.index_slot], lanes)
        dy = self._as_rows(call.dy, lanes)[targets]
        if self.ufunc is not np.add:
            dy *= self._derivatives(
                self._as_rows(call.inputs[self.data_slot], lanes)[is_used], call.y, targets
            )
        call.dx.fill(0)
        self._as_rows(call.dx, lanes)[is_used] = dy

    def _derivatives(self, x: Array, y: Array, targets: tuple[Array, Array]) -> Array:
        """Return the derivative of a product, maximum or minimum by each of its operands.

        Zeros and ties are handled as in the reductions `ReduceProduct` and `ReduceExtreme`.
        """

        def reduce_per_target(ufunc: np.ufunc, values: Array) -> Array:
            totals = np.full(
                (len(y), math.prod(self.limits), self.row_size), ufunc.identity, x.dtype
            )
            ufunc.at(totals, targets, values)
            return totals[targets]

        if self.ufunc is np.multiply:
            zero, nonzero = x == 0, np.where(x == 0, 1, x)
            others_are_nonzero = reduce_per_target(np.add, zero) == zero
            return np.asarray(
                reduce_per_target(np.multiply, nonzero) / nonzero * others_are_nonzero
            )
        is_extreme = x == self._as_rows(y, len(y))[targets]
        return np.asarray(is_extreme / reduce_per_target(np.add, is_extreme))


@op("SCATTER_ND", "ScatterNd", static=[2])
class ScatterNd(Scatter):
    """Adds updates into a tensor of zeros, at N-dimensional indices."""

    def __init__(self, site: Site) -> None:
        indices, shape = (
            site.value(0, "indices", kinds="iu").shape,
            site.static_ints(2, "shape", minimum=1),
        )
        site.require(
            indices and 1 <= indices[-1] <= len(shape),
            f"indices of {format_shape(indices)} do not fit the shape {format_shape(shape)}",
        )
        self.configure(site, tuple(shape[: indices[-1]]), indices[:-1], tuple(shape[indices[-1] :]))


class SegmentReduction(Scatter):
    """Reduces the rows that have the same segment id."""

    data_slot, index_slot = 0, 1
    drops_negative = True

    def __init__(self, site: Site, ufunc: np.ufunc = np.add, is_sorted: bool = False) -> None:
        ids = site.value(1, "segments", kinds="iu").shape
        self.ufunc = ufunc
        if is_sorted:
            count = max(site.static_ints(1, "segments", minimum=0), default=0) + 1
        else:
            (count,) = site.static_ints(2, "count", 1, minimum=1)
        self.configure(site, (count,), ids, site.value(0).shape[len(ids) :])


define("SEGMENT_SUM", "SegmentSum", partial(SegmentReduction, is_sorted=True), static=[1])
for _name, _ufunc in (
    ("Sum", np.add),
    ("Prod", np.multiply),
    ("Max", np.maximum),
    ("Min", np.minimum),
):
    _build = partial(SegmentReduction, ufunc=_ufunc)
    define(f"UNSORTED_SEGMENT_{_name.upper()}", f"UnsortedSegment{_name}", _build, static=[2])


@op("SPARSE_TO_DENSE", "SparseToDense", static=[1])
class SparseToDense(DecomposedOp):
    """Builds a dense tensor from indices, values and a default.

    Values with the same index, which TensorFlow forbids, are averaged.
    """

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        shape = site.static_ints(1, "shape", minimum=1)
        values, default = site.same_type_inputs((2, 3), "fiu")
        indices = self.reshape(site.value(0, "indices", kinds="iu"), -1, len(shape))
        ones = constant(np.ones(indices.shape[0], values.dtype))
        hits = self.apply("SCATTER_ND", indices, ones, shape)
        sums = self.apply("SCATTER_ND", indices, self.apply("MUL", ones, values), shape)
        one = constant(np.ones((), values.dtype))
        means = self.apply("DIV", sums, self.apply("MAXIMUM", hits, one))
        self.set_results(self.apply("SELECT_V2", self.apply("LESS", hits, one), default, means))


class _DiagonalOp(DecomposedOp):
    """A base class for operators that write the main diagonal of a batch of matrices."""

    def set_diagonals(self, diagonals: Value, rest: Value, rows: int, columns: int) -> None:
        """Output matrices that have `diagonals` on the diagonal and `rest` elsewhere."""
        shape = (*diagonals.shape, 1) if rows <= columns else (*diagonals.shape[:-1], 1, columns)
        self.site.require(rows * columns <= _MAX_MATRIX_ELEMENTS, f"its matrix is {rows}x{columns}")
        eye = constant(np.eye(rows, columns, dtype=bool))
        self.set_results(self.apply("SELECT_V2", eye, self.reshape(diagonals, *shape), rest))


@op("MATRIX_DIAG", "MatrixDiag")
class MatrixDiag(_DiagonalOp):
    """Turns vectors into diagonal matrices."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        x = site.value(0)
        site.require(x.shape, "its input cannot be a scalar")
        self.set_diagonals(x, constant(np.zeros((), x.dtype)), x.shape[-1], x.shape[-1])


@op("MATRIX_SET_DIAG", "MatrixSetDiag")
class MatrixSetDiag(_DiagonalOp):
    """Replaces the main diagonal of matrices."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        x, diagonals = site.same_type_inputs((0, 1))
        fits = len(x.shape) > 1 and diagonals.shape == (*x.shape[:-2], min(x.shape[-2:]))
        site.require(
            fits, f"diagonals of {format_shape(diagonals.shape)} do not fit {format_shape(x.shape)}"
        )
        self.set_diagonals(diagonals, x, *x.shape[-2:])


@op("REVERSE_SEQUENCE", "ReverseSequence")
class ReverseSequence(Op):
    """Reverses the first `lengths[i]` time steps of each sequence `i` in a batch."""

    def __init__(self, site: Site) -> None:
        x, lengths = site.value(0), site.value(1, "lengths", kinds="iu")
        # The `+ 1` skips the lane axis.
        self.axes = time, batch = [
            int(site.float_option(name)) + 1 for name in ("seq_dim", "batch_dim")
        ]
        fits = time != batch and 0 < min(self.axes) <= max(self.axes) <= len(x.shape)
        site.require(
            fits and lengths.shape == (x.shape[batch - 1],),
            f"its axes and lengths of {format_shape(lengths.shape)} do not fit "
            f"{format_shape(x.shape)}",
        )
        self.label = site.label
        self.outputs = [TensorSpec(x.shape, x.dtype)]

    def _reverse(self, x: Array, lengths: Array, y: Array) -> None:
        x, y = (np.moveaxis(array, self.axes, (-1, -2)) for array in (x, y))
        steps = np.arange(x.shape[-1])
        ends = lengths.reshape(len(lengths), *[1] * (x.ndim - 3), -1, 1)
        if not ((ends >= 0) & (ends <= len(steps))).all():
            raise DataError(f"{self.label}: its lengths must lie in 0..{len(steps)}")
        y[...] = np.take_along_axis(x, np.where(steps < ends, ends - 1 - steps, steps), -1)

    def forward(self, call: Call) -> None:
        self._reverse(call.x, call.inputs[1], call.y)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the sequence lengths for `backward`."""
        return (1,)

    def backward(self, call: Call) -> None:
        self._reverse(call.dy, call.inputs[1], call.dx)


@op("STABLEHLO_GATHER", "StablehloGather")
class StablehloGather(DecomposedOp):
    """StableHLO's gather, if slices have size 1 on indexed axes and start at 0 on the others."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        x, indices = site.value(0), site.value(1, "indices", kinds="i")
        indexed, sizes, collapsed, offset_axes = (
            list(site.options.get(name) or ())
            for name in ("start_index_map", "slice_sizes", "collapsed_slice_dims", "offset_dims")
        )
        axes = range(len(x.shape))
        vector_axis = int(site.float_option("index_vector_dim"))
        is_valid = len(sizes) == len(axes) and {*indexed, *collapsed} <= {*axes}
        site.require(is_valid and 0 <= vector_axis <= len(indices.shape), "its options do not fit")
        site.require_supported(
            indexed and all(sizes[axis] == 1 for axis in indexed), "a gather of windows"
        )
        batch_axes = [axis for axis in range(len(indices.shape)) if axis != vector_axis]
        if vector_axis < len(indices.shape):
            indices = self.apply("TRANSPOSE", indices, [*batch_axes, vector_axis])
        batch = indices.shape[: len(batch_axes)]
        indices = self.reshape(indices, *batch, len(indexed))
        # StableHLO clamps indices that are out of range.
        last = np.array([x.shape[axis] - 1 for axis in indexed], indices.dtype)
        indices = self.apply(
            "MINIMUM", self.apply("MAXIMUM", indices, constant(0 * last)), constant(last)
        )
        # GATHER_ND indexes leading axes, so move the indexed ones to the front.
        x = self.apply(
            "SLICE", x, [0] * len(axes), [-1 if a in indexed else sizes[a] for a in axes]
        )
        x = self.apply("TRANSPOSE", x, [*indexed, *(axis for axis in axes if axis not in indexed)])
        shape = *batch, *(sizes[axis] for axis in axes if axis not in collapsed)
        output_axes = [
            *(axis for axis in range(len(shape)) if axis not in offset_axes),
            *offset_axes,
        ]
        result = self.reshape(self.apply("GATHER_ND", x, indices), *shape)
        self.set_results(self.apply("TRANSPOSE", result, np.argsort(output_axes).tolist()))


SCATTER = "STABLEHLO_SCATTER"
_MAX_UPDATES = 1 << 24  # Each updated element needs an index of its own.
# For each combiner, the operator that reduces the updates, and the one that merges in the input.
_COMBINERS = {
    "ADD": ("UNSORTED_SEGMENT_SUM", "ADD"),
    "MULTIPLY": ("UNSORTED_SEGMENT_PROD", "MUL"),
    "MAXIMUM": ("UNSORTED_SEGMENT_MAX", "MAXIMUM"),
    "MINIMUM": ("UNSORTED_SEGMENT_MIN", "MINIMUM"),
}


@op(SCATTER, "StablehloScatter")
class StablehloScatter(DecomposedOp):
    """StableHLO's scatter. Inlining reads its subgraph, and names it in the option `combines`.

    Updates outside the input are dropped. Of several that replace one value, the last wins.
    """

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        x, updates = site.same_type_inputs((0, 2), "fi")
        combiner = site.options.get("combines")
        site.require_supported(
            combiner == "REPLACE" or combiner in _COMBINERS, "what its subgraph computes"
        )
        site.require(x.size and updates.size, "its input or its updates are empty")
        site.require_supported(
            updates.size <= _MAX_UPDATES, f"an update of {format_shape(updates.shape)}"
        )
        flat_indices = self.reshape(self._flat_indices(x.shape, updates.shape), -1)
        old, new = self.reshape(x, -1), self.reshape(updates, -1)
        if combiner == "REPLACE":
            numbers = constant(np.arange(new.size))
            zero = constant(np.zeros((), np.int64))
            last = self.apply("UNSORTED_SEGMENT_MAX", numbers, flat_indices, [x.size])
            chosen = self.apply("GATHER", new, self.apply("MAXIMUM", last, zero))
            y = self.apply("SELECT_V2", self.apply("LESS", last, zero), old, chosen)
        else:
            reduce_kind, merge_kind = _COMBINERS[str(combiner)]
            y = self.apply(merge_kind, old, self.apply(reduce_kind, new, flat_indices, [x.size]))
        self.set_results(self.reshape(y, *x.shape))

    def _flat_indices(self, shape: Shape, updates: Shape) -> Value:
        """Return the flat index in the input of each update element, or -1 if it is outside."""
        site = self.site
        axes = range(len(shape))
        indices = site.value(1, "indices", kinds="i")
        vector_axis = int(site.float_option("index_vector_dim"))
        window_axes, inserted, indexed = (
            list(site.options.get(f"{name}_dims") or ())
            for name in ("update_window", "inserted_window", "scatter_dims_to_operand")
        )
        spanned = [axis for axis in axes if axis not in inserted]
        batch_axes = [axis for axis in range(len(indices.shape)) if axis != vector_axis]
        batch = [size for axis, size in enumerate(updates) if axis not in window_axes]
        site.require(
            batch == [indices.shape[axis] for axis in batch_axes]
            and len(window_axes) == len(spanned) == len(updates) - len(batch)
            and len({*indexed}.intersection(axes)) == len(indexed) > 0
            and indices.size == len(indexed) * math.prod(batch),
            "its options do not fit",
        )
        site.require_supported(indices.dtype.itemsize >= 4, f"an index of type {indices.dtype}")
        if vector_axis in range(len(indices.shape)):
            indices = self.apply("TRANSPOSE", indices, [*batch_axes, vector_axis])
        broadcast_shape = [1 if axis in window_axes else size for axis, size in enumerate(updates)]
        columns = self.apply_multi_output(
            "UNPACK", len(indexed), self.reshape(indices, *broadcast_shape, -1), axis=-1
        )
        starts = dict(zip(indexed, columns, strict=True))
        grids = np.indices(updates, sparse=True)
        offsets = {axis: grids[window] for axis, window in zip(spanned, window_axes, strict=True)}

        def index_constant(numbers: Array | int) -> Value:
            return constant(np.asarray(numbers, indices.dtype))

        flat_indices = index_constant(0)
        inside = constant(np.array(True))
        for axis, size in enumerate(shape):
            coordinate = self.apply(
                "ADD", starts.get(axis, index_constant(0)), index_constant(offsets.get(axis, 0))
            )
            for comparison, bound in ("GREATER_EQUAL", 0), ("LESS", size):
                inside = self.apply(
                    "LOGICAL_AND", inside, self.apply(comparison, coordinate, index_constant(bound))
                )
            flat_indices = self.apply(
                "ADD", self.apply("MUL", flat_indices, index_constant(size)), coordinate
            )
        return self.apply("SELECT_V2", inside, flat_indices, index_constant(-1))
