"""Operators whose outputs are slices or permutations of their input.

Axis 0 of each array in a `Call` is the lane: one inference of the model. A *static* input is one
whose values are known at compile time.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from types import EllipsisType

import numpy as np

from ...kernels.arrays import Array, Shape
from ..intervals import keep_interval
from ..ir import Operation, format_shape
from ..value import Value
from .base import (
    Call,
    Op,
    Row,
    ScaleConstraint,
    TensorSpec,
    ValueEffect,
    fill_zeros,
    index_along,
    op,
    replace_axis,
)
from .channels import ChannelTracer, split_ids
from .resizing_rules import ResizedGraph, grow_slice, require_same_axes
from .site import Site

Index = tuple[int | slice | EllipsisType | None, ...]


class Selection(Op):
    """A base class for operators whose outputs are copies of views of one input.

    A subclass calls `select` in its constructor, or overrides `parts`. The forward pass reads those
    views of the input, and the backward pass writes the same views of its gradient.
    """

    recordable = True  # Its kernel calls are recorded once, and replayed at each step.
    covers_input = True  # Whether the views include every element of the input.
    data_slot = 0

    def select(self, x: Value, indices: Sequence[Index]) -> None:
        """Set one output for each index into `x`. An index includes the lane axis."""
        self.indices = indices
        shape_only = np.broadcast_to(np.False_, (1, *x.shape))
        self.outputs = [TensorSpec(shape_only[index].shape[1:], x.dtype) for index in indices]
        self.covers_input = sum(shape_only[index].size for index in indices) == x.size

    def select_one(self, x: Value, index: Index) -> None:
        """Set a single output.

        If `index` cuts only one axis, remember that as `row_axis` and the cut as `picked`. The
        compiler can then take the slices, such as time steps, from their producers without a copy.
        """
        self.select(x, [index])
        if not all(isinstance(part, int | slice) for part in index):
            return
        cuts = [
            (axis, part)
            for axis, (part, size) in enumerate(zip(index[1:], x.shape, strict=False))
            if not isinstance(part, slice) or part.indices(size) != (0, size, 1)
        ]
        if len(cuts) == 1:
            self.row_axis, self.picked = cuts[0]

    def pick_rows(self, rows_of: Callable[[int], list[Row]]) -> list[Row]:
        """Return the slices along `row_axis` that are kept. `rows_of(i)` lists those of input i."""
        if isinstance(self.picked, int):
            return [rows_of(0)[self.picked]]
        assert isinstance(self.picked, slice)
        return rows_of(0)[self.picked]

    def parts(self, x: Array) -> list[Array]:
        """Return one view of `x` for each output."""
        return [x[index] for index in self.indices]

    def forward(self, call: Call) -> None:
        for y, part in zip(call.outputs, self.parts(call.inputs[self.data_slot]), strict=True):
            call.backend.copy(part, y.reshape(part.shape))

    def backward(self, call: Call) -> None:
        if not self.covers_input:
            fill_zeros(call, call.dx)
        for dy, part in zip(call.dys, self.parts(call.dx), strict=True):
            if dy is None:
                fill_zeros(call, part)
            else:
                call.backend.copy(dy.reshape(part.shape), part)


def _trace_slice(tracer: ChannelTracer, operation: Operation) -> None:
    channels = tracer.channels.get(operation.inputs[0])
    begin, sizes = tracer.read_ints(operation, 1), tracer.read_ints(operation, 2)
    if not (channels and begin and sizes):
        tracer.keep(operation.inputs)
        return
    axis, ids = channels
    selected = ids[begin[axis] :][: tracer.shapes[operation.outputs[0]][axis]]
    tracer.count_channels(operation, 1, axis, ids[: begin[axis]])
    if sizes[axis] != -1:
        tracer.count_channels(operation, 2, axis, selected)
    tracer.set_ids(operation.outputs[0], axis, selected)


def _resize_slice(resized: ResizedGraph, operation: Operation) -> None:
    """Keep the margins that a slice cuts off."""
    sizes = resized.read_ints(operation, 2)
    for axis, extent in enumerate(resized.get_extents(operation.inputs[0])):
        if sizes[axis] != -1:
            sizes[axis] = grow_slice(operation, extent, 0, sizes[axis])
    resized.set_constant(operation, 2, sizes)


@op(
    "SLICE",
    "Slice",
    static=[1, 2],
    scale=ScaleConstraint.SAME,
    effect=ValueEffect.COPY,
    channels=_trace_slice,
    resize=_resize_slice,
)
class Slice(Selection):
    """Slices by a static begin and size. A size of -1 means the rest of the axis."""

    def __init__(self, site: Site) -> None:
        x = site.value(0)
        begin = site.static_ints(1, "begin", len(x.shape), minimum=0)
        sizes = site.static_ints(2, "size", len(x.shape), minimum=-1)
        index = [slice(None)]
        for start, size, length in zip(begin, sizes, x.shape, strict=True):
            if start > length:
                site.reject(1, "begin", f"the input is {format_shape(x.shape)}")
            if start + size > length:
                reason = f"the input is {format_shape(x.shape)} and the slice starts at {begin}"
                site.reject(2, "size", reason)
            index.append(slice(start, None if size == -1 else start + size))
        self.select_one(x, tuple(index))


def _keeps_axes(operation: Operation) -> bool:
    """Return whether each of a strided slice's ranges is a plain one, for the axis at its place."""
    names = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask", "offset")
    return not any(map(operation.options.get, names))


