"""Feeds, which turn a column's samples into the arrays that a model or a loss takes.

A `Column` is one input or target of all samples, and a *row* is a sample's index in it. A sample
that is longer than the model's input, such as an audio clip, may be read in several *parts*.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels.arrays import Array, Shape
from .augmentation import Augmentation, AugmentParams
from .columns import Column, FetchedSamples


class BatchIndex(NamedTuple):
    """The rows of a batch, and what all its feeds must share, such as the random augmentation."""

    rows: Array
    augmentation: Augmentation | None = None
    # The samples themselves, if they come from a user's dataset object and may differ on each read.
    fetched: FetchedSamples | None = None
    parts: Array | None = None  # For each row, the audio window or token position to read.

    def select(self, positions: Array | slice) -> "BatchIndex":
        """Return the sub-batch at these positions within the batch."""
        parts = None if self.parts is None else self.parts[positions]
        return self._replace(rows=self.rows[positions], parts=parts)

    def draw_augmentation(self, row: int) -> AugmentParams:
        """Return the random changes to the sample in this row of the dataset."""
        return self.augmentation.draw_params(row) if self.augmentation else AugmentParams()


class Feed:
    """A reader that converts a column to the shape and type that a model or a loss takes.

    A subclass sets `column`, `shape` and `dtype`, and implements `fill`, which several threads may
    call at once. One with slow reads also sets `prefetches` and implements `plan_prefetch`.
    """

    column: Column
    shape: Shape  # The shape of one sample.
    dtype: np.dtype[Any]
    is_constant = False  # Whether every sample gets the same value.
    is_augmented = False  # Whether flips and crops change it.
    bytes_per_reader = 0  # The temporary memory of each reading thread, beyond the batch itself.
    resident_bytes = 0  # The memory that it occupies throughout a run, beyond its column's.
    prefetches = False
    part_counts: Array | None = None  # By row, the number of model-sized parts of a long sample.
    lengths: Array | None = None  # By row, the sample's length, if the model takes any length.
    identities: Array | None = None  # By row, if a batch needs several samples of each.
    _part_feed: "_PartFeed | None" = None

    def fill(self, batch: BatchIndex, out: Array) -> None:
        """Write the batch's samples to `out`, along axis 0."""
        raise NotImplementedError

    def read(self, batch: BatchIndex) -> Array:
        """Return the batch's samples in a new array."""
        out = np.empty((len(batch.rows), *self.shape), self.dtype)
        self.fill(batch, out)
        return out

    def plan_prefetch(self, batch: BatchIndex, cache: bool) -> Sequence[Callable[[], None]]:
        """Return slow jobs, such as decoding, that any threads may run before `fill` is called.

        This method itself is called in the run's main thread. `cache` says that the rows will be
        read again, so that the results are worth keeping.
        """
        return ()

    def split_into_parts(self, sample_rows: Array) -> "Feed":
        """Return a feed with a row per part of a sample.

        `sample_rows` has each part's sample: [0, 0, 1] if sample 0 has two parts and sample 1 one.
        """
        # It is created once for each feed, because caches know feeds by identity.
        if self._part_feed is None or self._part_feed.source is not self:
            self._part_feed = _PartFeed(self, sample_rows)
        return self._part_feed

    def digest(self) -> str:
        """Return a hash of the data, by which a checkpoint recognises it."""
        return self.column.digest()


class _PartColumn(Column):
    """The column of a `_PartFeed`. It only counts the parts and locates their samples."""

    def __init__(self, column: Column, sample_rows: Array) -> None:
        self.origin = column.origin
        self.shape = (len(sample_rows),)
        self.dtype = column.dtype
        self._column = column
        self._sample_rows = sample_rows

    def locate(self, row: int) -> str:
        return self._column.locate(self._sample_rows[row])


class _PartFeed(Feed):
    """A view of a feed in which each part of a long sample is a row of its own."""

    def __init__(self, feed: Feed, sample_rows: Array) -> None:
        self.column = _PartColumn(feed.column, sample_rows)
        self.shape = feed.shape
        self.dtype = feed.dtype
        self.prefetches = feed.prefetches
        self.identities = None if feed.identities is None else feed.identities[sample_rows]
        self.source = feed
        self._sample_rows = sample_rows

    def _to_sample_batch(self, batch: BatchIndex) -> BatchIndex:
        """Convert rows of this view to rows of the wrapped feed, each with its part's number."""
        rows = self._sample_rows[batch.rows]
        first_parts = np.searchsorted(self._sample_rows, rows)
        return batch._replace(rows=rows, parts=batch.rows - first_parts)

    def plan_prefetch(self, batch: BatchIndex, cache: bool) -> Sequence[Callable[[], None]]:
        return self.source.plan_prefetch(self._to_sample_batch(batch), cache)

    def fill(self, batch: BatchIndex, out: Array) -> None:
        self.source.fill(self._to_sample_batch(batch), out)

    def read(self, batch: BatchIndex) -> Array:
        return self.source.read(self._to_sample_batch(batch))
