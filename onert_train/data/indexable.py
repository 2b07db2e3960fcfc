"""Samples from an indexable object of the user's, such as a map-style PyTorch dataset.

Such an object may augment at random, so each step fetches a sample once for all its inputs and
targets. One pass before the run checks all samples and stores the targets, from which the task and
the validation split are decided.
"""

import hashlib
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ..errors import DataError
from ..graph.ir import format_shape
from ..kernels.arrays import Array
from .arrays.disk_array import DiskArray
from .columns import (
    FINITE,
    ArrayColumn,
    Column,
    Constraint,
    FetchedSamples,
    NamedColumn,
    require_supported_dtype,
)


@runtime_checkable
class Indexable(Protocol):
    """An object with a length, whose item at each index is a pair `(inputs, targets)`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class _Slot(NamedTuple):
    """The place of one array within a sample."""

    side: str  # "input" or "target".
    key: str | int  # Its name in a dictionary, or else its position.

    @property
    def name(self) -> str | None:
        return self.key if isinstance(self.key, str) else None


class IndexableReader:
    """A reader of an `Indexable`, which checks that every sample has the form of the first."""

    def __init__(self, dataset: Indexable) -> None:
        if not isinstance(dataset, Indexable):
            raise DataError(
                f"samples need a length and an index; try list({type(dataset).__name__})"
            )
        self._dataset = dataset
        self.count = len(dataset)
        if not self.count:
            raise DataError("there are no samples")
        self._first_sample = self._read_unchecked(0)

    def _read_unchecked(self, row: int) -> dict[_Slot, Array]:
        sample = self._dataset[row]
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise DataError(f"sample {row} is not a pair (inputs, targets)")
        arrays = {}
        try:
            for side, value in zip(("input", "target"), sample, strict=True):
                for key, array in _copy_arrays(value).items():
                    arrays[_Slot(side, key)] = array
        except ValueError as error:
            raise DataError(f"sample {row} does not consist of arrays ({error})") from None
        return arrays

    def read_sample(self, row: int) -> list[Array]:
        """Return a sample's inputs and then its targets, in the order that sample 0 has them."""
        arrays = self._read_unchecked(row)
        if arrays.keys() != self._first_sample.keys():
            raise DataError(f"sample {row} has other inputs or targets than sample 0")
        for slot, first in self._first_sample.items():
            array = arrays[slot]
            if array.shape != first.shape or _is_numeric(array) != _is_numeric(first):
                raise DataError(
                    f"the {slot.side} {slot.key} of sample {row} is {array.dtype} "
                    f"{format_shape(array.shape)}, but it was {first.dtype} "
                    f"{format_shape(first.shape)} when "
                    "sample 0 was first read"
                )
        return [arrays[slot] for slot in self._first_sample]

    def fetch(self, rows: Array) -> FetchedSamples:
        """Read the samples of a batch."""
        return {row: self.read_sample(row) for row in rows.tolist()}

    def get_target_names(self) -> list[str | None]:
        """Return each target's name, or None for one that is given by position."""
        return [slot.name for slot in self._first_sample if slot.side == "target"]

    def open(self) -> tuple[list[NamedColumn], list[NamedColumn]]:
        """Read and check every sample once. Return the input columns and the target columns."""
        columns = [
            _SlotColumn(self, position, slot, first)
            for position, (slot, first) in enumerate(self._first_sample.items())
        ]
        for row in range(self.count):
            for column, array in zip(columns, self.read_sample(row), strict=True):
                column.record(row, array)
        entries: dict[str, list[NamedColumn]] = {"input": [], "target": []}
        for slot, column in zip(self._first_sample, columns, strict=True):
            entries[slot.side].append(NamedColumn(slot.name, column.finish()))
        return entries["input"], entries["target"]

    @cached_property
    def second_pass_digests(self) -> list[str]:
        """A hash of each input and target from a second pass. Random ones differ from the first."""
        digests = [hashlib.sha256() for _ in self._first_sample]
        for row in range(self.count):
            for digest, array in zip(digests, self.read_sample(row), strict=True):
                digest.update(array.tobytes())
        return [digest.hexdigest() for digest in digests]


