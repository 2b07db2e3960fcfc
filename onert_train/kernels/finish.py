"""What follows a sum of products while it is still at hand, and the gradient of a bias."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import BLOCK, Array, as_rows, blocks


class Finish(NamedTuple):
    """`clamp(round(sums + bias + addend))`: every kind of ReLU, and a quantized tensor's range.

    With a `gate`, the results are instead passed where `low < gate < high`, and are 0 elsewhere.
    That is a clamp's gradient. The `addend` may be the results' own memory.
    """

    bias: Array | None = None  # Along the last axis.
    addend: Array | None = None
    gate: Array | None = None
    low: float = -math.inf
    high: float = math.inf
    step: float = 0.0  # Rounds to its multiples, unless it is 0.

    def viewed(self, view: Callable[[Array], Array]) -> "Finish":
        """For another view of the results."""
        if self.addend is None and self.gate is None:
            return self
        addend, gate = (None if array is None else view(array) for array in self[1:3])
        return Finish(self.bias, addend, gate, *self[3:])


PLAIN = Finish()


def finish(x: Array, y: Array, how: Finish) -> None:
    """NaN stays NaN."""
    bias, addend, gate, low, high, step = how
    if addend is not None:
        x = np.add(x, addend.reshape(x.shape), out=y)
    if bias is not None:
        x = np.add(x, bias, out=y)
    if step:
        np.multiply(x, 1 / step, out=y)
        np.rint(y, out=y)
        x = np.multiply(y, step, out=y)
    if gate is not None:
        _pass_inside(x.reshape(-1), gate.reshape(-1), y.reshape(-1), low, high)
    elif low > -math.inf or high < math.inf:
        x.clip(low, high, out=y)
    elif x is not y:
        y[...] = x


def _pass_inside(x: Array, gate: Array, y: Array, low: float, high: float) -> None:
    for block in blocks(len(y), 4 * BLOCK):
        inside = gate[block] > low
        if high < math.inf:
            inside &= gate[block] < high
        np.multiply(x[block], inside, out=y[block])


def bias_gradient(dy: Array, dbias: Array) -> None:
    """Adds the sums over all but the last axis. BLAS does this several times faster than `sum`."""
    rows = as_rows(dy)
    dbias += np.ones(len(rows), dy.dtype) @ rows
