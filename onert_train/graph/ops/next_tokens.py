"""A language model's last layer, run only at the positions that are wanted and a few at a time."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from ...kernels.arrays import Array, blocks
from ...kernels.finish import Finish
from ..value import Value
from .base import Call, Op, Spec, flat
from .linear import Dense

_MOST_LOGITS, _FEWEST_ROWS, _MOST_ROWS = 1 << 22, 32, 256


class Squeeze(NamedTuple):
    """`factor * z`, which then stays within any cap as `cap * tanh(factor * z / cap)`."""

    factor: float = 1.0
    cap: float = 0.0


class Projection(Op):
    """It reads the data, weights and bias of its layer, and then a whole number for each position.

    Where that is negative, nothing is computed. Without a layer, the data are the logits.
    """

    def __init__(self, layer: Dense | None, squeeze: Squeeze, vocabulary: int) -> None:
        self.layer, self.squeeze, self.vocabulary = layer, squeeze, vocabulary

    def through(self, layer: Dense) -> Self:
        other = copy(self)
        other.layer, other.stored = layer, layer.stored
        return other

    def project(self, c: Call, rows: Array, logits: Array) -> Array:
        """Returns the data at those rows."""
        data: Array = c.x.reshape(c.inputs[3].size, -1)[rows]
        if self.layer:
            inner = Call(c.backend, [data, c.inputs[1]], [logits])
            self.layer.apply(inner, Finish(flat(c.inputs[2])))
        else:
            logits[...] = data
        factor, cap = self.squeeze
        if cap or factor != 1:
            logits *= factor / (cap or 1)
        if cap:
            np.multiply(np.tanh(logits, out=logits), cap, out=logits)
        return data


class NextLogits(Projection):
    """For generating: the logits at the one wanted position of each sample."""

    def __init__(self, plain: Projection, data: Value, batch: int) -> None:
        vars(self).update(vars(plain))
        self.outputs = [Spec((batch, self.vocabulary), data.dtype)]

    def forward(self, c: Call) -> None:
        rows, samples = np.flatnonzero(c.inputs[3] >= 0), c.y.reshape(-1, self.vocabulary)
        if len(rows):
            self.project(c, rows, logits := np.empty((len(rows), self.vocabulary), c.y.dtype))
            samples[rows * len(samples) // c.inputs[3].size] = logits


class NextTokenEntropy(Projection):
    """The whole numbers are the next tokens, and a last input has each sample's factor.

    It gives each sample's summed loss and count, twice; then the `learning` inputs' gradients.
    """

    def __init__(
        self, plain: Projection, batch: int, data: Value, learning: dict[int, Value]
    ) -> None:
        vars(self).update(vars(plain))
        self.learning = list(learning)
        self.outputs = [Spec(value.shape, value.dtype) for value in learning.values()]
        self.outputs = [Spec((batch, 4), data.dtype), *self.outputs]
        self._rows = int(np.clip(_MOST_LOGITS // self.vocabulary, _FEWEST_ROWS, _MOST_ROWS))
        self.scratch_elements = self._rows * self.vocabulary * (1 + 2 * bool(self.squeeze.cap))
        self.flops = self.layer.flops if self.layer else 0

    def forward(self, c: Call) -> None:
        targets, factors = c.inputs[3].reshape(-1), c.inputs[4].reshape(-1)
        wanted, learns = np.flatnonzero(targets >= 0), factors.any()
        samples, sums = wanted * len(factors) // len(targets), c.y.reshape(-1, 4)
        gradients: Sequence[Array | None] = [
            c.outputs[1 + self.learning.index(s)] if s in self.learning else None for s in range(3)
        ]
        for output in c.outputs if learns else [sums]:
            output.fill(0)
        size = -(-len(wanted) // max(1, -(-len(wanted) // self._rows)))
        room = np.empty((size, 1, self.vocabulary), c.y.dtype)
        for block in blocks(len(wanted), max(1, size)):
            rows, z = wanted[block], room[: block.stop - block.start]
            data, (factor, cap) = self.project(c, rows, z[:, 0]), self.squeeze
            slopes = 1 - np.square(z / cap) if cap and learns else None
            figures, own = np.empty((len(rows), 4), z.dtype), factors[samples[block]] * factor
            c.backend.cross_entropy(z, targets[rows, None], None, own, z, figures, None)
            np.add.at(sums, samples[block], figures[:, [0, 1, 0, 1]])
            if slopes is not None:
                z *= slopes
            if learns:
                self._differentiate(c, rows, data, z[:, 0], gradients)

    def _differentiate(
        self, c: Call, rows: Array, data: Array, dz: Array, gradients: Sequence[Array | None]
    ) -> None:
        (dx, dw, dbias), ddata = gradients, dz
        if self.layer:
            ddata = np.empty_like(data)
            inner = Call(c.backend, [data, c.inputs[1]], [None], [dz], [ddata])
            self.layer.differentiate(inner, ddata, dw, flat(dbias))
        if dx is not None:
            dx.reshape(-1, ddata.shape[1])[rows] = ddata
