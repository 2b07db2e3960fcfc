"""Columns: one input or target of all samples, as its files hold it, read a few rows at a time."""

import hashlib
import math
import mmap
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array, Shape, blocks
from ..machine import MB, release_pages
from ..messages import Notifier

MAX_IN_MEMORY_BYTES = 8 * MB  # An array that is larger than this stays in a file, if it can.
_PAGE_FAULT_BYTES = 2 * MB  # A page fault maps no more than one aligned piece of this size.
_BYTES_PER_PATH = 600  # An estimate of the memory that a `Path` takes.

FetchedSamples = Mapping[int, Sequence[Array]]
"""Samples that were fetched from a user's dataset object: by row, all its inputs and targets."""


class Constraint(NamedTuple):
    """A condition that all values of a column must meet."""

    find_violations: Callable[[Array], Array]  # Returns True for each value that breaks it.
    message: str  # Follows "<location> holds <value>, " in the error.


class Column:
    """One input or target of all samples. A row is one sample.

    A subclass sets `origin`, `shape` and `dtype`, and implements `read`. One whose samples are not
    arrays, such as image files, instead sets `has_values` to False and implements `digest`; it is
    read by a `Feed` written for it.
    """

    origin: str  # Names the file or array in messages.
    shape: Shape  # Axis 0 counts samples.
    dtype: np.dtype[Any]
    resident_bytes = 0  # The memory that it occupies throughout a run.
    has_values = True  # Whether `read` works.
    has_named_samples = False  # Whether `locate` gives each sample a name, such as its file's.
    is_generated = False  # Whether rows are made on request, and so may differ each time.
    paths: Sequence[Path] = ()  # The files that it is read from.
    groups: Array | None = None  # Samples with equal numbers here must not be split apart.
    names: Sequence[str] = ()  # The names of the features or classes, from a table's header.
    lines: Sequence[int] | Array | None = None  # Each row's line, if it is from a text file.
    texts: Sequence[str] = ()  # The text of each sample, if the samples are or were texts.

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, rows: Array) -> Array:
        """Return the samples at these row indices, stacked along axis 0."""
        raise NotImplementedError

    def read_all(self) -> Array:
        """Return all samples as one array."""
        return self.read(np.arange(len(self)))

    def read_batch(self, rows: Array, fetched: FetchedSamples | None) -> Array:
        """Return the samples of a batch. A column that `is_generated` takes them from `fetched`."""
        return self.read(rows)

    def read_batch_into(self, rows: Array, fetched: FetchedSamples | None, out: Array) -> None:
        """Write the result of `read_batch` to `out`, converting it to that type and shape."""
        np.copyto(out, self.read_batch(rows, fetched).reshape(out.shape), casting="unsafe")

    def locate(self, row: int) -> str:
        """Return where a sample is in the user's files, for messages."""
        if self.lines is None:
            return f"{self.origin}, row {row}"
        return f"{self.origin}, line {self.lines[row]}"

    def inspect(self, notifier: Notifier) -> None:
        """Report notes and warnings, and run the costly checks, such as decoding images."""

    def validate(self, constraint: Constraint) -> "Column":
        """Raise `DataError` if a value breaks the constraint. Return the column to use from now."""
        for rows, chunk in self.chunks():
            self.check_chunk(constraint, rows, chunk)
        return self

    def check_chunk(self, constraint: Constraint, rows: Array, chunk: Array) -> None:
        """Raise `DataError` if a value in `chunk`, which holds these rows, is not allowed."""
        violations = constraint.find_violations(chunk)
        if violations.any():
            location = self.locate(rows[find_first_row(violations)])
            raise DataError(f"{location} holds {chunk[violations][0]}, {constraint.message}")

    def chunks(self) -> Iterator[tuple[Array, Array]]:
        """Yield row indices and their samples, about a megabyte at a time."""
        row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        for block in blocks(len(self), max(1, MB // row_bytes)):
            rows = np.arange(block.start, block.stop)
            yield rows, self.read(rows)

    def digest(self) -> str:
        """Return a hash of the contents, by which a checkpoint recognises its data."""
        digest = hashlib.sha256(f"{self.shape}{self.dtype}".encode())
        for _, chunk in self.chunks():
            digest.update(np.ascontiguousarray(chunk).tobytes())
        return digest.hexdigest()


class FilesColumn(Column):
    """A column with one file per sample. Samples get a shape only from the feed that reads them."""

    has_values = False
    has_named_samples = True
    notes: Sequence[str] = ()  # Messages about data that was left out, which `inspect` reports.

    def __init__(self, origin: object, paths: Sequence[Path]) -> None:
        self.origin = str(origin)
        self.paths = paths
        self.shape = (len(paths),)
        self.resident_bytes = _BYTES_PER_PATH * len(paths)

    def locate(self, row: int) -> str:
        return str(self.paths[row])

    def inspect(self, notifier: Notifier) -> None:
        for note in self.notes:
            notifier.info(note)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in self.paths:
            with translate_read_errors(path):
                digest.update(path.read_bytes())
        return digest.hexdigest()


class ArrayColumn(Column):
    """A column that wraps an array, in memory or memory-mapped by the user."""

    def __init__(
        self, array: Array, origin: str, lines: Sequence[int] | Array | None = None
    ) -> None:
        require_supported_dtype(array.dtype, origin)
        self.array = array
        self.origin = origin
        self.lines = lines
        self.shape = array.shape
        self.dtype = array.dtype.newbyteorder("=")
        self._mapping = _find_releasable_mapping(array)
        self.resident_bytes = MAX_IN_MEMORY_BYTES // 2 if self._mapping else array.nbytes

    def read_all(self) -> Array:
        return self.array

    def read(self, rows: Array) -> Array:
        samples: Array = self.array[rows].astype(self.dtype, copy=False)
        self._release_pages(rows)
        return samples

    def read_batch_into(self, rows: Array, fetched: FetchedSamples | None, out: Array) -> None:
        if out.dtype != self.array.dtype or not self.array.flags.c_contiguous:
            super().read_batch_into(rows, fetched, out)
            return
        # "clip" is for speed: in its default mode, `take` would write to a temporary copy first.
        self.array.take(rows, 0, out.reshape(len(rows), *self.shape[1:]), "clip")
        self._release_pages(rows)

    def _release_pages(self, rows: Array) -> None:
        """Release the mapped pages around these rows, so that resident memory does not grow.

        Releasing the whole mapping would take time in proportion to its length, at every step.
        """
        if not self._mapping:
            return
        if not self.array.flags.c_contiguous:
            release_pages(self._mapping)
            return
        offset = self.array.ctypes.data - np.frombuffer(self._mapping, np.uint8).ctypes.data
        row_bytes = self.array[0].nbytes
        pieces = np.unique((offset + row_bytes * rows.astype(np.int64)) // _PAGE_FAULT_BYTES)
        length = row_bytes + 2 * _PAGE_FAULT_BYTES
        for piece in pieces.tolist():
            release_pages(self._mapping, piece * _PAGE_FAULT_BYTES, length)


def _find_releasable_mapping(array: Array) -> mmap.mmap | None:
    """Return the memory mapping that backs a large read-only array, or None."""
    # A writable mapping may be private, and releasing it would discard the changes in it.
    if array.flags.writeable or array.nbytes <= MAX_IN_MEMORY_BYTES:
        return None
    base: object = array
    while isinstance(base, np.ndarray) and base.base is not None:
        base = base.base
    return base if isinstance(base, mmap.mmap) else None


class ClassNameColumn(ArrayColumn):
    """Labels that are class names even if they look like numbers, such as the names of folders."""

    doubt = ""  # A reason to think that the names are not classes at all, as a message.


class CategoricalColumn(Column):
    """A table's text labels, stored as each distinct label once and each row's index among them."""

    def __init__(
        self, labels: Iterable[str], origin: str, lines: Sequence[int] | Array | None = None
    ) -> None:
        indices: dict[str, int] = {}
        codes = (indices.setdefault(label, len(indices)) for label in labels)
        self.codes = np.fromiter(codes, np.int32)
        self.categories = np.array(list(indices), str)
        self.origin = origin
        self.lines = lines
        self.shape = self.codes.shape
        self.dtype = self.categories.dtype
        self.resident_bytes = self.codes.nbytes + self.categories.nbytes

    def read(self, rows: Array) -> Array:
        labels: Array = self.categories[self.codes[rows]]
        return labels


class NamedColumn(NamedTuple):
    """A column, and the name of the model's input or output that the user gave it for, if any."""

    name: str | None
    column: Column


@contextmanager
def translate_read_errors(origin: object) -> Iterator[None]:
    """Turn the errors of reading a file or archive into a `DataError` that names `origin`."""
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read {origin}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{origin} is damaged ({error})") from None


def require_supported_dtype(dtype: np.dtype[Any], origin: str) -> None:
    if dtype.kind not in "fiubUS":
        raise DataError(f"{origin} has the type {dtype}; numbers or text labels are needed")


def find_first_row(mask: Array) -> int:
    """Return the index of the first row of a boolean array that has a True anywhere."""
    return int(mask.reshape(len(mask), -1).any(axis=1).argmax())


def _find_non_finite(chunk: Array) -> Array:
    with np.errstate(over="ignore"):
        return ~np.isfinite(chunk.astype(np.float32, copy=False))


FINITE = Constraint(_find_non_finite, "which is not a finite float32 number")


def require_numeric(column: Column) -> Column:
    """Return the column, after refusing text and any value that is not finite in float32."""
    if column.dtype.kind in "US":
        raise DataError(f"{column.origin} holds text, but numbers are needed")
    return column.validate(FINITE) if column.dtype.kind == "f" else column


def make_integer_constraint(
    low: int, high: int, subject: str, *, hint: str = "", exempt: int | None = None
) -> Constraint:
    """Return the constraint that values are integers from `low` to `high`, or equal `exempt`.

    `subject` names the values in the error message, and `hint` ends it.
    """

    def find_violations(chunk: Array) -> Array:
        violations: Array = chunk > high
        if chunk.dtype.kind != "b":
            violations |= chunk < low
        if chunk.dtype.kind == "f":
            violations |= chunk != np.rint(chunk)
        if exempt is not None:
            violations &= chunk != exempt
        return violations

    message = f"but {subject} must be whole numbers from {low} to {high}{hint}"
    return Constraint(find_violations, message)
