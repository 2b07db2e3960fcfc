"""From rows to named arrays: a feed for each field, and the rows that a run uses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array, Shape
from .columns import Column, Fetched, Notify


class Field(NamedTuple):
    # A shape is an input that decides shapes. Probes judge a sample by another's target too.
    role: Literal["input", "shape", "target", "other's target"]
    tensor: int


Window = tuple[float, float, float, float]
"""Top, left, bottom and right, where a picture spans 0 to 1. It may reach beyond that."""

_SMALLEST_CROP = 0.8  # Of each side.
_MOST_ZOOM, _MOST_STRETCH = 1.4, 1.15


class Augmentation(NamedTuple):
    seed: int
    epoch: int
    flip: bool
    crop: bool
    varies: bool = False  # Flips, crops and changes of scale; for a sound, where its window lies.

    @property
    def reframes(self) -> bool:
        return self.crop or self.varies


class Draw(NamedTuple):
    """The random changes to one sample."""

    flip: bool = False
    window: Window | None = None
    moment: float | None = None  # From 0 to 1.


class Pick(NamedTuple):
    """Some rows, with what all their fields must agree on."""

    rows: Array
    augmentation: Augmentation | None = None
    fetched: Fetched | None = None
    parts: Array | None = None  # Which part of each row's sample is meant.

    def at(self, positions: Array | slice) -> "Pick":
        parts = None if self.parts is None else self.parts[positions]
        return self._replace(rows=self.rows[positions], parts=parts)

    def draw(self, row: int) -> Draw:
        """It follows from seed, epoch and row alone, so a mask gets its picture's flip."""
        if not self.augmentation:
            return Draw()
        seed, epoch, flip, crop, varies = self.augmentation
        coin, size, left, top, aspect = np.random.default_rng([seed, 2, epoch, row]).random(5)
        height = width = 1 - (1 - _SMALLEST_CROP) * size
        if varies:
            side, stretch = _MOST_ZOOM ** (2 * size - 1), _MOST_STRETCH ** (2 * aspect - 1)
            height, width = side * stretch, side / stretch
        top, left = top * (1 - height), left * (1 - width)
        window = (top, left, top + height, left + width) if crop or varies else None
        return Draw((flip or varies) and coin < 0.5, window, size if varies else None)


class Feed:
    """A column, fitted to what the model or a loss takes."""

    column: Column
    shape: Shape  # Of one sample.
    dtype: np.dtype[Any]
    holds_for_all = False  # One value for every sample.
    is_augmented = False  # Whether flips and crops change it.
    bytes_per_reader = 0  # Temporary memory that reading takes, beyond the rows themselves.
    resident_bytes = 0  # Beyond its column's.
    reads_ahead = False
    part_counts: Array | None = None  # By row, if a sample is longer than what the model takes.
    lengths: Array | None = None  # By row, if the model takes samples of any length.
    _of_parts: "Feed | None" = None

    def of_parts(self, owners: Array) -> "Feed":
        """With a row for each part of each sample. `owners` has the samples' rows."""
        self._of_parts = self._of_parts or _OfOwners(self, owners)  # Caches know it by identity.
        return self._of_parts

    def ahead(self, pick: Pick, keeps: bool) -> Sequence[Callable[[], None]]:
        """Slow work that any threads may do before `fill` gets those rows, which may come again.

        It is called in the run's own thread.
        """
        return ()

    def fill(self, pick: Pick, out: Array) -> None:
        """`out` has the samples on axis 0."""
        raise NotImplementedError

    def digest(self) -> str:
        return self.column.digest()

    def read(self, pick: Pick) -> Array:
        self.fill(pick, out := np.empty((len(pick.rows), *self.shape), self.dtype))
        return out


class _Counted(Column):
    def __init__(self, column: Column, owners: Array) -> None:
        self.origin, self.shape, self.dtype = column.origin, (len(owners),), column.dtype
        self._column, self._owners = column, owners

    def locate(self, row: int) -> str:
        return self._column.locate(self._owners[row])


class _OfOwners(Feed):
    def __init__(self, feed: Feed, owners: Array) -> None:
        self.column, self.shape, self.dtype = _Counted(feed.column, owners), feed.shape, feed.dtype
        self._feed, self._owners, self.reads_ahead = feed, owners, feed.reads_ahead

    def _of_owners(self, pick: Pick) -> Pick:
        parts = pick.rows - np.searchsorted(self._owners, owners := self._owners[pick.rows])
        return pick._replace(rows=owners, parts=parts)

    def ahead(self, pick: Pick, keeps: bool) -> Sequence[Callable[[], None]]:
        return self._feed.ahead(self._of_owners(pick), keeps)

    def fill(self, pick: Pick, out: Array) -> None:
        self._feed.fill(self._of_owners(pick), out)

    def read(self, pick: Pick) -> Array:
        return self._feed.read(self._of_owners(pick))


class Group(NamedTuple):
    """Rows that agree on the inputs that decide shapes, and so can run together."""

    key: bytes
    fixed_inputs: Mapping[int, Array]
    positions: Array | None  # Among the rows that were asked for; None is all of them.
    length: int | None = None  # Of the inputs' last axis, where that follows the samples.


