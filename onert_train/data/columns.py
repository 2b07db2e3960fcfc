"""Samples as their source holds them, read a few rows at a time."""

import hashlib
import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array, Shape, blocks
from ..machine import MB, release_pages


class Column:
    origin: str  # Names the source in messages.
    shape: Shape  # Axis 0 counts samples.
    dtype: np.dtype[Any]
    resident_bytes = 0  # What stays in memory.

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, rows: Array) -> Array:
        raise NotImplementedError

    def locate(self, row: int) -> str:
        return f"{self.origin}, row {row}"

    def chunks(self) -> Iterator[tuple[int, Array]]:
        """All samples, about a megabyte at a time, each chunk with its first row."""
        row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        for block in blocks(len(self), max(1, MB // row_bytes)):
            yield block.start, self.read(np.arange(block.start, block.stop))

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

    def release(self) -> None:
        release_pages(self._mapping)

    def locate(self, row: int) -> str:
        return (
            super().locate(row) if self.lines is None else f"{self.origin}, line {self.lines[row]}"
        )


def first_row(start: int, bad: Array) -> int:
    """The first row of a chunk that begins at `start` in which `bad` holds."""
    return start + int(bad.reshape(len(bad), -1).any(axis=1).argmax())


def require_numbers(column: Column) -> None:
    """Refuses text, and anything that is not finite in float32."""
    if column.dtype.kind in "US":
        raise DataError(f"{column.origin} holds text, but numbers are needed")
    for start, chunk in column.chunks() if column.dtype.kind == "f" else ():
        with np.errstate(over="ignore"):
            finite = np.isfinite(chunk.astype(np.float32, copy=False))
        if not finite.all():
            raise DataError(
                f"{column.locate(first_row(start, ~finite))} holds {chunk[~finite][0]}, "
                "which is not a finite float32 number"
            )


def require_whole(column: Column, low: int, high: int, what: str) -> None:
    for start, chunk in column.chunks():
        bad = (chunk < low) | (chunk > high) if chunk.dtype.kind != "b" else chunk > high
        if chunk.dtype.kind == "f":
            bad |= chunk != np.rint(chunk)
        if bad.any():
            raise DataError(
                f"{column.locate(first_row(start, bad))} holds {chunk[bad][0]}, but {what} "
                f"must be whole numbers from {low} to {high}"
            )
