"""Comparisons, choices and changes of type."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from .arithmetic import Broadcasting
from .base import Call, Effect, Op, Scale, Spec, define, op
from .site import Site


class Comparison(Broadcasting):
    in_place = False

    def __init__(self, site: Site, compare: np.ufunc) -> None:
        a, b = site.alike((0, 1))
        self.compare = compare
        self.outputs = [Spec(site.broadcast(a.shape, b.shape), np.dtype(bool))]

    def forward(self, c: Call) -> None:
        self.compare(*self.aligned(c)[:2], out=c.y)


for _kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    _compare = getattr(np, _kind.lower())
    define(_kind, "Comparison", partial(Comparison, compare=_compare), gradient=False)


@op("SELECT_V2", "Select", scale=Scale.KEPT)
class Select(Broadcasting):
    def __init__(self, site: Site, picks_rows: bool = False) -> None:
        condition = site.value(0, "condition", kinds="b").shape
        yes, no = site.alike((1, 2))
        self.picks_rows = picks_rows and len(condition) == 1 and len(yes.shape) > 1
        if self.picks_rows:
            condition += (1,) * (len(yes.shape) - 1)
        self.outputs = [Spec(site.broadcast(condition, yes.shape, no.shape), yes.dtype)]

    def aligned(self, c: Call) -> list[Any]:
        arrays = super().aligned(c)
        if self.picks_rows:
            arrays[0] = arrays[0].swapaxes(1, -1)
        return arrays[:3]

    def forward(self, c: Call) -> None:
        c.y[...] = np.where(*self.aligned(c))

    def reads(self, slot: int) -> Collection[int]:
        return (0,)

    def backward(self, c: Call) -> None:
        c.dx[...] = np.where(self.aligned(c)[0] == (c.slot == 1), c.dy, 0)


# The first version lets a vector of conditions choose along the first axis.
define("SELECT", "Select", partial(Select, picks_rows=True), scale=Scale.KEPT)


@op("CAST", "Cast", effect=Effect.COPY)
class Cast(Op):
    passes_gradient = (0,)

    def __init__(self, site: Site) -> None:
        self.outputs = [Spec(site.value(0).shape, site.output_types[0])]

    def forward(self, c: Call) -> None:
        np.copyto(c.y, c.x, casting="unsafe")
