"""Deals a batch's sequences out to micro-batches, end to end and a position to a lane."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..data.sequences import UNCOUNTED, Sequences, common_length
from ..data.source import Pick, round_length
from ..kernels.arrays import Array


class Packs(NamedTuple):
    pick: Pick  # With each lane's row and position.
    owners: Array  # Each lane's place in the batch. That of padding is one beyond its end.
    parts: Sequence[slice]  # The lanes of each micro-batch.


class _Pack:
    """Later sequences leave out what they begin with like the first, such as a system prompt."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences, self._first = sequences, np.zeros(0, np.int32)
        self.runs: list[tuple[int, int, int]] = []  # An owner, and its positions.
        self.size = 0

    def add(self, owner: int, row: int, room: int) -> bool:
        ids, targets = self._sequences.of_row(row)
        shared = common_length(ids, self._first, int(np.argmax(targets != UNCOUNTED)))
        shared -= bool(self.runs) and shared == self.runs[-1][2]  # Or it would seem to go on.
        if self.size + len(ids) - shared > room:
            return False
        self._first = self._first if self.runs else ids
        self.runs.append((owner, shared, len(ids)))
        self.size += len(ids) - shared
        return True


def _dealt(sequences: Sequences, rows: Array, lanes: int, workers: int) -> list[_Pack]:
    """The longest first, each to the emptiest pack. The packs of a wave are opened together."""
    packs = list[_Pack]()
    for owner in np.argsort(-sequences.lengths[rows], kind="stable").tolist():
        while not (packs and min(packs, key=lambda p: p.size).add(owner, rows[owner], lanes)):
            packs += [_Pack(sequences) for _ in range(workers)]
    return [pack for pack in packs if pack.runs]


def pack(sequences: Sequences, rows: Array, lanes: int, workers: int) -> Packs:
    """No sequence may be longer than `lanes`."""
    runs, sizes = [], []
    for own in _dealt(sequences, rows, lanes, workers):
        sizes.append(min(lanes, int(round_length(own.size))))
        longest, padding = own.runs[0][2], sizes[-1] - own.size
        runs += own.runs
        runs += [(len(rows), 0, min(longest, left)) for left in range(padding, 0, -longest)]
    owners = np.concatenate([np.full(stop - first, owner) for owner, first, stop in runs])
    positions = np.concatenate([np.arange(first, stop) for _, first, stop in runs])
    parts = [slice(*edges) for edges in pairwise(accumulate(sizes, initial=0))]
    return Packs(Pick(np.append(rows, -1)[owners], parts=positions), owners, parts)