def _trace_strided_slice(tracer: ChannelTracer, operation: Operation) -> None:
    channels = tracer.channels.get(operation.inputs[0])
    begin, end, strides = (tracer.read_ints(operation, slot) for slot in (1, 2, 3))
    if not (channels and begin and end and strides and _keeps_axes(operation)):
        tracer.keep(operation.inputs)
        return
    axis, ids = channels
    if axis < len(strides):
        if strides[axis] != 1:
            tracer.keep(operation.inputs)
            return
        bounds: list[int | None] = []
        for slot, name, values in (1, "begin", begin), (2, "end", end):
            is_masked = operation.options.get(f"{name}_mask", 0) >> axis & 1
            bounds.append(None if is_masked else values[axis])
            if values[axis] < 0 and not is_masked:
                tracer.keep_ids(ids[values[axis] :])  # It counts from the end.
            elif not is_masked:
                tracer.count_channels(operation, slot, axis, ids[: values[axis]])
        ids = ids[slice(*bounds)]
    tracer.set_ids(operation.outputs[0], axis, ids)


def _resize_strided_slice(resized: ResizedGraph, operation: Operation) -> None:
    """Keep the margin that an explicit end leaves."""
    end = resized.read_ints(operation, 2)
    extents = resized.get_extents(operation.inputs[0])
    for axis in resized.list_changed_axes(operation.inputs[0]):
        is_masked = operation.options.get("end_mask", 0) >> axis & 1
        if axis >= len(end) or is_masked or end[axis] < 0:
            continue
        if operation.options.get("ellipsis_mask") or operation.options.get("new_axis_mask"):
            require_same_axes(resized, operation)
        start = resized.read_ints(operation, 1)[axis]
        end[axis] = grow_slice(operation, extents[axis], start, min(end[axis], extents[axis].old))
    resized.set_constant(operation, 2, end)


