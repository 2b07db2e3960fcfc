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
_FLOOR = 1e-4  # Added to the probability of all other tokens, which is a difference in float32.


class Squeeze(NamedTuple):
    """`factor * z`, which then stays within any cap as `cap * tanh(factor * z / cap)`."""

    factor: float = 1.0
    cap: float = 0.0


class Mix(NamedTuple):
    """The weights of the next token's cross-entropy, and of the divergence from a teacher."""

    own: float = 1.0
    teacher: float = 0.0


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
    """The whole numbers are the next tokens, and a last input has each sample's factor. Between
    them may stand a teacher's likeliest tokens and their probabilities.

    It gives each sample's summed loss and count, the same for the cross-entropy alone, and then
    the `learning` inputs' gradients.
    """

    def __init__(
        self, plain: Projection, batch: int, data: Value, learning: dict[int, Value], mix: Mix
    ) -> None:
        vars(self).update(vars(plain))
        self.learning, self.mix = list(learning), mix
        self.outputs = [Spec(value.shape, value.dtype) for value in learning.values()]
        self.outputs = [Spec((batch, 4), data.dtype), *self.outputs]
        self._rows = int(np.clip(_MOST_LOGITS // self.vocabulary, _FEWEST_ROWS, _MOST_ROWS))
        self.scratch_elements = self._rows * self.vocabulary * (1 + 2 * bool(self.squeeze.cap))
        self.flops = self.layer.flops if self.layer else 0

    def forward(self, c: Call) -> None:
        targets, factors = c.inputs[3].reshape(-1), c.inputs[-1].reshape(-1)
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
            taught = [x.reshape(len(targets), -1)[rows] for x in c.inputs[4:-1]]
            told = np.take_along_axis(z[:, 0], np.column_stack([targets[rows], *taught[:1]]), 1)
            c.backend.cross_entropy(z, targets[rows, None], None, own, z, figures, None)
            figures[:, 2:] = figures[:, :2]
            if taught:
                logs = told[:, 1:] - told[:, :1] - figures[:, :1]
                divergences = self._follow(z[:, 0], targets[rows], own, logs, *taught)
                figures[:, 0] = self.mix.own * figures[:, 0] + self.mix.teacher * divergences
            np.add.at(sums, samples[block], figures)
            if slopes is not None:
                z *= slopes
            if learns:
                self._differentiate(c, rows, data, z[:, 0], gradients)

    def _follow(
        self, dz: Array, targets: Array, factors: Array, logs: Array, tokens: Array, p: Array
    ) -> Array:
        """Turns the cross-entropy's gradient into the mix's. Returns the divergences.

        `logs` are the model's own log-probabilities of the teacher's tokens.
        """
        q, (own, share), rows = np.exp(logs, dtype=np.float64), self.mix, np.arange(len(dz))
        rest = 1 + _FLOOR - p.sum(1, np.float64)
        ratio = rest / (1 + _FLOOR - q.sum(1))
        on_softmax = own + share * (p.sum(1) - ratio * q.sum(1))
        dz *= on_softmax[:, None].astype(dz.dtype)
        dz[rows, targets] += factors * (on_softmax - own)
        dz[rows[:, None], tokens] += (share * factors)[:, None] * (ratio[:, None] * q - p)
        return np.asarray((p * (np.log(p.clip(1e-30)) - logs)).sum(1) + rest * np.log(ratio))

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
