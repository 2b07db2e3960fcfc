"""Tokenized sequences for a language model, with the next token as each position's target.

A *row* is one sequence. The `Column` stores them all, and a `Feed` writes a batch of them into an
array for one of the model's inputs or for its targets.
"""

import hashlib
import math
from array import array
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from ...errors import DataError
from ...kernels.arrays import Array, Shape, blocks
from ...messages import Notifier
from ..columns import Column
from ..feed import BatchIndex, Feed
from ..sampler import Sampler

IGNORE_INDEX = -1
"""The target of a position that does not count in the loss, such as one in a prompt."""

TokenRole = Literal["ids", "positions", "mask", "segments", "targets"]
"""What an input or target of a text model holds for each token."""


class SequenceColumn(Column):
    """A column of token sequences of different lengths, stored end to end.

    No sequence is empty, and each ends with a position that counts in the loss.
    """

    dtype = np.dtype(np.int32)
    has_values = False  # It has no `read`: a feed of its own makes the arrays.
    has_answers = False  # Whether the user chose the targets, as in chats and unlike in plain text.

    def __init__(
        self, pairs: Iterable[tuple[Array, Array]], origin: str, locate: Callable[[int], str]
    ) -> None:
        """`pairs` has each sequence's ids and targets. `locate` says where a row came from."""
        # Typed arrays grow in place, so the pairs need not all be in memory at once.
        all_ids = array("i")
        all_targets = array("i")
        starts = array("q", [0])
        target_counts = array("q")
        for ids, targets in pairs:
            all_ids.frombytes(ids.astype(np.int32).tobytes())
            all_targets.frombytes(targets.astype(np.int32).tobytes())
            starts.append(len(all_ids))
            target_counts.append(int(np.count_nonzero(targets != IGNORE_INDEX)))
        if not target_counts:
            raise DataError(f"{origin} is too short to learn from")
        self.origin = origin
        self.shape = (len(target_counts),)
        self._locate = locate
        self.ids = np.frombuffer(all_ids, np.int32)
        self.targets = np.frombuffer(all_targets, np.int32)
        self.starts = np.frombuffer(starts, np.int64)
        self.lengths = np.diff(self.starts)
        self.max_length = int(self.lengths.max())
        self.mean_length = math.ceil(len(self.ids) / len(self))
        # For each sequence, the number of targets that count in the loss.
        self.target_counts = np.frombuffer(target_counts, np.int64)
        # For each sequence, the index of the user's sample. None if sequences mix several samples.
        self.sample_rows: Array | None = np.arange(len(self))
        self.notes: list[str] = []  # Messages that `inspect` reports.
        self.resident_bytes = 2 * self.ids.nbytes + 5 * self.starts.nbytes

    def get_sequence(self, row: int) -> tuple[Array, Array]:
        """Return one sequence's ids and targets."""
        span = slice(self.starts[row], self.starts[row + 1])
        return self.ids[span], self.targets[span]

    def locate_tokens(self, batch: BatchIndex, length: int) -> tuple[Array, Array, Array]:
        """Locate a batch's tokens: the first `length` of each row, or the one in `batch.parts`.

        Return their offsets in `ids`, their positions in their sequences, and a mask that is False
        for padding.
        """
        rows = batch.rows[:, None]
        positions = np.arange(length) if batch.parts is None else batch.parts[:, None]
        is_token = (rows >= 0) & (positions < self.lengths[rows])
        return np.where(is_token, self.starts[rows] + positions, 0), positions, is_token

    def locate(self, row: int) -> str:
        return self._locate(row)

    def inspect(self, notifier: Notifier) -> None:
        for note in self.notes:
            notifier.info(note)
        self.notes = []  # Several feeds share this column, and each note is reported once.

    def digest(self) -> str:
        digest = hashlib.sha256()
        for values in self.starts, self.ids, self.targets:
            for block in blocks(len(values), 1 << 16):
                digest.update(values[block].astype(np.int64).data)
        return digest.hexdigest()


def find_sequence_column(sampler: Sampler) -> SequenceColumn | None:
    """Return the token sequences among a sampler's inputs, if it has any."""
    for feed in sampler.inputs:
        if isinstance(feed.column, SequenceColumn):
            return feed.column
    return None


def count_common_prefix(first: Array, second: Array, limit: int) -> int:
    """Return the length of the prefix that two sequences share, up to `limit`."""
    limit = min(limit, len(first), len(second))
    return int(np.argmin(np.append(first[:limit] == second[:limit], False)))


class TokenFeed(Feed):
    """A feed for one input or the targets of a language model.

    Each row gets a whole sequence or, if the batch has `parts`, that one position of it. Positions
    beyond a sequence's end are padding, and so is all of the row -1.
    """

    column: SequenceColumn

    def __init__(
        self,
        column: SequenceColumn,
        role: TokenRole,
        shape: Shape,
        dtype: np.dtype[Any],
        has_dynamic_length: bool = False,
    ) -> None:
        self.column = column
        self.shape = shape
        self.dtype = dtype
        self.lengths = column.lengths if has_dynamic_length else None
        self._role = role

    def fill(self, batch: BatchIndex, out: Array) -> None:
        flat = out.reshape(len(out), -1)
        offsets, positions, is_token = self.column.locate_tokens(batch, flat.shape[1])
        match self._role:
            case "ids":
                flat[...] = self.column.ids[offsets]
            case "targets":
                flat[...] = np.where(is_token, self.column.targets[offsets], IGNORE_INDEX)
            case "positions":
                flat[...] = positions
            case "mask":
                flat[...] = is_token
            case "segments":
                flat[...] = 0
