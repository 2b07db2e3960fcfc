"""Operators that change the shape alone, or only how the file stores the numbers."""

import math

from ...kernels.arrays import Shape
from ..ir import Operation, show
from .base import Call, Effect, Op, Scale, Spec, define, op
from .site import Site


class View(Op):
    """The schedule lets the output share the input's memory; these copies run only without that."""

    def __init__(self, site: Site, shape: Shape | None = None) -> None:
        x = site.value(0)
        self.outputs = [Spec(x.shape if shape is None else shape, x.dtype)]

    def forward(self, c: Call) -> None:
        c.y[...] = c.x.reshape(c.y.shape)

    def backward(self, c: Call) -> None:
        c.dx[...] = c.dy.reshape(c.dx.shape)


# Everything is computed in real numbers, so these have nothing left to do.
define("QUANTIZE", "Quantize", View, scale=Scale.FREE, effect=Effect.ENCODE)
define("DEQUANTIZE", "Dequantize", View, scale=Scale.DROPPED, effect=Effect.DECODE)


def decoding(index: int, stored: int, output: int) -> Operation:
    """A new operator, for edits."""
    return Operation(index, "DEQUANTIZE", (stored,), (output,))


@op("DENSIFY", "Densify", effect=Effect.DECODE)
class Densify(View):
    """Its output is still a constant in the input's codes, which may have a scale per channel."""


@op("RESHAPE", "Reshape", static=[1], scale=Scale.KEPT, effect=Effect.RESHAPE)
class Reshape(View):
    def __init__(self, site: Site) -> None:
        x = site.value(0)
        from_input = site.has(1) and (
            len(site.value(1).shape) == 1 or site.options.get("new_shape") is None
        )
        sizes = site.ints(1, "shape") if from_input else list(site.options.get("new_shape") or ())
        if sizes == [0] and x.size == 1:  # How old converters wrote a scalar.
            sizes = []
        known = math.prod(size for size in sizes if size != -1)
        shape = tuple(x.size // max(known, 1) if size == -1 else size for size in sizes)
        if sizes.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != x.size:
            reason = f"the input {show(x.shape)} has {x.size} elements"
            if from_input:
                site.reject(1, "shape", reason)
            site.fail(f"the option new_shape is {sizes}, but {reason}")
        super().__init__(site, shape)


@op("SQUEEZE", "Squeeze", scale=Scale.KEPT, effect=Effect.RESHAPE)
class Squeeze(View):
    def __init__(self, site: Site) -> None:
        shape = site.value(0).shape
        rank, listed = len(shape), list(site.options.get("squeeze_dims") or ())
        site.require(
            all(-rank <= axis < rank and shape[axis] == 1 for axis in listed),
            f"the option squeeze_dims is {listed}, but the input is {show(shape)}",
        )
        axes = {axis % rank for axis in listed} or set(range(rank))
        super().__init__(site, tuple(n for i, n in enumerate(shape) if n != 1 or i not in axes))


@op("EXPAND_DIMS", "ExpandDims", static=[1], scale=Scale.KEPT, effect=Effect.RESHAPE)
class ExpandDims(View):
    def __init__(self, site: Site) -> None:
        shape = site.value(0).shape
        (axis,) = site.axes(1, "axis", len(shape) + 1, count=1)
        super().__init__(site, (*shape[:axis], 1, *shape[axis:]))
