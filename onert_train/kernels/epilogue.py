"""The epilogue (element-wise operations fused to the end of a kernel), and the bias gradient."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import BLOCK, Array, as_rows, blocks


class Epilogue(NamedTuple):
    """The operations after a kernel's sums: `clip(round(sums + bias + addend), low, high)`.

    The clip covers every kind of ReLU, and the range of a quantized tensor. With a `gate`, it is
    replaced by its gradient: values pass where `low < gate < high`, and are 0 elsewhere.
    """

    bias: Array | None = None  # Along the last axis.
    addend: Array | None = None  # Of the output's size. It may be the output, to accumulate.
    gate: Array | None = None  # Of the output's size.
    low: float = -math.inf
    high: float = math.inf
    step: float = 0.0  # The quantization step to round to, or 0 for no rounding.

    def map_arrays(self, view: Callable[[Array], Array]) -> "Epilogue":
        """Return the epilogue for a view of the output, with `view` applied to addend and gate."""
        if self.addend is None and self.gate is None:
            return self
        addend = None if self.addend is None else view(self.addend)
        gate = None if self.gate is None else view(self.gate)
        return Epilogue(self.bias, addend, gate, self.low, self.high, self.step)


NO_EPILOGUE = Epilogue()
"""The epilogue that changes nothing."""


def apply_epilogue(x: Array, y: Array, epilogue: Epilogue) -> None:
    """Write `x` with the epilogue applied to `y`, which may be `x`. NaN stays NaN."""
    bias, addend, gate, low, high, step = epilogue
    if addend is not None:
        x = np.add(x, addend.reshape(x.shape), out=y)
    if bias is not None:
        x = np.add(x, bias, out=y)
    if step:
        np.multiply(x, 1 / step, out=y)
        np.rint(y, out=y)
        x = np.multiply(y, step, out=y)
    if gate is not None:
        _apply_gate(x.reshape(-1), gate.reshape(-1), y.reshape(-1), low, high)
    elif low > -math.inf or high < math.inf:
        x.clip(low, high, out=y)
    elif x is not y:
        y[...] = x


def _apply_gate(x: Array, gate: Array, y: Array, low: float, high: float) -> None:
    """Write `x` to `y` where `low < gate < high`, and 0 elsewhere."""
    for block in blocks(len(y), 4 * BLOCK):
        inside = gate[block] > low
        if high < math.inf:
            inside &= gate[block] < high
        np.multiply(x[block], inside, out=y[block])


def bias_gradient(dy: Array, dbias: Array) -> None:
    """Add the sum of `dy` over all but the last axis to `dbias`."""
    rows = as_rows(dy)
    # BLAS's product with ones is several times faster than `sum`.
    dbias += np.ones(len(rows), dy.dtype) @ rows
