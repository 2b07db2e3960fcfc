"""Sequences of token ids, each position with the token that should follow it."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from ..kernels.arrays import Array, Shape
from .columns import Column, Notify
from .source import Feed, Pick, Source

UNCOUNTED = -1
Part = Literal["ids", "positions", "mask", "segments", "targets"]


class Sequences(Column):
    """They lie end to end. None is empty, and each ends with a position that counts."""

    dtype, has_values = np.dtype(np.int32), False
    has_answers = False  # Someone has said what should follow: it is not just text.

    def __init__(
        self, pairs: Sequence[tuple[Array, Array]], origin: str, place: Callable[[int], str]
    ) -> None:
        """Each pair has ids and their targets."""
        self.origin, self.shape, self._place = origin, (len(pairs),), place
        self.ids, self.targets = (
            np.concatenate(side, dtype=np.int32) for side in zip(*pairs, strict=True)
        )
        self.starts = np.array([0, *accumulate(len(ids) for ids, _ in pairs)])
        self.lengths = np.diff(self.starts)
        self.longest, self.mean_length = int(self.lengths.max()), -(-len(self.ids) // len(pairs))
        self.counts = np.add.reduceat(self.targets != UNCOUNTED, self.starts[:-1], dtype=np.int64)
        self.notes = list[str]()
        self.owners: Array | None = np.arange(len(pairs))  # The sample that each is of, if of one.
        self.resident_bytes = 2 * self.ids.nbytes + 3 * self.starts.nbytes

    def of_row(self, row: int) -> tuple[Array, Array]:
        span = slice(self.starts[row], self.starts[row + 1])
        return self.ids[span], self.targets[span]

    def cells(self, pick: Pick, length: int) -> tuple[Array, Array, Array]:
        """For so many positions of each row: where they lie, which they are, and if they exist."""
        rows = pick.rows[:, None]
        positions = np.arange(length) if pick.parts is None else pick.parts[:, None]
        is_real = (rows >= 0) & (positions < self.lengths[rows])
        return np.where(is_real, self.starts[rows] + positions, 0), positions, is_real

    def locate(self, row: int) -> str:
        return self._place(row)

    def inspect(self, notify: Notify) -> None:
        notes, self.notes = self.notes, []  # Several feeds share it.
        for note in notes:
            notify(note)

    def digest(self) -> str:
        return hashlib.sha256(
            np.concatenate([self.starts, self.ids, self.targets]).data
        ).hexdigest()


def sequences_in(source: Source) -> Sequences | None:
    return next((f.column for f in source.inputs if isinstance(f.column, Sequences)), None)


def common_length(one: Array, other: Array, most: int) -> int:
    """Of the beginning that they share."""
    most = min(most, len(one), len(other))
    return int(np.argmin(np.append(one[:most] == other[:most], False)))


class TokenFeed(Feed):
    """A whole sequence for each row or, if the pick has parts, that one position of it.

    Positions beyond its end, and all of the row -1, are padding.
    """

    column: Sequences

    def __init__(
        self,
        column: Sequences,
        part: Part,
        shape: Shape,
        dtype: np.dtype[Any],
        is_open: bool = False,
    ) -> None:
        self.column, self._part, self.shape, self.dtype = column, part, shape, dtype
        self.lengths = column.lengths if is_open else None

    def fill(self, pick: Pick, out: Array) -> None:
        column, flat = self.column, out.reshape(len(out), -1)
        cells, positions, is_real = column.cells(pick, flat.shape[1])
        match self._part:
            case "ids":
                flat[...] = column.ids[cells]
            case "targets":
                flat[...] = np.where(is_real, column.targets[cells], UNCOUNTED)
            case "positions":
                flat[...] = positions
            case "mask":
                flat[...] = is_real
            case "segments":
                flat[...] = 0
