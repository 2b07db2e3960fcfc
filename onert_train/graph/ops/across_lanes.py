"""Attention among lanes that are the positions of sequences. No other operator mixes lanes.

A run of consecutive positions is a sequence. One that starts at position `p` has the first `p`
lanes ahead of it, so that sequences can share their beginning.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...kernels import attention
from ...kernels.arrays import Array, Shape
from .base import Call, Op, Spec

Sight = Callable[[int, int], Array]
"""The mask of these positions, as (heads, queries of a head, positions, keys up to the last)."""


class Heads(NamedTuple):
    of_keys: int
    group: int  # The queries of each.
    depth: int
    width: int


class _Run(NamedTuple):
    lanes: slice
    first: int  # Its position.

    @property
    def stop(self) -> int:
        return int(self.first + self.lanes.stop - self.lanes.start)


def _runs(positions: Array) -> Iterator[_Run]:
    flat = positions.reshape(-1)
    edges = [0, *(np.flatnonzero(np.diff(flat) != 1) + 1).tolist(), len(flat)]
    return (_Run(slice(start, stop), int(flat[start])) for start, stop in pairwise(edges))


class CausalAttention(Op):
    """It reads each lane's queries, key, value and position. Scores stay within any `cap`."""

    joint = True

    def __init__(
        self,
        heads: Heads,
        sight: Sight,
        factor: float,
        cap: float,
        shape: Shape,
        dtype: np.dtype[Any],
    ) -> None:
        self.heads, self.sight, self.factor, self.cap = heads, sight, factor, cap
        self.outputs = [Spec(shape, dtype)]
        features = heads.depth + heads.width
        self.scratch_per_lane = heads.of_keys * (heads.group + 1) * features + 3 * features

    def _queries(self, array: Array, run: _Run) -> Array:
        by_lane = array.reshape(len(array), *self.heads[:2], -1)
        return by_lane[run.lanes].transpose(1, 2, 0, 3)

    def _keys(self, c: Call, slot: int, run: _Run) -> Array:
        by_lane = c.inputs[slot].reshape(len(c.x), self.heads.of_keys, 1, -1)
        own = by_lane[run.lanes]
        return (np.concatenate([by_lane[: run.first], own]) if run.first else own).transpose(
            1, 2, 0, 3
        )

    def _operands(self, c: Call, run: _Run) -> tuple[Array, Array, Array, Array]:
        keys, values = self._keys(c, 1, run), self._keys(c, 2, run)
        return self._queries(c.x, run), keys, values, self.sight(run.first, run.stop)

    def forward(self, c: Call) -> None:
        for run in _runs(c.inputs[3]):
            arguments = *self._operands(c, run), self._queries(c.y, run), self.factor
            if self.cap:
                attention.attend(*arguments, self.cap)
            else:
                c.backend.attend(*arguments)

    def reads(self, slot: int) -> Collection[int]:
        return (0, 1, 2, 3)

    def backward(self, c: Call) -> None:
        (dq, *of_keys), (count, group, *sizes) = c.dxs[:3], self.heads
        for run in _runs(c.inputs[3]):
            parts = [
                None if total is None else np.empty((group, run.stop, count, size), total.dtype)
                for total, size in zip(of_keys, sizes, strict=True)
            ]
            dk, dv = (None if part is None else part.transpose(2, 0, 1, 3) for part in parts)
            own = None if dq is None else self._queries(dq, run)
            arguments = *self._operands(c, run), self._queries(c.dy, run), own, dk, dv, self.factor
            if self.cap:
                attention.attend_gradients(*arguments, self.cap)
            else:
                c.backend.attend_gradients(*arguments)
            for total, part in zip(of_keys, parts, strict=True):
                if total is not None and part is not None:
                    by_lane = total.reshape(len(total), count, -1)
                    part[:, run.first :].sum(0, out=by_lane[run.lanes])
                    by_lane[: run.first] += part[:, : run.first].sum(0)


class RememberingAttention(CausalAttention):
    """For generating: the positions ahead of a run are those that earlier calls have had."""

    def __init__(self, plain: CausalAttention) -> None:
        vars(self).update(vars(plain))
        self._caches: dict[int, Array] = {}

    def _keys(self, c: Call, slot: int, run: _Run) -> Array:
        new = c.inputs[slot].reshape(len(c.x), self.heads.of_keys, 1, -1)[run.lanes]
        cache = self._caches.get(slot, new[:0])
        if len(cache) < run.stop:
            cache = self._caches[slot] = np.resize(
                cache, (run.stop + run.stop // 4, *new.shape[1:])
            )
        cache[run.first : run.stop] = new
        return cache[: run.stop].transpose(1, 2, 0, 3)
