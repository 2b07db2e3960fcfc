"""The sampler: the rows that a run uses, and a feed for each input and target.

Unlike PyTorch's sampler, it gives access to the data too: a `Feed` reads batches of one input or
target from a `Column`, which holds it for all samples.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array
from ..messages import Notifier
from ..random_streams import Stream
from .augmentation import Augmentation
from .columns import Column, FetchedSamples
from .feed import BatchIndex, Feed
from .identities import draw_balanced, shuffle_in_runs
from .windows import WindowFeed


class Field(NamedTuple):
    """The key of a feed: its role, and the index of the model's tensor that it belongs to.

    A "shape" is an input whose values decide the shapes of other tensors. A "mismatched target" is
    the target of a different sample. The automatic choice of hyperparameters scores those as a
    baseline.
    """

    role: Literal["input", "shape", "target", "mismatched target"]
    tensor: int
    name: str = ""  # Tells apart further targets of one output, such as a teacher's.


class ShapeGroup(NamedTuple):
    """Rows of a batch that give the model the same shapes, and so can run together."""

    key: bytes  # Equal for groups with equal shapes.
    fixed_inputs: Mapping[int, Array]  # The values of the "shape" inputs, by tensor index.
    positions: Array | None  # The rows' positions within the batch. None means all of them.
    length: int | None = None  # The inputs' last axis, if it depends on the samples.


@dataclass(frozen=True, eq=False)
class Sampler:
    """A selection of a dataset's rows, with a feed for each field.

    A *row* is an index into the feeds' columns. A *position* is an index into `rows`.
    """

    feeds: Mapping[Field, Feed]  # The inputs, then the shapes, then the targets.
    rows: Array
    sample_weights: Array | None = None  # By row.
    # Reads these rows from a user's dataset object, whose samples may differ on each read.
    fetch: Callable[[Array], FetchedSamples] | None = None
    augmentation: Augmentation | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def inputs(self) -> tuple[Feed, ...]:
        """The feeds of the model's ordinary inputs."""
        return tuple(feed for field, feed in self.feeds.items() if field.role == "input")

    @cached_property
    def shape_feeds(self) -> dict[int, Feed]:
        """The feeds of the inputs that decide shapes, by tensor index."""
        return {field.tensor: feed for field, feed in self.feeds.items() if field.role == "shape"}

    @cached_property
    def part_counts(self) -> Array | None:
        """By row, the number of input-sized parts, such as windows of an audio clip.

        It is None unless samples can be longer than the model's input.
        """
        for feed in self.inputs:
            if feed.part_counts is not None:
                return feed.part_counts
        return None

    @property
    def window_feed(self) -> WindowFeed | None:
        """The input that takes windows of audio or of sensor recordings, if there is one."""
        return next((feed for feed in self.inputs if isinstance(feed, WindowFeed)), None)

    @cached_property
    def identities(self) -> Array | None:
        """By row, the sample's identity, if the loss compares samples by that."""
        return next((f.identities for f in self.feeds.values() if f.identities is not None), None)

    def shuffle(self, batch_size: int, rng: np.random.Generator) -> "Sampler":
        """Return the samples of one epoch, in a random order."""
        if self.identities is None:
            return self.with_rows(rng.permutation(self.rows))
        return self.subset(draw_balanced(self.identities[self.rows], batch_size, rng))

    def split_into_parts(self) -> "Sampler":
        """Return a sampler with a row for each part of a long sample, with the sample's targets."""
        counts = self.part_counts
        if counts is None:
            return self
        sample_rows = np.repeat(np.arange(len(counts)), counts)
        selected_counts = counts[self.rows]
        # A sample's parts are consecutive both among all parts and among the selected ones.
        offsets = np.cumsum(counts)[self.rows] - np.cumsum(selected_counts)
        rows = np.repeat(offsets, selected_counts) + np.arange(selected_counts.sum())
        feeds = {field: feed.split_into_parts(sample_rows) for field, feed in self.feeds.items()}
        weights = None if self.sample_weights is None else self.sample_weights[sample_rows]
        return Sampler(feeds, rows, weights)

    def subset(self, positions: Array | slice) -> "Sampler":
        """Return a sampler with only the rows at these positions."""
        return self.with_rows(self.rows[positions])

    def with_rows(self, rows: Array) -> "Sampler":
        """Return a sampler with the same feeds and these rows."""
        return replace(self, rows=rows)

    def random_subset(self, count: int, seed: int) -> "Sampler":
        """Return a sampler with up to `count` of the rows, chosen and ordered at random."""
        rng = np.random.default_rng([seed, Stream.SUBSAMPLE])
        if self.identities is not None:
            return self.subset(shuffle_in_runs(self.identities[self.rows], rng)[:count])
        return self.subset(rng.choice(len(self), min(count, len(self)), replace=False))

    def inspect(self, notifier: Notifier) -> None:
        """Run `Column.inspect` once on each column."""
        for column in dict.fromkeys(feed.column for feed in self.feeds.values()):
            column.inspect(notifier)

    def make_batch(self, rows: Array) -> BatchIndex:
        """Return the batch of these rows, fetching the samples of a user's dataset object."""
        return BatchIndex(rows, self.augmentation, self.fetch(rows) if self.fetch else None)

    def get_weights(self, rows: Array) -> Array:
        """Return the sample weights of these rows, which are 1 by default."""
        return np.ones(len(rows)) if self.sample_weights is None else self.sample_weights[rows]

    def locate(self, row: int) -> str:
        """Return where a sample is in the user's files, for messages."""
        return self.inputs[0].column.locate(row)

    def group_by_shape(self, batch: BatchIndex) -> Iterator[ShapeGroup]:
        """Split a batch into groups of rows that give the model the same shapes."""
        if self.inputs and self.inputs[0].lengths is not None:
            yield from _group_by_length(self.inputs[0].lengths[batch.rows], self.inputs[0])
        elif self.shape_feeds:
            yield from self._group_by_shape_inputs(batch)
        else:
            yield ShapeGroup(key=b"", fixed_inputs={}, positions=None)

    def _group_by_shape_inputs(self, batch: BatchIndex) -> Iterator[ShapeGroup]:
        values = {tensor: feed.read(batch) for tensor, feed in self.shape_feeds.items()}
        positions_by_key: dict[bytes, list[int]] = {}
        for position in range(len(batch.rows)):
            key = b"".join(array[position].tobytes() for array in values.values())
            positions_by_key.setdefault(key, []).append(position)
        for key, positions in positions_by_key.items():
            fixed_inputs = {tensor: array[positions[0], ...] for tensor, array in values.items()}
            yield ShapeGroup(key, fixed_inputs, np.array(positions))

    def get_planning_group(self) -> ShapeGroup:
        """Return the group to plan memory for: that of the longest sample, or else of the first."""
        lengths = self.inputs[0].lengths if self.inputs else None
        position = 0 if lengths is None else lengths[self.rows].argmax()
        return next(self.group_by_shape(BatchIndex(self.rows[position : position + 1])))


