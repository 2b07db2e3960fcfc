"""What each position sees of those ahead of it, found by running the file's own masking."""

from collections.abc import Mapping

import numpy as np

from ..errors import ModelError
from ..graph.ops.base import Call
from ..graph.value import Value
from ..kernels.arrays import Array, Shape, blocks
from ..kernels.backend import NUMPY
from .program import Program

_FILL = -1e30  # Runtimes put a number of this kind into a mask of floats.
_HIDDEN = -5e3  # Files add -10,000 outside a sliding window.
_AT_ONCE = 1 << 19


def computed(program: Program, given: Mapping[Value | None, Array], lanes: int) -> Array:
    """Its first output, by NumPy and without a plan."""
    known = {v: x.astype(v.dtype).reshape(-1, *v.shape) for v, x in given.items() if v}
    for node in program.nodes:
        inputs = [known.get(v, v.data) if v else None for v in node.inputs]
        results = [np.empty(value.array_shape(lanes), value.dtype) for value in node.outputs]
        with np.errstate(all="ignore"):
            node.op.forward(Call(NUMPY, inputs, results))
        known.update(zip(node.outputs, results, strict=True))
    return known[program.outputs[0]]


class Sight:
    """`masking` leads from the scores to the softmax, so scores of 0 leave only its masks."""

    def __init__(
        self,
        masking: Program,
        position: Value,
        mask: Value | None,
        scores: Value,
        heads: Shape,
        beta: float,
    ) -> None:
        self._masking, self._position, self._mask, self._scores = masking, position, mask, scores
        self._heads, self._beta = heads, beta
        self._known = 0, self._rows(0, 2)

    def __call__(self, first: int, stop: int) -> Array:
        start, table = self._known
        if first < start or stop > start + table.shape[2]:
            # Sequences in training start all over, while generating only moves on.
            start = first if stop - first <= first // 4 else 0
            self._known = start, table = start, self._rows(start, stop)
        return table[:, :, first - start : stop - start, :stop]

    def _rows(self, first: int, stop: int) -> Array:
        parts = []
        for block in blocks(stop - first, max(1, _AT_ONCE // self._scores.size)):
            positions = np.arange(first + block.start, first + block.stop)
            given: dict[Value | None, Array] = {self._position: positions}
            given[self._scores] = np.zeros(self._scores.array_shape(len(positions)))
            if mask := self._mask:
                sees = np.arange(mask.size) % mask.shape[-1] <= positions[:, None]
                given[mask] = sees if mask.dtype.kind == "b" else np.where(sees, 0, _FILL)
            rows = computed(self._masking, given, len(positions))
            rows = rows.reshape(len(positions), *self._heads, -1).transpose(1, 2, 0, 3)
            rows = np.where(rows > _HIDDEN, rows * self._beta, -np.inf).astype(rows.dtype)
            if (rows[..., np.arange(rows.shape[3]) > positions[:, None]] > -np.inf).any():
                raise ModelError("its mask does not hide the positions that follow a token")
            parts.append(
                (rows[:1, :1] if (rows == rows[:1, :1]).all() else rows)[..., :stop].copy()
            )
        heads = max(part.shape[:2] for part in parts)
        return np.concatenate([np.broadcast_to(p, (*heads, *p.shape[2:])) for p in parts], axis=2)
