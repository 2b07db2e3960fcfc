"""Reductions along axes, argmax and top-k, and cumulative sums.

Axis 0 of each array in a `Call` is the lane: one inference of the model. A *static* input is one
whose values are known at compile time. In `reads`, which lists the inputs that `backward` needs,
OUTPUT stands for the outputs.
"""

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from ...kernels.arrays import Array
from ...kernels.reduce import sum_to
from ..intervals import keep_interval
from ..ir import Operation, format_shape
from .base import (
    OUTPUT,
    Call,
    Decision,
    Op,
    ScaleConstraint,
    TensorSpec,
    Traits,
    define,
    op,
    replace_axis,
)
from .channels import ChannelTracer
from .resizing_rules import ResizedGraph, require_same_axes
from .site import Site


class Reduction(Op):
    """Reduces with `ufunc` along the static axes in input 1. Subclasses add the gradient."""

    def __init__(self, site: Site, ufunc: np.ufunc = np.add, kinds: str = "fiu") -> None:
        x = site.value(0, kinds=kinds)
        axes = set(site.static_axes(1, "axes", len(x.shape)) if x.shape else ())
        self.ufunc = ufunc
        self.axes = tuple(sorted(axis + 1 for axis in axes))  # Counting the lane axis.
        self.count = math.prod(x.shape[axis] for axis in axes)
        site.require(self.count or ufunc.identity is not None, "it reduces an empty axis")
        self.keepdims_shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
        squeezed_shape = tuple(n for axis, n in enumerate(x.shape) if axis not in axes)
        self.outputs = [
            TensorSpec(
                self.keepdims_shape if site.bool_option("keep_dims") else squeezed_shape, x.dtype
            )
        ]

    def with_reduced_axes(self, reduced: Array) -> Array:
        """Return a view of the output or its gradient with the reduced axes at length 1."""
        return reduced.reshape(len(reduced), *self.keepdims_shape)

    def forward(self, call: Call) -> None:
        self.ufunc.reduce(call.x, axis=self.axes, keepdims=True, out=self.with_reduced_axes(call.y))


def _trace_reduction(tracer: ChannelTracer, operation: Operation) -> None:
    source = operation.inputs[0]
    channels = tracer.channels.get(source)
    listed = tracer.read_ints(operation, 1)
    axes = {axis % len(tracer.shapes[source]) for axis in listed or ()} if channels else set()
    if not channels or listed is None or channels.axis in axes:
        tracer.keep([source])
        return
    dropped = 0 if operation.options.get("keep_dims") else sum(a < channels.axis for a in axes)
    tracer.set_ids(operation.outputs[0], channels.axis - dropped, channels.ids)


def _require_same_reduced_axes(resized: ResizedGraph, operation: Operation) -> None:
    """Refuse a change to the axes whose length a sum or an index depends on."""
    require_same_axes(resized, operation, resized.read_ints(operation, 1).ravel().tolist())


@op(
    "SUM",
    "ReduceSUM",
    static=[1],
    scale=ScaleConstraint.FREE,
    channels=_trace_reduction,
    resize=_require_same_reduced_axes,
)
class Sum(Reduction):
    """Sums along static axes."""

    def forward(self, call: Call) -> None:
        sum_to(call.x, self.with_reduced_axes(call.y))

    def backward(self, call: Call) -> None:
        call.dx[...] = self.with_reduced_axes(call.dy)


def make_mean_operation(index: int, data: int, axes: int, output: int) -> Operation:
    """Return a new MEAN for a graph edit. It drops the axes that it averages."""
    return Operation(index, "MEAN", (data, axes), (output,), {})


@op(
    "MEAN",
    "ReduceMean",
    static=[1],
    scale=ScaleConstraint.FREE,
    interval=keep_interval,
    channels=_trace_reduction,
)
class Mean(Sum):
    """Averages along static axes."""

    def forward(self, call: Call) -> None:
        if call.y.dtype.kind == "f":
            super().forward(call)
            call.y /= self.count
        else:
            self.with_reduced_axes(call.y)[...] = call.x.mean(axis=self.axes, keepdims=True)

    def backward(self, call: Call) -> None:
        call.dx[...] = self.with_reduced_axes(call.dy) / self.count


class ReduceExtreme(Reduction):
    """A maximum or minimum. Ties share the gradient, as in TensorFlow and PyTorch's `amax`."""

    def reads(self, slot: int) -> Collection[int]:
        """Keep the input and the output, which `backward` compares to find the extremes."""
        return (0, OUTPUT)

    def backward(self, call: Call) -> None:
        np.equal(call.x, self.with_reduced_axes(call.y), out=call.dx)
        call.dx *= self.with_reduced_axes(call.dy) / call.dx.sum(axis=self.axes, keepdims=True)


