"""Sequence packing: lays token sequences end to end in micro-batches, a lane per token.

A lane is one position in a micro-batch, and a row is a sequence's index in the dataset.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..data.feed import BatchIndex
from ..data.sampler import round_to_bucket
from ..data.text.sequences import IGNORE_INDEX, SequenceColumn, count_common_prefix
from ..kernels.arrays import Array

_PADDING_ROW = -1  # `TokenFeed` fills the lanes of this row with padding.


class PackedBatch(NamedTuple):
    """The contents of each lane, and the division of the lanes into micro-batches."""

    lane_rows: BatchIndex  # Each lane's row in the data, and its position in that row's sequence.
    owners: Array  # Each lane's sequence, as an index into the batch. Padding has the batch size.
    micro_batches: Sequence[slice]


class _Segment(NamedTuple):
    """The positions `start:stop` of the sequence with index `owner` in the batch."""

    owner: int
    start: int
    stop: int


class _Bin:
    """The sequences of one micro-batch.

    A later sequence omits the prefix that it shares with the first, such as a system prompt, and
    attends to the first sequence's lanes instead.
    """

    def __init__(self, sequences: SequenceColumn, capacity: int) -> None:
        self._sequences = sequences
        self._capacity = capacity
        self._first_ids = np.zeros(0, np.int32)
        self.segments: list[_Segment] = []
        self.num_lanes = 0

    def try_adding(self, owner: int, row: int) -> bool:
        """Append the sequence of `row`, or return False if it does not fit."""
        ids, targets = self._sequences.get_sequence(row)
        # The shared prefix ends before the first position that has a loss.
        first_target = int(np.argmax(targets != IGNORE_INDEX))
        start = count_common_prefix(ids, self._first_ids, first_target)
        if self.segments and start == self.segments[-1].stop:
            # Attention finds a new sequence by a jump in position. Without one, this sequence would
            # seem to continue the previous one.
            start -= 1
        if self.num_lanes + len(ids) - start > self._capacity:
            return False
        if not self.segments:
            self._first_ids = ids
        self.segments.append(_Segment(owner, start, len(ids)))
        self.num_lanes += len(ids) - start
        return True


def _fill_bins(
    sequences: SequenceColumn, rows: Array, capacity: int, num_workers: int
) -> list[_Bin]:
    """Put each sequence, longest first, into the emptiest bin (worst-fit decreasing).

    Bins are opened one per worker at a time, so that the workers get similar loads.
    """
    bins: list[_Bin] = []
    for owner in np.argsort(-sequences.lengths[rows], kind="stable").tolist():
        while not (bins and min(bins, key=lambda b: b.num_lanes).try_adding(owner, rows[owner])):
            bins += [_Bin(sequences, capacity) for _ in range(num_workers)]
    return [filled for filled in bins if filled.segments]


def pack_sequences(
    sequences: SequenceColumn, rows: Array, max_lanes: int, num_workers: int
) -> PackedBatch:
    """Pack the sequences of `rows` into micro-batches. None may be longer than `max_lanes`.

    Each micro-batch is padded to one of a few sizes, because each new size has a setup cost.
    """
    padding_owner = len(rows)
    segments: list[_Segment] = []
    sizes = []
    for filled in _fill_bins(sequences, rows, max_lanes, num_workers):
        size = min(max_lanes, int(round_to_bucket(filled.num_lanes)))
        sizes.append(size)
        segments += filled.segments
        # Padding is cut into dummy sequences that are no longer than the longest real one.
        max_length = filled.segments[0].stop
        for remaining in range(size - filled.num_lanes, 0, -max_length):
            segments.append(_Segment(padding_owner, 0, min(max_length, remaining)))
    owners = np.concatenate([np.full(stop - start, owner) for owner, start, stop in segments])
    positions = np.concatenate([np.arange(start, stop) for _, start, stop in segments])
    lane_rows = BatchIndex(np.append(rows, _PADDING_ROW)[owners], parts=positions)
    micro_batches = [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
    return PackedBatch(lane_rows, owners, micro_batches)
