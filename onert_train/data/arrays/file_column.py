"""Columns whose rows stay in a binary file and are read on demand.

A column is one input or target of all samples, with a row for each sample.
The file is read, not memory-mapped, because a mapping kills the process if its file shrinks.
"""

import io
import math
import os
import threading
import weakref
from typing import IO, Any

import numpy as np

from ...errors import DataError
from ...kernels.arrays import Array, Shape
from ..columns import (
    MAX_IN_MEMORY_BYTES,
    ArrayColumn,
    Column,
    FetchedSamples,
    require_supported_dtype,
)

_ROW_INDEX_BYTES = 8
_SEEK_LOCK = threading.Lock()  # Duplicates of a file descriptor share one file position.


def _read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Read into `buffer` from that offset in the file, and return the number of bytes read."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer], offset)
    with _SEEK_LOCK, io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffer) or 0


def _view_bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class FileColumn(Column):
    """An array in C order, from byte `start` of a file on. The caller may close the file."""

    def __init__(
        self, file: IO[bytes], start: int, shape: Shape, dtype: np.dtype[Any], origin: str
    ) -> None:
        require_supported_dtype(dtype, origin)
        self.origin = origin
        self.shape = shape
        self.dtype = dtype.newbyteorder("=")
        self._file_dtype = dtype
        self._start = start
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        # Two threads reading at once would hand the interpreter lock over at every row.
        self._read_lock = threading.Lock()
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def fits_in_memory(self) -> bool:
        """Whether it is small, or its rows take no more memory than their indices, as labels do."""
        return (
            self._row_bytes <= _ROW_INDEX_BYTES
            or self._row_bytes * len(self) <= MAX_IN_MEMORY_BYTES
        )

    def read(self, rows: Array) -> Array:
        samples = np.empty((len(rows), *self.shape[1:]), self._file_dtype)
        self._read_rows(rows, samples)
        return samples.astype(self.dtype, copy=False)

    def read_batch_into(self, rows: Array, fetched: FetchedSamples | None, out: Array) -> None:
        if out.dtype == self._file_dtype and out.flags.c_contiguous:
            self._read_rows(rows, out)
        else:
            super().read_batch_into(rows, fetched, out)

    def read_all(self) -> Array:
        array = np.empty(self.shape, self._file_dtype)
        self._read_exactly(_view_bytes(array), self._start)
        return array

    def _read_rows(self, rows: Array, out: Array) -> None:
        buffer = _view_bytes(out)
        first_rows = rows.tolist()
        bytes_per_read = self._row_bytes
        if first_rows and first_rows == list(range(first_rows[0], first_rows[0] + len(rows))):
            first_rows = first_rows[:1]  # Consecutive rows take a single read.
            bytes_per_read = len(buffer)
        with self._read_lock:
            for position, row in enumerate(first_rows):
                destination = buffer[position * bytes_per_read :][:bytes_per_read]
                self._read_exactly(destination, self._start + row * self._row_bytes)

    def _read_exactly(self, buffer: memoryview, offset: int) -> None:
        """Fill the whole buffer from that offset in the file."""
        while buffer:
            try:
                count = _read_at(self._descriptor, buffer, offset)
            except OSError as error:
                raise DataError(f"cannot read {self.origin}: {error.strerror}") from None
            if not count:
                raise _make_changed_error(self.origin)
            buffer = buffer[count:]
            offset += count

    def write(self, first_row: int, rows: Array) -> None:
        """Write consecutive rows to the file, from the index `first_row` on."""
        content = _view_bytes(np.ascontiguousarray(rows, self.dtype))
        with _SEEK_LOCK:
            os.lseek(self._descriptor, self._start + first_row * self._row_bytes, os.SEEK_SET)
            while content:
                content = content[os.write(self._descriptor, content) :]

    def read_file_version(self) -> tuple[int, int]:
        """Return the file's size and modification time, which change when it is written."""
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class _UserFileColumn(Column):
    """A `FileColumn` in a file of the user's, which fails if that file changes during the run."""

    def __init__(self, column: FileColumn) -> None:
        self.origin = column.origin
        self.shape = column.shape
        self.dtype = column.dtype
        self._column = column
        self._file_version = column.read_file_version()

    def read(self, rows: Array) -> Array:
        samples = self._column.read(rows)
        self._require_unchanged()
        return samples

    def read_batch_into(self, rows: Array, fetched: FetchedSamples | None, out: Array) -> None:
        self._column.read_batch_into(rows, fetched, out)
        self._require_unchanged()

    def read_all(self) -> Array:
        return self._column.read_all()

    def _require_unchanged(self) -> None:
        if self._column.read_file_version() != self._file_version:
            raise _make_changed_error(self.origin)


def load_if_small(column: FileColumn) -> Column:
    """Load a user's array if it is small. Leave a large one in its file, watching for changes."""
    if column.fits_in_memory:
        return ArrayColumn(column.read_all(), column.origin)
    return _UserFileColumn(column)


def _make_changed_error(origin: str) -> DataError:
    return DataError(f"{origin} was changed while the run was reading it")