@op(
    "STRIDED_SLICE",
    "StridedSlice",
    channels=_trace_strided_slice,
    resize=_resize_strided_slice,
    static=[1, 2, 3],
    scale=ScaleConstraint.SAME,
    effect=ValueEffect.COPY,
)
class StridedSlice(Selection):
    """TensorFlow's strided slice, translated into a NumPy index."""

    def __init__(self, site: Site) -> None:
        x = site.value(0)
        begin = site.static_ints(1, "begin")
        end, strides = (
            site.static_ints(2, "end", len(begin)),
            site.static_ints(3, "strides", len(begin)),
        )
        if 0 in strides:
            site.reject(3, "strides", "a stride cannot be 0")

        def is_masked(mask: str, position: int) -> bool:
            return bool(site.options.get(f"{mask}_mask", 0) >> position & 1)

        index: list[int | slice | EllipsisType | None] = [slice(None)]
        for i, (start, stop, stride) in enumerate(zip(begin, end, strides, strict=True)):
            if is_masked("ellipsis", i):
                index.append(...)
            elif is_masked("new_axis", i):
                index.append(None)
            elif is_masked("shrink_axis", i):
                index.append(0 if is_masked("begin", i) else start)
            else:
                if site.bool_option("offset"):
                    stop += start
                first = None if is_masked("begin", i) else start
                index.append(slice(first, None if is_masked("end", i) else stop, stride))
        try:
            self.select_one(x, tuple(index))
        except (IndexError, OverflowError):
            site.reject(
                1, "begin", f"with its masks that does not fit the input {format_shape(x.shape)}"
            )


class Splitting(Selection):
    """A base class for operators that split a tensor along one axis."""

    def split(self, x: Value, axis: int, sizes: Sequence[int]) -> None:
        spans = pairwise(accumulate(sizes, initial=0))
        self.select(x, [index_along(axis, slice(*span)) for span in spans])


def _trace_split(tracer: ChannelTracer, operation: Operation) -> None:
    axis = tracer.read_ints(operation, 0)
    if axis is None:
        tracer.keep(operation.inputs)
        return
    parts = split_ids(tracer, operation.inputs[1], axis[0], operation.outputs)
    for part in parts[1:]:  # The parts must stay equally large.
        tracer.tie(parts[0], part)


def _trace_split_v(tracer: ChannelTracer, operation: Operation) -> None:
    sizes, axis = tracer.read_ints(operation, 1), tracer.read_ints(operation, 2)
    if sizes is None or axis is None:
        tracer.keep(operation.inputs)
        return
    for position, part in enumerate(
        split_ids(tracer, operation.inputs[0], axis[0], operation.outputs)
    ):
        if sizes[position] != -1:
            tracer.count_channels(operation, 1, position, part)


