"""Samples as their source holds them, read a few rows at a time."""

import hashlib
import math
import mmap
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array, Shape, blocks
from ..machine import MB, release_pages

MOST_IN_MEMORY = 8 * MB  # Of one array that could stay in a file.
_MAPPED_AT_ONCE = 2 * MB  # A page fault brings in no more than one such aligned piece.
_BYTES_PER_PATH = 600

Notify = Callable[[str], None]
Fetched = Mapping[int, Sequence[Array]]
"""By row, the parts of samples that their owner makes on request."""


def silent(text: str) -> None:
    """A `Notify` for work whose notes are given elsewhere."""


class Demand(NamedTuple):
    """What a column's values must be."""

    is_broken: Callable[[Array], Array]
    complaint: str  # Follows the place and the value in the message.


class Column:
    origin: str  # Names the source in messages.
    shape: Shape  # Axis 0 counts samples.
    dtype: np.dtype[Any]
    resident_bytes = 0  # What stays in memory.
    has_values = True  # If not, only a feed that knows its kind can read it.
    is_drawn = False  # Its rows are made on request, and may differ each time.
    paths: Sequence[Path] = ()  # The files that it comes from.
    names: Sequence[str] = ()  # Of a sample's values, if it comes from a table with a header.
    texts: Sequence[str] = ()  # That its samples are, or are made of.

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, rows: Array) -> Array:
        raise NotImplementedError

    def whole(self) -> Array:
        return self.read(np.arange(len(self)))

    def take(self, rows: Array, fetched: Fetched | None) -> Array:
        """The rows for a step."""
        return self.read(rows)

    def take_into(self, rows: Array, fetched: Fetched | None, out: Array) -> None:
        np.copyto(out, self.take(rows, fetched).reshape(out.shape), casting="unsafe")

    def locate(self, row: int) -> str:
        return f"{self.origin}, row {row}"

    def inspect(self, notify: Notify) -> None:
        """The checks that take too much memory to be made before the run is planned."""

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


class FilesColumn(Column):
    """A file for each sample. It has no shape until it is fitted to a model."""

    has_values = False
    notes: Sequence[str] = ()  # Of what was left out.

    def __init__(self, origin: object, paths: Sequence[Path]) -> None:
        self.origin, self.paths, self.shape = str(origin), paths, (len(paths),)
        self.resident_bytes = _BYTES_PER_PATH * len(paths)

    def locate(self, row: int) -> str:
        return str(self.paths[row])

    def inspect(self, notify: Notify) -> None:
        for note in self.notes:
            notify(note)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in self.paths:
            with reading(path):
                digest.update(path.read_bytes())
        return digest.hexdigest()


@contextmanager
def reading(origin: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read {origin}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{origin} is damaged ({error})") from None


def require_usable(dtype: np.dtype[Any], origin: str) -> None:
    if dtype.kind not in "fiubUS":
        raise DataError(f"{origin} has the type {dtype}; numbers or text labels are needed")


class ArrayColumn(Column):
    """An array in memory, or one that its owner has mapped.

    `lines` gives each row's line in a text file.
    """

    def __init__(
        self, array: Array, origin: str, lines: Sequence[int] | Array | None = None
    ) -> None:
        require_usable(array.dtype, origin)
        self.array, self.origin, self.lines = array, origin, lines
        self.shape, self.dtype = array.shape, array.dtype.newbyteorder("=")
        owner: object = array
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        # A writable mapping may be private, and releasing it would discard the changes in it.
        may_release = not array.flags.writeable and array.nbytes > MOST_IN_MEMORY
        self._mapping = owner if may_release and isinstance(owner, mmap.mmap) else None
        self.resident_bytes = MOST_IN_MEMORY // 2 if self._mapping else array.nbytes

    def whole(self) -> Array:
        return self.array

    def read(self, rows: Array) -> Array:
        samples: Array = self.array[rows].astype(self.dtype, copy=False)
        self._release(rows)
        return samples

    def take_into(self, rows: Array, fetched: Fetched | None, out: Array) -> None:
        if out.dtype != self.array.dtype or not self.array.flags.c_contiguous:
            return super().take_into(rows, fetched, out)
        # In its default mode, `take` would write to a copy first.
        self.array.take(rows, 0, out.reshape(len(rows), *self.shape[1:]), "clip")
        return self._release(rows)

    def _release(self, rows: Array) -> None:
        """Only around these rows, since the whole mapping would cost each step its length."""
        mapping, array = self._mapping, self.array
        if not mapping or not array.flags.c_contiguous:
            return release_pages(mapping)
        first, size = (
            array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data,
            array[0].nbytes,
        )
        for start in np.unique((first + size * rows.astype(np.int64)) // _MAPPED_AT_ONCE).tolist():
            release_pages(mapping, start * _MAPPED_AT_ONCE, size + 2 * _MAPPED_AT_ONCE)
        return None

    def locate(self, row: int) -> str:
        return (
            super().locate(row) if self.lines is None else f"{self.origin}, line {self.lines[row]}"
        )


class GivenNames(ArrayColumn):
    """Labels that stay names even if they look like numbers, as those of folders do."""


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
