"""Operators that copy their inputs into a larger output: concatenation, padding and tiling.

Axis 0 of each array in a `Call` is the lane: one inference of the model. A *static* input is one
whose values are known at compile time.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, chain

import numpy as np

from ...kernels.arrays import Array, Shape
from ..ir import Operation, format_shape
from .base import (
    ActivationFusion,
    Call,
    Op,
    Row,
    ScaleConstraint,
    TensorSpec,
    ValueEffect,
    get_op_def,
    index_along,
    op,
    replace_axis,
)
from .channels import ChannelTracer, pass_last_axis, trace_extension
from .resizing_rules import Extent, ResizedGraph, require_visible_change
from .site import Site


class Placement(Op):
    """A base class that copies input `i` to `y[places[i]]`. A subclass sets `places`."""

    places: Sequence[tuple[int | slice, ...]]
    # One backward call serves all inputs. A call for each would be quadratic in their number.
    joint_backward = recordable = True

    def forward(self, call: Call) -> None:
        for place, x in zip(self.places, call.inputs, strict=False):
            call.backend.copy(x, call.y[place])

    def backward(self, call: Call) -> None:
        for place, dx in zip(self.places, call.dxs, strict=False):
            if dx is not None:
                call.backend.copy(call.dy[place], dx)


def _trace_concatenation(tracer: ChannelTracer, operation: Operation) -> None:
    traced = [tracer.channels[index] for index in operation.inputs if index in tracer.channels]
    if not traced:
        return
    output = operation.outputs[0]
    axis = traced[0].axis
    parts = [tracer.get_ids(index, axis) for index in operation.inputs]
    if axis == operation.options.get("axis", 0) % len(tracer.shapes[output]):
        tracer.set_ids(output, axis, np.concatenate(parts))
        return
    for part in parts[1:]:
        tracer.tie(parts[0], part)
    tracer.set_ids(output, axis, parts[0])


def _record_pieces(resized: ResizedGraph, operation: Operation) -> None:
    """Remember what the joined axis is made of, since a detector joins its levels this way."""
    axis = operation.options.get("axis", 0)
    pieces = [resized.get_extents(index)[axis] for index in operation.inputs]
    joined = Extent(sum(piece.old for piece in pieces), sum(piece.new for piece in pieces))
    require_visible_change(operation, joined, pieces)
    if joined.old != joined.new:
        resized.pieces[joined] = pieces


@op(
    "CONCATENATION",
    "Concat",
    scale=ScaleConstraint.SAME,
    fusing=ActivationFusion.NEVER,
    channels=_trace_concatenation,
    resize=_record_pieces,
)
class Concatenation(Placement):
    """Joins tensors along an existing axis."""

    def __init__(self, site: Site) -> None:
        parts = site.same_type_inputs(range(len(site.inputs)))
        first = parts[0].shape
        axis = site.axis_option(len(first))
        for part in parts:
            site.require(
                len(part.shape) == len(first)
                and replace_axis(part.shape, axis) == replace_axis(first, axis),
                f"{format_shape(first)} and {format_shape(part.shape)} cannot be joined along axis "
                f"{axis}",
            )
        edges = [0, *accumulate(part.shape[axis] for part in parts)]
        self.places = [index_along(axis, slice(*edges[i : i + 2])) for i in range(len(parts))]
        self.outputs = [TensorSpec(replace_axis(first, axis, edges[-1]), parts[0].dtype)]
        self.row_axis = axis

    def pick_rows(self, rows_of: Callable[[int], list[Row]]) -> list[Row]:
        """Return the output as a list of slices along `row_axis`, given those of each input."""
        return list(chain.from_iterable(map(rows_of, range(len(self.places)))))


@op("PACK", "Pack", scale=ScaleConstraint.SAME)
class Pack(Placement):
    """Stacks tensors along a new axis."""

    def __init__(self, site: Site) -> None:
        parts = site.same_type_inputs(range(len(site.inputs)))
        shape = parts[0].shape
        axis = site.axis_option(len(shape) + 1)
        for part in parts:
            site.require(
                part.shape == shape, f"{format_shape(shape)} and {format_shape(part.shape)} differ"
            )
        self.places = [index_along(axis, i) for i in range(len(parts))]
        self.outputs = [TensorSpec((*shape[:axis], len(parts), *shape[axis:]), parts[0].dtype)]


def _pad_shape(shape: Shape, amounts: Sequence[tuple[int, int]]) -> tuple[Shape, tuple[slice, ...]]:
    """Return the padded shape, and the index of the original in a padded array with lanes."""
    sides = list(zip(shape, amounts, strict=True))
    inner = (slice(before, before + size) for size, (before, _) in sides)
    return tuple(size + sum(pair) for size, pair in sides), (slice(None), *inner)


def _fill_value_gradient(call: Call, interior: tuple[int | slice, ...]) -> None:
    """Write the gradient of a padding value: the sum of `dy` outside `interior`."""
    border = call.dy.copy()
    border[interior] = 0
    call.dx.reshape(-1)[...] = border.reshape(len(border), -1).sum(axis=1)


def _trace_pad(tracer: ChannelTracer, operation: Operation) -> None:
    """Trace a padding, which may add channels to widen a residual connection, as in BlazeFace."""
    channels = tracer.channels.get(operation.inputs[0])
    amounts = tracer.read_ints(operation, 1)
    if not (channels and amounts):
        tracer.keep(operation.inputs)
        return
    axis, ids = channels
    before, after = map(tracer.create_ids, amounts[2 * axis : 2 * axis + 2])
    tracer.count_channels(operation, 1, 2 * axis, before)
    tracer.count_channels(operation, 1, 2 * axis + 1, after)
    tracer.set_ids(operation.outputs[0], axis, np.concatenate([before, ids, after]))


@op("PAD", "Pad", static=[1], scale=ScaleConstraint.SAME, channels=_trace_pad)
@op("PADV2", "Pad", static=[1], scale=ScaleConstraint.SAME, channels=_trace_pad)
class Pad(Placement):
    """Pads with zeros, or with the scalar at input 2."""

    joint_backward = recordable = False

    def __init__(self, site: Site) -> None:
        x = site.value(0)
        if site.has(2):
            site.require(
                site.same_type_inputs((0, 2))[1].size == 1, "its fill value (input 2) is no scalar"
            )
        self.amounts = site.static_pairs(1, "paddings", len(x.shape))
        shape, place = _pad_shape(x.shape, self.amounts)
        self.places = [place]
        self.outputs = [TensorSpec(shape, x.dtype)]

    def forward(self, call: Call) -> None:
        fill = call.optional(2)
        call.y.reshape(len(call.y), -1)[...] = 0 if fill is None else fill.reshape(-1, 1)
        super().forward(call)

    def backward(self, call: Call) -> None:
        if call.slot == 0:
            super().backward(call)
            return
        _fill_value_gradient(call, self.places[0])


@op("STABLEHLO_PAD", "StablehloPad")
class InteriorPad(Op):
    """StableHLO's pad, which also pads between elements. Negative edge padding crops."""

    def __init__(self, site: Site) -> None:
        names = "edge_padding_low", "edge_padding_high", "interior_padding"
        self.configure(site, 1, *(site.options.get(name) or () for name in names))

    def configure(self, site: Site, fill_slot: int, *amounts: Sequence[int]) -> None:
        """Set the output and the slices to copy, from the low, high and interior padding."""
        x, fill = site.same_type_inputs((0, fill_slot))
        self.fill_slot = fill_slot
        fits = fill.size == 1 and {*map(len, amounts)} == {len(x.shape)}
        site.require(
            fits and min(amounts[2], default=0) >= 0, f"it does not fit {format_shape(x.shape)}"
        )
        shape = []
        self.source = [slice(None)]  # The input elements that are not cropped.
        self.target = [slice(None)]  # Their positions in the output.
        for size, low, high, interior in zip(x.shape, *amounts, strict=True):
            step = interior + 1
            shape.append(max(0, (size - 1) * step + 1 + low + high))
            first = max(0, -(low // step))
            count = max(0, min(size, -((low - shape[-1]) // step)) - first)
            start = low + first * step
            self.source.append(slice(first, first + count))
            self.target.append(slice(start, start + count * step, step))
        self.outputs = [TensorSpec(tuple(shape), x.dtype)]

    def forward(self, call: Call) -> None:
        call.y.reshape(len(call.y), -1)[...] = call.inputs[self.fill_slot].reshape(-1, 1)
        call.y[tuple(self.target)] = call.x[tuple(self.source)]

    def backward(self, call: Call) -> None:
        if call.slot == 0:
            call.dx.fill(0)
            call.dx[tuple(self.source)] = call.dy[tuple(self.target)]
            return
        _fill_value_gradient(call, tuple(self.target))


@op("DILATE", "Dilate", static=[1])
class Dilate(InteriorPad):
    """Inserts a padding value between the elements along each axis."""

    def __init__(self, site: Site) -> None:
        between = [step - 1 for step in site.static_ints(1, "dilations", minimum=1)]
        self.configure(site, 2, [0] * len(between), [0] * len(between), between)


@op(
    "TILE",
    "Tile",
    static=[1],
    scale=ScaleConstraint.SAME,
    effect=ValueEffect.COPY,
    channels=trace_extension,
)
class Tile(Op):
    """Repeats a tensor along each axis, like `np.tile`."""

    def __init__(self, site: Site) -> None:
        x = site.value(0)
        multiples = site.static_ints(1, "multiples", len(x.shape), minimum=0)
        pairs = list(zip(multiples, x.shape, strict=True))
        # Tiling [H,W] by (a, b) broadcasts [1,H,1,W] to [a,H,b,W].
        self.tiled_shape = tuple(chain.from_iterable(pairs))
        self.input_shape = tuple(chain.from_iterable((1, size) for size in x.shape))
        self.outputs = [TensorSpec(tuple(count * size for count, size in pairs), x.dtype)]

    def forward(self, call: Call) -> None:
        call.y.reshape(len(call.y), *self.tiled_shape)[...] = call.x.reshape(
            len(call.x), *self.input_shape
        )

    def backward(self, call: Call) -> None:
        tiles = call.dy.reshape(len(call.dy), *self.tiled_shape)
        tiles.sum(axis=tuple(range(1, tiles.ndim, 2)), out=call.dx)


class _SpaceBatchOp(Op):
    """A base class for space-to-batch and its inverse.

    Padded images are cut into a grid of blocks, and each position in a block becomes an image.
    """

    def configure(self, site: Site, images: Shape, amounts: Sequence[tuple[int, int]]) -> Shape:
        """Set the geometry for images of this shape and padding, and return the batched shape."""
        spatial = len(self.block)
        rest = images[spatial + 1 :]
        self.padded_shape, self.interior = _pad_shape(
            images, [(0, 0), *amounts, *[(0, 0)] * len(rest)]
        )
        sizes = list(zip(self.padded_shape[1:], self.block, strict=False))
        if any(size % block for size, block in sizes):
            site.reject(1, "block shape", f"the padded input is {format_shape(self.padded_shape)}")
        grid = [size // block for size, block in sizes]
        self.split_shape = (images[0], *chain.from_iterable(zip(grid, self.block, strict=True)), -1)
        in_block, in_grid = range(3, 2 * spatial + 2, 2), range(2, 2 * spatial + 2, 2)
        # In 2D: [lanes,N,H/bh,bh,W/bw,bw,C] -> [lanes,bh,bw,N,H/bh,W/bw,C].
        self.order = (0, *in_block, 1, *in_grid, 2 * spatial + 2)
        return (images[0] * math.prod(self.block), *grid, *rest)

    def read_block(self, site: Site) -> Shape:
        """Read and validate the block shape, and return the input's shape."""
        shape = site.value(0).shape
        self.block = site.static_ints(1, "block shape", minimum=1)
        if len(self.block) >= len(shape):
            site.reject(1, "block shape", f"the input is {format_shape(shape)}")
        return shape

    def _padded_views(self, like: Array) -> tuple[Array, Array]:
        """Allocate padded images, and return two views: their interior, and all in batch order."""
        padded = np.zeros((len(like), *self.padded_shape), like.dtype)
        return padded[self.interior], padded.reshape(len(like), *self.split_shape).transpose(
            self.order
        )

    def to_batch(self, images: Array, batch: Array) -> None:
        """Pad `images` and rearrange them into `batch`."""
        inner, blocks = self._padded_views(images)
        inner[...] = images
        batch.reshape(blocks.shape)[...] = blocks

    def to_space(self, batch: Array, images: Array) -> None:
        """Rearrange `batch` and crop it into `images`."""
        inner, blocks = self._padded_views(images)
        blocks[...] = batch.reshape(blocks.shape)
        images[...] = inner


def _resize_space_to_batch(resized: ResizedGraph, operation: Operation) -> None:
    """Pad the ends just enough that the blocks divide the new size, as a dilated layer needs."""
    blocks = resized.read_ints(operation, 1)
    paddings = resized.read_ints(operation, 2)
    extents = resized.get_extents(operation.inputs[0])[1:]
    for block, padding, extent in zip(blocks, paddings, extents, strict=False):
        padding[1] = padding[0] + -(extent.new + 2 * padding[0]) % block
    resized.set_constant(operation, 2, paddings)


def _resize_batch_to_space(resized: ResizedGraph, operation: Operation) -> None:
    """Crop as much more from the ends as the matching SpaceToBatchND now pads."""
    source: Operation | None = operation
    while source and not get_op_def(source).is_a(SpaceToBatch):
        source = resized.graph.producers.get(source.inputs[0])
    if source and (source.index, 2) in resized.constants:
        growth = resized.constants[source.index, 2] - resized.read_ints(source, 2)
        resized.set_constant(operation, 2, resized.read_ints(operation, 2) + growth)


@op(
    "SPACE_TO_BATCH_ND",
    "SpaceToBatchND",
    static=[1, 2],
    scale=ScaleConstraint.SAME,
    channels=pass_last_axis,
    resize=_resize_space_to_batch,
)
class SpaceToBatch(_SpaceBatchOp):
    """Pads images, and moves each position within a block to the batch axis."""

    def __init__(self, site: Site) -> None:
        images = self.read_block(site)
        batch = self.configure(site, images, site.static_pairs(2, "paddings", len(self.block)))
        self.outputs = [TensorSpec(batch, site.value(0).dtype)]

    def forward(self, call: Call) -> None:
        self.to_batch(call.x, call.y)

    def backward(self, call: Call) -> None:
        self.to_space(call.dy, call.dx)


@op(
    "BATCH_TO_SPACE_ND",
    "BatchToSpaceND",
    static=[1, 2],
    scale=ScaleConstraint.SAME,
    channels=pass_last_axis,
    resize=_resize_batch_to_space,
)
class BatchToSpace(_SpaceBatchOp):
    """Interleaves images of a batch into blocks, and crops the result."""

    def __init__(self, site: Site) -> None:
        batch = self.read_block(site)
        crops = site.static_pairs(2, "crops", len(self.block))
        count, remainder = divmod(batch[0], math.prod(self.block))
        if remainder:
            site.reject(1, "block shape", f"the input has {batch[0]} images")
        sizes = [
            size * block - sum(crop)
            for size, block, crop in zip(batch[1:], self.block, crops, strict=False)
        ]
        if min(sizes, default=1) < 1:
            site.reject(2, "crops", "they leave nothing")
        images = (count, *sizes, *batch[len(sizes) + 1 :])
        self.configure(site, images, crops)
        self.outputs = [TensorSpec(images, site.value(0).dtype)]

    def forward(self, call: Call) -> None:
        self.to_space(call.x, call.y)

    def backward(self, call: Call) -> None:
        self.to_batch(call.dy, call.dx)