def _copy_arrays(value: Any) -> dict[str | int, Array]:
    """Return copies of a sample's inputs, or of its targets, by name or position.

    A list of plain numbers is one array, not several.
    """
    is_list_of_arrays = isinstance(value, list) and any(getattr(item, "ndim", 0) for item in value)
    if isinstance(value, Mapping):
        items = value
    elif isinstance(value, tuple) or is_list_of_arrays:
        items = dict(enumerate(value))
    elif value is None:
        items = {}
    else:
        items = {0: value}
    return {key: np.asarray(item).copy() for key, item in items.items()}


def _is_numeric(array: Array) -> bool:
    return array.dtype.kind in "fiub"


class _SlotColumn(Column):
    """One input or target of all samples. Numeric targets are stored; inputs are always fetched."""

    is_generated = True

    def __init__(self, samples: IndexableReader, position: int, slot: _Slot, first: Array) -> None:
        self.origin = f"the samples' {slot.side} {slot.key}"
        require_supported_dtype(first.dtype, self.origin)
        self.shape = (samples.count, *first.shape)
        self.dtype = first.dtype
        self._samples = samples
        self._position = position
        self._constraints: Sequence[Constraint] = ()
        self._digest = hashlib.sha256()
        self._text_values: list[Array] = []
        is_stored = slot.side == "target" and _is_numeric(first)
        self._stored = DiskArray(self.shape, first.dtype) if is_stored else None

    def record(self, row: int, array: Array) -> None:
        """Check, hash and perhaps store one sample's value, during the first pass."""
        self._digest.update(array.tobytes())
        if array.dtype.kind in "US":
            self._text_values.append(array)
            return
        self.check_chunk(FINITE, np.array([row]), array[None])
        if not np.can_cast(array.dtype, self.dtype, "same_kind"):  # Such as 1, and then 0.5.
            self._promote(np.result_type(array.dtype, self.dtype))
        if self._stored is not None:
            self._stored.write(row, array[None])

    def _promote(self, dtype: np.dtype[Any]) -> None:
        """Change to a wider type, converting the values that are stored so far."""
        self.dtype = dtype
        if self._stored is not None:
            narrow_column = self._stored.column
            self._stored = DiskArray(self.shape, dtype)
            for rows, chunk in narrow_column.chunks():
                self._stored.write(int(rows[0]), chunk)

    def finish(self) -> Column:
        """Return the column to use after the first pass: an array for text labels, else this."""
        if self._text_values:
            return ArrayColumn(np.stack(self._text_values), self.origin)
        return self

    def read(self, rows: Array) -> Array:
        if self._stored is None:
            return self.read_batch(rows, self._samples.fetch(rows))
        return self._stored.column.read(rows)

    def read_batch(self, rows: Array, fetched: FetchedSamples | None) -> Array:
        if fetched is None:
            return self.read(rows)
        chunk = np.stack([fetched[row][self._position] for row in rows.tolist()])
        for constraint in self._constraints:
            self.check_chunk(constraint, rows, chunk)
        return chunk

    def locate(self, row: int) -> str:
        return f"{self.origin}, sample {row}"

    def validate(self, constraint: Constraint) -> Column:
        """Check the stored values, and return a column that also checks each fetched batch."""
        if self._stored is not None:
            super().validate(constraint)
        constrained = copy(self)
        constrained._constraints = (*self._constraints, constraint)
        return constrained

    def digest(self) -> str:
        """Return a hash, or only the shape and type if the values differ from pass to pass."""
        content = self._digest.hexdigest()
        if content != self._samples.second_pass_digests[self._position]:
            content = "random"
        return f"{self.shape} {self.dtype} {content}"
