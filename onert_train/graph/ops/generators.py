"""Operators that make a tensor from shapes and a few numbers. None has a gradient."""

import math

import numpy as np

from .base import Call, Op, Spec, op, with_rank
from .site import Site


@op("SHAPE", "Shape", gradient=False, reads_values=False)
class ShapeOf(Op):
    def __init__(self, site: Site) -> None:
        self.shape = site.value(0).shape
        self.outputs = [Spec((len(self.shape),), site.output_types[0])]

    def forward(self, c: Call) -> None:
        c.y[...] = self.shape


@op("RANK", "Rank", gradient=False, reads_values=False)
class Rank(Op):
    def __init__(self, site: Site) -> None:
        self.rank = len(site.value(0).shape)
        self.outputs = [Spec((), site.output_types[0])]

    def forward(self, c: Call) -> None:
        c.y.fill(self.rank)


@op("BROADCAST_ARGS", "BroadcastArgs", static=[0, 1], gradient=False)
class BroadcastArgs(Op):
    def __init__(self, site: Site) -> None:
        self.shape = site.broadcast(*(tuple(site.ints(slot, "shape", least=0)) for slot in (0, 1)))
        self.outputs = [Spec((len(self.shape),), site.value(0).dtype)]

    def forward(self, c: Call) -> None:
        c.y[...] = self.shape


@op("ZEROS_LIKE", "ZerosLike", gradient=False, reads_values=False)
class ZerosLike(Op):
    def __init__(self, site: Site) -> None:
        self.outputs = [Spec(site.value(0).shape, site.value(0).dtype)]

    def forward(self, c: Call) -> None:
        c.y.fill(0)


def _scalar_type(site: Site, *slots: int) -> np.dtype[np.generic]:
    values = site.alike(slots)
    for slot, value in zip(slots, values, strict=True):
        site.require(value.size == 1, f"input {slot} must be one value, not {list(value.shape)}")
    return values[0].dtype


@op("FILL", "Fill", static=[0], gradient=False)
class Fill(Op):
    def __init__(self, site: Site) -> None:
        self.outputs = [Spec(tuple(site.ints(0, "shape", least=0)), _scalar_type(site, 1))]

    def forward(self, c: Call) -> None:
        c.y[...] = with_rank(c.inputs[1].reshape(-1), c.y.ndim)


@op("RANGE", "Range", static=[0, 1, 2], gradient=False)
class Range(Op):
    def __init__(self, site: Site) -> None:
        dtype = _scalar_type(site, 0, 1, 2)
        self.start, limit, self.delta = (
            site.known(slot, name, "fi").reshape(())
            for slot, name in enumerate(("start", "limit", "delta"))
        )
        with np.errstate(all="ignore"):
            count = float((limit - self.start) / self.delta)
        if not 0 <= count < math.inf:
            site.reject(2, "delta", f"it does not lead from {self.start} to {limit}")
        self.outputs = [Spec((math.ceil(count),), dtype)]

    def forward(self, c: Call) -> None:
        c.y[...] = self.start + np.arange(c.y.shape[1]) * self.delta


@op("ONE_HOT", "OneHot", static=[1], gradient=False)
class OneHot(Op):
    def __init__(self, site: Site) -> None:
        shape = site.value(0, "indices", kinds="iu").shape
        (self.depth,) = site.ints(1, "depth", 1, least=1)
        self.axis = site.axis_option(len(shape) + 1, default=-1)
        expanded = (*shape[: self.axis], self.depth, *shape[self.axis :])
        self.outputs = [Spec(expanded, _scalar_type(site, 2, 3))]

    def forward(self, c: Call) -> None:
        on, off = (with_rank(c.inputs[slot].reshape(-1), c.y.ndim) for slot in (2, 3))
        hot = c.x[..., None] == np.arange(self.depth)
        c.y[...] = np.where(np.moveaxis(hot, -1, self.axis + 1), on, off)