class ReduceProduct(Reduction):
    """Multiplies along static axes."""

    def reads(self, slot: int) -> Collection[int]:
        return (0,)

    def backward(self, call: Call) -> None:
        # The derivative is the product of the other elements, which is the whole product over x,
        # except at zeros: a lone zero gets the product of the rest, and all else gets 0.
        zero = call.x == 0
        nonzero = np.where(zero, 1, call.x)
        others = nonzero.prod(axis=self.axes, keepdims=True) / nonzero
        call.dx[...] = (
            self.with_reduced_axes(call.dy)
            * others
            * (zero.sum(axis=self.axes, keepdims=True) == zero)
        )


define(
    "REDUCE_MAX",
    "ReduceMax",
    partial(ReduceExtreme, ufunc=np.maximum),
    channels=_trace_reduction,
    static=[1],
    scale=ScaleConstraint.SAME,
)
define(
    "REDUCE_MIN",
    "ReduceMin",
    partial(ReduceExtreme, ufunc=np.minimum),
    channels=_trace_reduction,
    static=[1],
    scale=ScaleConstraint.SAME,
)
_product = partial(ReduceProduct, ufunc=np.multiply)
define("REDUCE_PROD", "ReduceProd", _product, static=[1], scale=ScaleConstraint.FREE)
for _kind, _name, _ufunc in (
    ("REDUCE_ANY", "ReduceAny", np.logical_or),
    ("REDUCE_ALL", "ReduceAll", np.logical_and),
):
    define(_kind, _name, partial(Reduction, ufunc=_ufunc, kinds="b"), static=[1], gradient=False)


class Ranking(Op):
    """A base class for argmax, argmin and top-k. The last output holds indices along `axis`."""

    axis: int


class ArgExtreme(Ranking):
    """Argmax or argmin, depending on `find`."""

    def __init__(self, site: Site, find: Callable[..., Array]) -> None:
        x = site.value(0)
        (self.axis,) = site.static_axes(1, "axis", len(x.shape), count=1)
        self.find = find
        self.outputs = [TensorSpec(replace_axis(x.shape, self.axis), site.output_types[0])]

    def forward(self, call: Call) -> None:
        call.y[...] = self.find(call.x, axis=self.axis + 1)


for _kind, _find, _decision in (
    ("ARG_MAX", np.argmax, Decision.ARGMAX),
    ("ARG_MIN", np.argmin, Decision.ARGMIN),
):
    _traits = Traits(
        static=[1],
        gradient=False,
        scale=ScaleConstraint.FIXED_OUTPUT,
        decision=_decision,
        resize=_require_same_reduced_axes,
    )
    define(_kind, "ArgMinMax", partial(ArgExtreme, find=_find), **_traits)


@op(
    "TOPK_V2",
    "TopKV2",
    static=[1],
    decision=Decision.ARGMAX,
    scale=ScaleConstraint.SAME,
    resize=partial(require_same_axes, axes=[-1]),
)
class TopK(Ranking):
    """Outputs the k largest values on the last axis, and their indices. Ties stay in order."""

    def __init__(self, site: Site) -> None:
        x = site.value(0, kinds="fiu")
        (self.k,) = site.static_ints(1, "k", 1, minimum=0)
        if not x.shape or self.k > x.shape[-1]:
            site.reject(1, "k", f"the input is {format_shape(x.shape)}")
        self.axis = len(x.shape) - 1
        shape = (*x.shape[:-1], self.k)
        self.outputs = [TensorSpec(shape, x.dtype), TensorSpec(shape, site.output_types[-1])]
        self.scratch_per_lane = 3 * x.size

    def forward(self, call: Call) -> None:
        descending = -call.x if call.x.dtype.kind == "f" else ~call.x  # Negation could overflow.
        call.outputs[1][...] = np.argsort(descending, kind="stable")[..., : self.k]
        call.y[...] = np.take_along_axis(call.x, call.outputs[1], -1)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the outputs for `backward`, which needs the indices in the second one."""
        return (OUTPUT,)

    def backward(self, call: Call) -> None:
        call.dx.fill(0)
        np.put_along_axis(call.dx, call.outputs[1], call.dy, -1)


@op("CUMSUM", "Cumsum", static=[1], scale=ScaleConstraint.FREE)
class Cumsum(Op):
    """A cumulative sum. Its gradient is the cumulative sum in the other direction."""

    def __init__(self, site: Site) -> None:
        x = site.value(0, kinds="fiu")
        (self.axis,) = site.static_axes(1, "axis", len(x.shape), count=1)
        self.exclusive, self.reverse = site.bool_option("exclusive"), site.bool_option("reverse")
        self.outputs = [TensorSpec(x.shape, x.dtype)]

    def _scan(self, x: Array, y: Array, reverse: bool) -> None:
        x, y = (np.moveaxis(array, self.axis + 1, 0) for array in (x, y))
        if reverse:
            x, y = x[::-1], y[::-1]
        if self.exclusive:
            y[:1] = 0
            x, y = x[:-1], y[1:]
        x.cumsum(axis=0, out=y)

    def forward(self, call: Call) -> None:
        self._scan(call.x, call.y, self.reverse)

    def backward(self, call: Call) -> None:
        self._scan(call.dy, call.dx, not self.reverse)