@dataclass(frozen=True, eq=False)
class Source:
    feeds: Mapping[Field, Feed]  # The inputs, then the shapes, then the targets.
    rows: Array
    sample_weights: Array | None = None  # By row.
    fetch: Callable[[Array], Fetched] | None = None  # For samples that may differ each time.
    augmentation: Augmentation | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def inputs(self) -> tuple[Feed, ...]:
        return tuple(feed for field, feed in self.feeds.items() if field.role == "input")

    @cached_property
    def shapes(self) -> dict[int, Feed]:
        return {tensor: feed for (role, tensor), feed in self.feeds.items() if role == "shape"}

    @cached_property
    def part_counts(self) -> Array | None:
        return next((f.part_counts for f in self.inputs if f.part_counts is not None), None)

    def in_parts(self) -> "Source":
        """With a row for each part of a long sample, and the sample's targets for all of them."""
        if (counts := self.part_counts) is None:
            return self
        owners, own = np.repeat(np.arange(len(counts)), counts), counts[self.rows]
        rows = np.repeat(np.cumsum(counts)[self.rows] - np.cumsum(own), own) + np.arange(own.sum())
        feeds = {field: feed.of_parts(owners) for field, feed in self.feeds.items()}
        weights = None if self.sample_weights is None else self.sample_weights[owners]
        return Source(feeds, rows, weights)

    def subset(self, positions: Array | slice) -> "Source":
        return self.at(self.rows[positions])

    def at(self, rows: Array) -> "Source":
        return replace(self, rows=rows)

    def drawn(self, count: int, seed: int) -> "Source":
        """So many of its rows at random, or all of them in a random order."""
        rng = np.random.default_rng([seed, 6])
        return self.subset(rng.choice(len(self), min(count, len(self)), replace=False))

    def inspect(self, notify: Notify) -> None:
        for column in dict.fromkeys(feed.column for feed in self.feeds.values()):
            column.inspect(notify)

    def pick(self, rows: Array) -> Pick:
        return Pick(rows, self.augmentation, self.fetch(rows) if self.fetch else None)

    def weights(self, rows: Array) -> Array:
        return np.ones(len(rows)) if self.sample_weights is None else self.sample_weights[rows]

    def locate(self, row: int) -> str:
        return self.inputs[0].column.locate(row)

    def groups(self, pick: Pick) -> Iterator[Group]:
        if self.inputs and (lengths := self.inputs[0].lengths) is not None:
            rounded = np.minimum(round_length(lengths[pick.rows]), self.inputs[0].shape[-1])
            for length in np.unique(rounded).tolist():
                yield Group(b"%d" % length, {}, np.flatnonzero(rounded == length), length)
            return
        if not self.shapes:
            yield Group(b"", {}, None)
            return
        values = {tensor: feed.read(pick) for tensor, feed in self.shapes.items()}
        members: dict[bytes, list[int]] = {}
        for i in range(len(pick.rows)):
            members.setdefault(b"".join(v[i].tobytes() for v in values.values()), []).append(i)
        for key, positions in members.items():
            fixed = {tensor: array[positions[0], ...] for tensor, array in values.items()}
            yield Group(key, fixed, np.array(positions))

    def first_group(self) -> Group:
        """Or the longest, which takes the most memory."""
        lengths = self.inputs[0].lengths if self.inputs else None
        first = 0 if lengths is None else lengths[self.rows].argmax()
        return next(self.groups(Pick(self.rows[first : first + 1])))


def round_length(lengths: Array | int) -> Array:
    """Up to one of four lengths in each octave, since each length costs a plan or a binding."""
    unit = 2 ** np.maximum(np.ceil(np.log2(lengths)).astype(np.int64) - 3, 3)
    return np.asarray(-(-lengths // unit) * unit)


def count_samples(columns: Sequence[Column]) -> int:
    for column in columns:
        if not len(column):
            raise DataError(f"{column.origin} has no samples")
        if len(column) != len(columns[0]):
            raise DataError(
                f"{columns[0].origin} has {len(columns[0])} samples, but {column.origin} has "
                f"{len(column)}; from row {min(len(column), len(columns[0]))} on, one has no "
                "partner"
            )
    return len(columns[0]) if columns else 1


def split_positions(
    count: int, fraction: float, labels: Array | None, seed: int | None
) -> tuple[Array, Array]:
    """Training and held-out positions: the last ones or, with a seed, some of each class."""
    held = round(count * fraction)
    if not 0 < held < count:
        raise DataError(f"holding out {fraction:g} of {count} samples leaves one side empty")
    if seed is None:
        return np.arange(count - held), np.arange(count - held, count)
    order = np.random.default_rng([seed, 1]).permutation(count)
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
    # Evenly spaced picks from the list by class give each class its share.
    is_held = np.zeros(count, bool)
    is_held[order[((np.arange(held) + 0.5) * count / held).astype(np.intp)]] = True
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)
