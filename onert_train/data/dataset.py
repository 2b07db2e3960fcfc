"""Feeds fill a micro-batch's arrays; a Dataset is the feeds of a run and the rows that it uses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array
from .columns import Column


class Augmentation(NamedTuple):
    """Random changes to pictures. They depend on the seed, the epoch and the row alone."""

    seed: int
    epoch: int
    flip: bool
    crop: bool


class Feed:
    column: Column
    holds_for_all = False  # One value for every sample.
    bytes_per_worker = 0  # Temporary memory that reading takes, beyond the rows themselves.

    def fill(self, rows: Array, out: Array, augmentation: Augmentation | None) -> None:
        """`out` has the samples on axis 0, each in the shape of the model's tensor."""
        raise NotImplementedError


class Group(NamedTuple):
    """Rows that agree on the inputs that decide shapes, and so can run together."""

    key: bytes
    fixed_inputs: Mapping[int, Array]
    positions: Array | slice  # Among the rows that were asked for.


@dataclass(frozen=True, eq=False)
class Dataset:
    inputs: tuple[Feed, ...]
    targets: tuple[Feed, ...]
    shape_inputs: Mapping[
        int, tuple[Feed, Array]
    ]  # By tensor, each with an empty array of its form.
    rows: Array

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def feeds(self) -> list[Feed]:
        return [*self.inputs, *(feed for feed, _ in self.shape_inputs.values()), *self.targets]

    def subset(self, positions: Array | slice) -> "Dataset":
        return replace(self, rows=self.rows[positions])

    def groups(self, rows: Array) -> Iterator[Group]:
        if not self.shape_inputs:
            yield Group(b"", {}, slice(None))
            return
        values = {}
        for index, (feed, form) in self.shape_inputs.items():
            values[index] = np.empty((len(rows), *form.shape), form.dtype)
            feed.fill(rows, values[index], None)
        members: dict[bytes, list[int]] = {}
        for i in range(len(rows)):
            members.setdefault(b"".join(v[i].tobytes() for v in values.values()), []).append(i)
        for key, positions in members.items():
            yield Group(
                key, {i: v[positions[0], ...] for i, v in values.items()}, np.array(positions)
            )


def count_samples(feeds: Sequence[Feed]) -> int:
    columns = [feed.column for feed in feeds if not feed.holds_for_all]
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
