"""Operators that change only a tensor's shape, or only how the file stores its values.

A `Site` holds an operation's inputs and options, and validates them. `effect=` says what an
operator does to values: ENCODE stores them in fewer bits, and DECODE expands them. `scale=` says
whether integer kernels need the SAME quantization on input and output, or leave it FREE.
"""

import math

import numpy as np

from ...kernels.arrays import Shape
from ..ir import Operation, format_shape
from .base import Call, Op, ScaleConstraint, TensorSpec, ValueEffect, define, op
from .channels import ChannelTracer, pass_channels, trace_view
from .resizing_rules import ResizedGraph, follow_reshape
from .site import Site


class View(Op):
    """Passes its input on, optionally in another shape.

    The compiler normally lets the output share the input's memory. `forward` and `backward` copy,
    and run only when it does not.
    """

    def __init__(self, site: Site, shape: Shape | None = None) -> None:
        x = site.value(0)
        self.outputs = [TensorSpec(x.shape if shape is None else shape, x.dtype)]

    def forward(self, call: Call) -> None:
        call.y[...] = call.x.reshape(call.y.shape)

    def backward(self, call: Call) -> None:
        call.dx[...] = call.dy.reshape(call.dx.shape)


# Quantized tensors are computed as floats too, so these two only pass their input on.
define(
    "QUANTIZE",
    "Quantize",
    View,
    scale=ScaleConstraint.FREE,
    effect=ValueEffect.ENCODE,
    channels=pass_channels,
)
define(
    "DEQUANTIZE",
    "Dequantize",
    View,
    scale=ScaleConstraint.FLOAT_OUTPUT,
    effect=ValueEffect.DECODE,
    channels=pass_channels,
)


def make_quantize_operation(index: int, source: int, output: int) -> Operation:
    """Return a new QUANTIZE operation for a graph edit. It also converts between integer types."""
    return Operation(index, "QUANTIZE", (source,), (output,))


def make_dequantize_operation(index: int, stored: int, output: int) -> Operation:
    """Return a new DEQUANTIZE operation for a graph edit."""
    return Operation(index, "DEQUANTIZE", (stored,), (output,))


@op("DENSIFY", "Densify", effect=ValueEffect.DECODE)
class Densify(View):
    """Expands a sparse constant. The output keeps the input's quantization, even per channel."""


def _trace_reshape(tracer: ChannelTracer, operation: Operation) -> None:
    trace_view(tracer, operation)
    if channels := tracer.channels.get(operation.outputs[0]):
        sizes = tracer.read_ints(operation, 1)
        if sizes is None or sizes[channels.axis] != -1:
            tracer.count_channels(operation, 1, channels.axis, channels.ids)


def _resize_reshape(resized: ResizedGraph, operation: Operation) -> None:
    old = resized.read_ints(operation, 1)
    resized.set_constant(operation, 1, np.where(old == -1, -1, follow_reshape(resized, operation)))


@op(
    "RESHAPE",
    "Reshape",
    static=[1],
    resize=_resize_reshape,
    channels=_trace_reshape,
    scale=ScaleConstraint.SAME,
    effect=ValueEffect.RESHAPE,
)
class Reshape(View):
    """Reshapes to the static shape in input 1 or in the option `new_shape`. One size may be -1."""

    def __init__(self, site: Site) -> None:
        x = site.value(0)
        from_input = site.has(1) and (
            len(site.value(1).shape) == 1 or site.options.get("new_shape") is None
        )
        sizes = (
            site.static_ints(1, "shape")
            if from_input
            else list(site.options.get("new_shape") or ())
        )
        if sizes == [0] and x.size == 1:  # How old converters wrote a scalar.
            sizes = []
        known = math.prod(size for size in sizes if size != -1)
        shape = tuple(x.size // max(known, 1) if size == -1 else size for size in sizes)
        if sizes.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != x.size:
            reason = f"the input {format_shape(x.shape)} has {x.size} elements"
            if from_input:
                site.reject(1, "shape", reason)
            site.fail(f"the option new_shape is {sizes}, but {reason}")
        super().__init__(site, shape)


@op(
    "SQUEEZE",
    "Squeeze",
    scale=ScaleConstraint.SAME,
    effect=ValueEffect.RESHAPE,
    channels=trace_view,
)
class Squeeze(View):
    """Removes the listed axes of length 1, or all of them."""

    def __init__(self, site: Site) -> None:
        shape = site.value(0).shape
        rank = len(shape)
        listed = list(site.options.get("squeeze_dims") or ())
        site.require(
            all(-rank <= axis < rank and shape[axis] == 1 for axis in listed),
            f"the option squeeze_dims is {listed}, but the input is {format_shape(shape)}",
        )
        axes = {axis % rank for axis in listed} or set(range(rank))
        super().__init__(site, tuple(n for i, n in enumerate(shape) if n != 1 or i not in axes))


@op(
    "EXPAND_DIMS",
    "ExpandDims",
    static=[1],
    scale=ScaleConstraint.SAME,
    effect=ValueEffect.RESHAPE,
    channels=trace_view,
)
class ExpandDims(View):
    """Inserts an axis of length 1."""

    def __init__(self, site: Site) -> None:
        shape = site.value(0).shape
        (axis,) = site.static_axes(1, "axis", len(shape) + 1, count=1)
        super().__init__(site, (*shape[:axis], 1, *shape[axis:]))
