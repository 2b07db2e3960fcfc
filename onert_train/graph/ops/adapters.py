"""Weights that train through a low-rank adapter."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ...kernels.arrays import Array, Shape
from ...kernels.finish import Finish
from .base import Call, Op, Spec


class Factors(NamedTuple):
    """A change of a matrix by `up @ down`."""

    up: Array
    down: Array
    # Of what the matrix multiplies. With `d` its first row and `U` the others, the inputs' second
    # moments are about a multiple of `diag(d * d) + U.T @ U`.
    sketch: Array | None = None

    def followed_by(self, later: "Factors") -> "Factors":
        up, down = np.hstack([self.up, later.up]), np.vstack([self.down, later.down])
        return Factors(up, down, later.sketch)


class Adapter(NamedTuple):
    """`weights = base + up @ down`. Only the two factors train."""

    base: Array | None  # None leaves it as the file has it.
    up: Array
    down: Array
    down_at: int  # Where its gradient starts, counted from that of `up`.
    is_merged: bool = False  # `base` is kept up to date with the sum, as the file can hold it.
    mask: Array | None = None  # Which values a sparse tensor stores.


class Adapted(Op):
    """The whole weights, from base, up and down. A pass spares the layers that it can."""

    joint = True
    accumulates = (1, 2)

    def __init__(self, adapter: Adapter, shape: Shape) -> None:
        self.is_merged, self.mask = adapter.is_merged, adapter.mask
        self.matrix = len(adapter.up), adapter.down.shape[1]
        self.outputs = [Spec(shape, adapter.up.dtype)]

    def forward(self, c: Call) -> None:
        base, (up,), (down,) = c.inputs
        if self.is_merged:
            c.backend.copy(base, c.y)
        else:
            c.backend.matmul(up, down, c.y.reshape(self.matrix), Finish(addend=base))

    def reads(self, slot: int) -> Collection[int]:
        return (1, 2)

    def backward(self, c: Call) -> None:
        ((up,), (down,)), (dup, ddown) = c.inputs[1:], c.dxs[1:]
        assert dup is not None
        assert ddown is not None
        dy = c.dy.reshape(-1) if self.mask is None else c.dy.reshape(-1) * self.mask
        c.backend.matmul(dy.reshape(self.matrix), down.T, dup[0], Finish(addend=dup))
        c.backend.matmul(up.T, dy.reshape(self.matrix), ddown[0], Finish(addend=ddown))
