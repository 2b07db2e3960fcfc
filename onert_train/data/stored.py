"""Arrays that stay in their files.

They are read, not mapped: a mapping kills the process if its file shrinks.
"""

import io
import math
import os
import threading
import weakref
from typing import IO, Any

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array, Shape
from .columns import MOST_IN_MEMORY, ArrayColumn, Column, Fetched, require_usable

_NARROW = 8
_POSITION = threading.Lock()  # Copies of a descriptor share theirs.


def _read_at(descriptor: int, room: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [room], offset)
    with _POSITION, io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(room) or 0


class FileColumn(Column):
    """Rows in C order, from `start` on. It keeps the file open by itself."""

    def __init__(
        self, file: IO[bytes], start: int, shape: Shape, dtype: np.dtype[Any], origin: str
    ) -> None:
        require_usable(dtype, origin)
        self.origin, self.shape, self.dtype = origin, shape, dtype.newbyteorder("=")
        self._descriptor, self._start, self._stored_type = os.dup(file.fileno()), start, dtype
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        # Two readers at once would hand the interpreter lock over at every row.
        self._turn = threading.Lock()
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def is_small(self) -> bool:
        """Or its rows are as narrow as labels, and so take no more than their numbers do."""
        return self._row_bytes <= _NARROW or self._row_bytes * len(self) <= MOST_IN_MEMORY

    def read(self, rows: Array) -> Array:
        samples = np.empty((len(rows), *self.shape[1:]), self._stored_type)
        self._read_into(rows, samples)
        return samples.astype(self.dtype, copy=False)

    def take_into(self, rows: Array, fetched: Fetched | None, out: Array) -> None:
        if out.dtype == self._stored_type and out.flags.c_contiguous:
            self._read_into(rows, out)
        else:
            super().take_into(rows, fetched, out)

    def _read_into(self, rows: Array, out: Array) -> None:
        room, size = out.reshape(-1).view(np.uint8).data, self._row_bytes
        firsts = rows.tolist()
        if firsts and firsts == list(range(firsts[0], firsts[0] + len(firsts))):
            firsts, size = firsts[:1], len(room)
        with self._turn:
            for position, row in enumerate(firsts):
                self._fill(room[position * size :][:size], self._start + row * self._row_bytes)

    def _fill(self, room: memoryview, offset: int) -> None:
        while room:
            try:
                count = _read_at(self._descriptor, room, offset)
            except OSError as error:
                raise DataError(f"cannot read {self.origin}: {error.strerror}") from None
            if not count:
                raise _changed(self.origin)
            room, offset = room[count:], offset + count

    def write(self, first_row: int, rows: Array) -> None:
        content = np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data
        with _POSITION:
            os.lseek(self._descriptor, self._start + first_row * self._row_bytes, os.SEEK_SET)
            while content:
                content = content[os.write(self._descriptor, content) :]

    def status(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def whole(self) -> Array:
        array = np.empty(self.shape, self._stored_type)
        self._fill(array.reshape(-1).view(np.uint8).data, self._start)
        return array


class _WatchedColumn(Column):
    """A file of the user's, which must not change while its rows are read from it."""

    def __init__(self, stored: FileColumn) -> None:
        self._stored, self._opened_as = stored, stored.status()
        self.origin, self.shape, self.dtype = stored.origin, stored.shape, stored.dtype

    def read(self, rows: Array) -> Array:
        samples = self._stored.read(rows)
        self._require_fresh()
        return samples

    def take_into(self, rows: Array, fetched: Fetched | None, out: Array) -> None:
        self._stored.take_into(rows, fetched, out)
        self._require_fresh()

    def whole(self) -> Array:
        return self._stored.whole()

    def _require_fresh(self) -> None:
        if self._stored.status() != self._opened_as:
            raise _changed(self.origin)


def as_column(stored: FileColumn) -> Column:
    """A small array is copied. The rows of a large one are read when they are needed."""
    return ArrayColumn(stored.whole(), stored.origin) if stored.is_small else _WatchedColumn(stored)


def _changed(origin: str) -> DataError:
    return DataError(f"{origin} was changed while the run was reading it")
