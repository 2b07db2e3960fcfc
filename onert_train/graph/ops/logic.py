"""Comparisons, selection by a condition, and type conversions.

Axis 0 of each array in a `Call` is the lane: one inference of the model. `decision=` says how an
operator at the end of a model turns scores into a prediction.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from ..ir import format_shape
from .arithmetic import Broadcasting
from .base import Call, Decision, Op, ScaleConstraint, TensorSpec, Traits, ValueEffect, define, op
from .site import Site


class Comparison(Broadcasting):
    """Compares two tensors element-wise, and outputs booleans."""

    in_place = False

    def __init__(self, site: Site, compare: np.ufunc) -> None:
        a, b = site.same_type_inputs((0, 1))
        self.compare = compare
        self.outputs = [TensorSpec(site.broadcast(a.shape, b.shape), np.dtype(bool))]

    def forward(self, call: Call) -> None:
        self.compare(*self.aligned(call)[:2], out=call.y)


for _kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    _compare = getattr(np, _kind.lower())
    _traits = Traits(gradient=False)
    if _kind.startswith(("LESS", "GREATER")):
        _traits["decision"] = Decision.LESS if _kind.startswith("LESS") else Decision.GREATER
    define(_kind, "Comparison", partial(Comparison, compare=_compare), **_traits)


@op("SELECT_V2", "Select", scale=ScaleConstraint.SAME)
class Select(Broadcasting):
    """`np.where(condition, a, b)`. With `picks_rows`, a vector condition selects along axis 0."""

    def __init__(self, site: Site, picks_rows: bool = False) -> None:
        condition = site.value(0, "condition", kinds="b").shape
        if_true, if_false = site.same_type_inputs((1, 2))
        self.picks_rows = picks_rows and len(condition) == 1 and len(if_true.shape) > 1
        if self.picks_rows:
            condition += (1,) * (len(if_true.shape) - 1)
        self.outputs = [
            TensorSpec(site.broadcast(condition, if_true.shape, if_false.shape), if_true.dtype)
        ]

    def aligned(self, call: Call) -> list[Any]:
        """Return the condition and both choices, with axes that broadcast."""
        arrays = super().aligned(call)
        if self.picks_rows:
            arrays[0] = arrays[0].swapaxes(1, -1)
        return arrays[:3]

    def forward(self, call: Call) -> None:
        call.y[...] = np.where(*self.aligned(call))

    def reads(self, slot: int) -> Collection[int]:
        """Keep the condition for `backward`."""
        return (0,)

    def backward(self, call: Call) -> None:
        call.dx[...] = np.where(self.aligned(call)[0] == (call.slot == 1), call.dy, 0)


# Unlike SELECT_V2, SELECT lets a vector of conditions choose along the first axis.
define("SELECT", "Select", partial(Select, picks_rows=True), scale=ScaleConstraint.SAME)


@op("CAST", "Cast", effect=ValueEffect.COPY, decision=Decision.FLOOR, reads_quantized=True)
class Cast(Op):
    """Converts the type.

    Of a complex number it keeps the real part, and of a quantized tensor the stored integers.
    """

    def __init__(self, site: Site) -> None:
        x = site.value(0)
        dtype = site.output_types[0]
        self.quantization, output_quantization = site.quantizations
        site.require_supported(not output_quantization, "a cast to a quantized type")
        site.require_supported(
            not self.quantization or self.quantization.scale.size == 1,
            "a cast of scales per channel",
        )
        self.passes_gradient = (0,) if x.dtype == dtype and not self.quantization else ()
        self.outputs = [TensorSpec(x.shape, dtype)]
        # Round to whole integers, unless the output is float and the input is not being rounded.
        self.is_rounded = dtype.kind != "f" or bool(0 in site.ranges and site.ranges[0].step)

    def forward(self, call: Call) -> None:
        x = call.x if call.y.dtype.kind in "cb" else call.x.real
        if self.quantization:
            x = x / self.quantization.scale.item() + self.quantization.zero_point.item()
            x = np.rint(x) if self.is_rounded else x
        np.copyto(call.y, x, casting="unsafe")

    def backward(self, call: Call) -> None:
        dy = call.dy if call.dx.dtype.kind == "c" else call.dy.real
        call.dx[...] = dy / self.quantization.scale.item() if self.quantization else dy


@op("BITCAST", "Bitcast", gradient=False)
class Bitcast(Op):
    """Reinterprets bytes. A wider type consumes the last axis, and a narrower type adds one."""

    def __init__(self, site: Site) -> None:
        x, dtype = site.value(0, kinds="fiu"), site.output_types[0]
        site.require_supported(not any(site.quantizations), "a quantized tensor")
        # Floats have the file's 32 bits, even when they are computed in float64.
        self.types = [np.dtype(np.float32) if t.kind == "f" else t for t in (x.dtype, dtype)]
        input_bytes, output_bytes = (file_type.itemsize for file_type in self.types)
        site.require(
            output_bytes <= input_bytes or x.shape[-1:] == (output_bytes // input_bytes,),
            f"{format_shape(x.shape)} does not fit",
        )
        if output_bytes < input_bytes:
            shape = (*x.shape, input_bytes // output_bytes)
        elif output_bytes > input_bytes:
            shape = x.shape[:-1]
        else:
            shape = x.shape
        self.outputs = [TensorSpec(shape, dtype)]

    def forward(self, call: Call) -> None:
        call.y[...] = (
            call.x.astype(self.types[0]).reshape(-1).view(self.types[1]).reshape(call.y.shape)
        )


@op("BUCKETIZE", "Bucketize", gradient=False)
class Bucketize(Op):
    """Outputs the index of each value's bucket, given sorted boundaries."""

    def __init__(self, site: Site) -> None:
        self.edges = np.array(site.options.get("boundaries") or (), np.float32)
        site.require((np.diff(self.edges) >= 0).all(), "its boundaries are not in order")
        self.outputs = [TensorSpec(site.value(0, kinds="fi").shape, np.dtype(np.int32))]

    def forward(self, call: Call) -> None:
        call.y[...] = np.searchsorted(self.edges, call.x, "right")


@op("WHERE", "Where", static=[0], gradient=False)
class Where(Op):
    """Outputs the indices of the true elements of a static input."""

    def __init__(self, site: Site) -> None:
        self.indices = np.argwhere(site.static_array(0, "condition", "fiub"))
        self.outputs = [TensorSpec(self.indices.shape, np.dtype(np.int64))]

    def forward(self, call: Call) -> None:
        call.y[...] = self.indices