@op("SPLIT", "Split", static=[0], scale=ScaleConstraint.SAME, channels=_trace_split)
class Split(Splitting):
    """Splits input 1 into equal parts along the axis in input 0."""

    data_slot = 1

    def __init__(self, site: Site) -> None:
        x, count = site.value(1), len(site.output_types)
        (axis,) = site.static_axes(0, "axis", len(x.shape), count=1)
        if x.shape[axis] % count:
            site.reject(
                0, "axis", f"there {format_shape(x.shape)} does not divide into {count} parts"
            )
        self.split(x, axis, [x.shape[axis] // count] * count)


@op("SPLIT_V", "SplitV", static=[1, 2], scale=ScaleConstraint.SAME, channels=_trace_split_v)
class SplitV(Splitting):
    """Splits into parts of static sizes. One size may be -1, which takes the rest."""

    def __init__(self, site: Site) -> None:
        x = site.value(0)
        sizes = site.static_ints(1, "sizes", len(site.output_types), minimum=-1)
        (axis,) = site.static_axes(2, "axis", len(x.shape), count=1)
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1  # The sum includes the -1.
        if min(sizes) < 0 or sum(sizes) != x.shape[axis]:
            site.reject(1, "sizes", f"they must add up to {x.shape[axis]}")
        self.split(x, axis, sizes)


@op("UNPACK", "Unpack", scale=ScaleConstraint.SAME, effect=ValueEffect.COPY)
class Unpack(Selection):
    """Unstacks a tensor along an axis."""

    def __init__(self, site: Site) -> None:
        x, count = site.value(0), len(site.output_types)
        axis = site.axis_option(len(x.shape))
        site.require(x.shape[axis] == count, f"it has {count} outputs for {x.shape[axis]} parts")
        self.select(x, [index_along(axis, part) for part in range(count)])


@op("REVERSE_V2", "Reverse", static=[1], scale=ScaleConstraint.SAME, effect=ValueEffect.COPY)
class Reverse(Selection):
    """Reverses a tensor along static axes."""

    def __init__(self, site: Site) -> None:
        x = site.value(0)
        axes = site.static_axes(1, "axes", len(x.shape))
        steps = [1, *(-1 if axis in axes else 1 for axis in range(len(x.shape)))]  # Lanes first.
        self.select(x, [tuple(slice(None, None, step) for step in steps)])


class Permutation(Selection):
    """Reshapes the input to `split`, transposes it by `order`, and reshapes that to `shape`."""

    def __init__(self, x: Value, split: Shape, order: Sequence[int], shape: Shape) -> None:
        self.split = split
        self.order = tuple(order)
        self.outputs = [TensorSpec(shape, x.dtype)]

    def parts(self, x: Array) -> list[Array]:
        return [x.reshape(len(x), *self.split).transpose(0, *(axis + 1 for axis in self.order))]


class Transpose(Permutation):
    """Permutes the axes. Compiler passes build this directly, without a `Site`."""

    def __init__(self, x: Value, order: Sequence[int]) -> None:
        super().__init__(x, x.shape, order, tuple(x.shape[axis] for axis in order))


def _trace_transpose(tracer: ChannelTracer, operation: Operation) -> None:
    channels = tracer.channels.get(operation.inputs[0])
    order = tracer.read_ints(operation, 1)
    if channels and order:
        axes = [axis % len(order) for axis in order]
        tracer.set_ids(operation.outputs[0], axes.index(channels.axis), channels.ids)
    else:
        tracer.keep(operation.inputs)


@op(
    "TRANSPOSE",
    "Transpose",
    static=[1],
    scale=ScaleConstraint.SAME,
    effect=ValueEffect.COPY,
    interval=keep_interval,
    channels=_trace_transpose,
)
class _TransposeFromFile(Transpose):
    """The TRANSPOSE operator. An empty permutation reverses the axes."""

    def __init__(self, site: Site) -> None:
        x = site.value(0)
        rank = len(x.shape)
        order = site.static_axes(1, "perm", rank) or list(reversed(range(rank)))
        if sorted(order) != list(range(rank)):
            site.reject(1, "perm", f"it must name each of {rank} axes once")
        super().__init__(x, order)


@op("SPACE_TO_DEPTH", "SpaceToDepth", scale=ScaleConstraint.SAME)
class SpaceToDepth(Permutation):
    """Moves square blocks of pixels into the channel axis."""

    def __init__(self, site: Site) -> None:
        x, block = site.value(0, rank=4), site.positive_option("block_size")
        n, h, w, c = x.shape
        site.require(
            not h % block and not w % block, f"{h}x{w} is no multiple of blocks of {block}"
        )
        split = (n, h // block, block, w // block, block, c)
        super().__init__(x, split, (0, 1, 3, 2, 4, 5), (n, split[1], split[3], c * block * block))


@op("DEPTH_TO_SPACE", "DepthToSpace", scale=ScaleConstraint.SAME)
class DepthToSpace(Permutation):
    """Moves channels into square blocks of pixels (pixel shuffle)."""

    def __init__(self, site: Site) -> None:
        x, block = site.value(0, rank=4), site.positive_option("block_size")
        n, h, w, c = x.shape
        site.require(not c % block**2, f"{c} channels do not fill blocks of {block}x{block}")
        split = replace_axis(x.shape, 3, block, block, c // block**2)
        super().__init__(x, split, (0, 1, 3, 2, 4, 5), (n, h * block, w * block, split[5]))