def _group_by_length(lengths: Array, feed: Feed) -> Iterator[ShapeGroup]:
    """Group a batch's samples by their padded length, which is at most the feed's."""
    padded_lengths = np.minimum(round_to_bucket(lengths), feed.shape[-1])
    for length in np.unique(padded_lengths).tolist():
        yield ShapeGroup(b"%d" % length, {}, np.flatnonzero(padded_lengths == length), length)


def round_to_bucket(lengths: Array | int) -> Array:
    """Round sequence lengths up to a bucket: a multiple of 8, with four buckets per doubling.

    The buckets are 8, 16, ..., 64, 80, 96, 112, 128, 160 and so on. They are few because the model
    must be prepared separately for each length.
    """
    step = 2 ** np.maximum(np.ceil(np.log2(lengths)).astype(np.int64) - 3, 3)
    return np.asarray(-(-lengths // step) * step)


def count_samples(columns: Sequence[Column]) -> int:
    """Return the number of samples, on which all columns must agree. It is 1 without columns."""
    for column in columns:
        if not len(column):
            raise DataError(f"{column.origin} has no samples")
        if len(column) != len(columns[0]):
            raise DataError(
                f"{columns[0].origin} has {len(columns[0])} samples, but {column.origin} has "
                f"{len(column)}; the rows from {min(len(column), len(columns[0]))} on are unpaired"
            )
    return len(columns[0]) if columns else 1
