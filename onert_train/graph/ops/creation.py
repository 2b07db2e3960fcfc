"""Operators that create a tensor from shapes and scalars. None of them has a gradient.

Axis 0 of each array in a `Call` is the lane: one inference of the model. A *static* input is one
whose values are known at compile time.
"""

import math

import numpy as np

from .base import Call, Op, TensorSpec, op, with_rank
from .site import Site


@op("SHAPE", "Shape", gradient=False, reads_values=False)
class ShapeOf(Op):
    """Outputs its input's shape."""

    def __init__(self, site: Site) -> None:
        self.shape = site.value(0).shape
        self.outputs = [TensorSpec((len(self.shape),), site.output_types[0])]

    def forward(self, call: Call) -> None:
        call.y[...] = self.shape


@op("RANK", "Rank", gradient=False, reads_values=False)
class Rank(Op):
    """Outputs its input's number of axes."""

    def __init__(self, site: Site) -> None:
        self.rank = len(site.value(0).shape)
        self.outputs = [TensorSpec((), site.output_types[0])]

    def forward(self, call: Call) -> None:
        call.y.fill(self.rank)


@op("BROADCAST_ARGS", "BroadcastArgs", static=[0, 1], gradient=False)
class BroadcastArgs(Op):
    """Outputs the shape that two static shapes broadcast to."""

    def __init__(self, site: Site) -> None:
        self.shape = site.broadcast(
            *(tuple(site.static_ints(slot, "shape", minimum=0)) for slot in (0, 1))
        )
        self.outputs = [TensorSpec((len(self.shape),), site.value(0).dtype)]

    def forward(self, call: Call) -> None:
        call.y[...] = self.shape


@op("ZEROS_LIKE", "ZerosLike", gradient=False, reads_values=False)
class ZerosLike(Op):
    """Outputs zeros with its input's shape and type."""

    def __init__(self, site: Site) -> None:
        self.outputs = [TensorSpec(site.value(0).shape, site.value(0).dtype)]

    def forward(self, call: Call) -> None:
        call.y.fill(0)


def _scalar_type(site: Site, *slots: int) -> np.dtype[np.generic]:
    """Check that these inputs are scalars of one type, and return that type."""
    values = site.same_type_inputs(slots)
    for slot, value in zip(slots, values, strict=True):
        site.require(value.size == 1, f"input {slot} must be one value, not {list(value.shape)}")
    return values[0].dtype


@op("FILL", "Fill", static=[0], gradient=False)
class Fill(Op):
    """Fills a static shape with a scalar."""

    def __init__(self, site: Site) -> None:
        self.outputs = [
            TensorSpec(tuple(site.static_ints(0, "shape", minimum=0)), _scalar_type(site, 1))
        ]

    def forward(self, call: Call) -> None:
        call.y[...] = with_rank(call.inputs[1].reshape(-1), call.y.ndim)


@op("RANGE", "Range", static=[0, 1, 2], gradient=False)
class Range(Op):
    """Outputs `arange(start, limit, delta)` for static arguments."""

    def __init__(self, site: Site) -> None:
        dtype = _scalar_type(site, 0, 1, 2)
        self.start, limit, self.delta = (
            site.static_array(slot, name, "fi").reshape(())
            for slot, name in enumerate(("start", "limit", "delta"))
        )
        with np.errstate(all="ignore"):
            count = float((limit - self.start) / self.delta)
        if not 0 <= count < math.inf:
            site.reject(2, "delta", f"it does not lead from {self.start} to {limit}")
        self.outputs = [TensorSpec((math.ceil(count),), dtype)]

    def forward(self, call: Call) -> None:
        call.y[...] = self.start + np.arange(call.y.shape[1]) * self.delta


@op("ONE_HOT", "OneHot", static=[1], gradient=False)
class OneHot(Op):
    """One-hot encoding. Its inputs are the indices, the depth, and the on and off values."""

    def __init__(self, site: Site) -> None:
        shape = site.value(0, "indices", kinds="iu").shape
        (self.depth,) = site.static_ints(1, "depth", 1, minimum=1)
        self.axis = site.axis_option(len(shape) + 1, default=-1)
        expanded = (*shape[: self.axis], self.depth, *shape[self.axis :])
        self.outputs = [TensorSpec(expanded, _scalar_type(site, 2, 3))]

    def forward(self, call: Call) -> None:
        on, off = (with_rank(call.inputs[slot].reshape(-1), call.y.ndim) for slot in (2, 3))
        hot = call.x[..., None] == np.arange(self.depth)
        call.y[...] = np.where(np.moveaxis(hot, -1, self.axis + 1), on, off)
