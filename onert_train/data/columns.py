"""Samples as their source holds them, read a few rows at a time."""

import hashlib
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array, Shape, blocks
from ..machine import MB, release_pages

Fetched = Mapping[int, Sequence[Array]]
"""By row, the parts of samples that their owner makes on request."""


class Demand(NamedTuple):
    """What a column's values must be."""

    is_broken: Callable[[Array], Array]
    complaint: str  # Follows the place and the value in the message.


class Column:
    origin: str  # Names the source in messages.
    shape: Shape  # Axis 0 counts samples.
    dtype: np.dtype[Any]
    resident_bytes = 0  # What stays in memory.

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, rows: Array) -> Array:
        raise NotImplementedError

    def take(self, rows: Array, fetched: Fetched | None) -> Array:
        """The rows for a step."""
        return self.read(rows)

    def take_into(self, rows: Array, fetched: Fetched | None, out: Array) -> None:
        np.copyto(out, self.take(rows, fetched).reshape(out.shape), casting="unsafe")

    def locate(self, row: int) -> str:
        return f"{self.origin}, row {row}"

    def checked(self, demand: Demand) -> "Column":
        for rows, chunk in self.chunks():
            self.check(demand, rows, chunk)
        return self

    def check(self, demand: Demand, rows: Array, chunk: Array) -> None:
        if (bad := demand.is_broken(chunk)).any():
            place = self.locate(rows[first_row(bad)])
            raise DataError(f"{place} holds {chunk[bad][0]}, {demand.complaint}")

    def chunks(self) -> Iterator[tuple[Array, Array]]:
        """All samples, about a megabyte at a time, each chunk with its rows."""
        row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        for block in blocks(len(self), max(1, MB // row_bytes)):
            rows = np.arange(block.start, block.stop)
            yield rows, self.read(rows)

    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.shape}{self.dtype}".encode())
        for _, chunk in self.chunks():
            digest.update(np.ascontiguousarray(chunk).tobytes())
        return digest.hexdigest()


class ArrayColumn(Column):
    """An array in memory or mapped from a file. `lines` gives each row's line in a text file."""

    _MOST_RESIDENT = 8 * MB

    def __init__(
        self, array: Array, origin: str, lines: Sequence[int] | Array | None = None
    ) -> None:
        if array.dtype.kind not in "fiubUS":
            raise DataError(
                f"{origin} has the type {array.dtype}; numbers or text labels are needed"
            )
        self.array, self.origin, self.lines = array, origin, lines
        self.shape, self.dtype = array.shape, array.dtype.newbyteorder("=")
        owner: object = array
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        # A writable mapping may be private, and releasing it would discard the changes in it.
        is_shared = isinstance(owner, mmap.mmap) and not array.flags.writeable
        self._mapping = owner if is_shared and array.nbytes > self._MOST_RESIDENT else None
        self.resident_bytes = self._MOST_RESIDENT // 2 if self._mapping else array.nbytes

    def read(self, rows: Array) -> Array:
        samples: Array = self.array[rows].astype(self.dtype, copy=False)
        self.release()
        return samples

    def take_into(self, rows: Array, fetched: Fetched | None, out: Array) -> None:
        if out.dtype != self.array.dtype or not self.array.flags.c_contiguous:
            return super().take_into(rows, fetched, out)
        # In its default mode, `take` would write to a copy first.
        self.array.take(rows, 0, out.reshape(len(rows), *self.shape[1:]), "clip")
        return self.release()

    def release(self) -> None:
        release_pages(self._mapping)

    def locate(self, row: int) -> str:
        return (
            super().locate(row) if self.lines is None else f"{self.origin}, line {self.lines[row]}"
        )


class Entry(NamedTuple):
    name: str | None  # Of the model's input or output, if the user gave one.
    column: Column


def first_row(bad: Array) -> int:
    return int(bad.reshape(len(bad), -1).any(axis=1).argmax())


def _is_not_finite(chunk: Array) -> Array:
    with np.errstate(over="ignore"):
        return ~np.isfinite(chunk.astype(np.float32, copy=False))


FINITE = Demand(_is_not_finite, "which is not a finite float32 number")


def of_numbers(column: Column) -> Column:
    """Refuses text, and anything that is not finite in float32."""
    if column.dtype.kind in "US":
        raise DataError(f"{column.origin} holds text, but numbers are needed")
    return column.checked(FINITE) if column.dtype.kind == "f" else column


def whole(low: int, high: int, what: str, *, hint: str = "", exempt: int | None = None) -> Demand:
    def is_broken(chunk: Array) -> Array:
        bad: Array = (chunk < low) | (chunk > high) if chunk.dtype.kind != "b" else chunk > high
        if chunk.dtype.kind == "f":
            bad |= chunk != np.rint(chunk)
        return bad if exempt is None else bad & (chunk != exempt)

    return Demand(is_broken, f"but {what} must be whole numbers from {low} to {high}{hint}")
