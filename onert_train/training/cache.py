"""Keeps what the frozen front of the graph computes, so that each sample passes it once."""

import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence

import numpy as np

from ..compiler.program import Program
from ..data.columns import ArrayColumn
from ..data.inputs import ArrayFeed
from ..kernels.arrays import Array
from ..machine import MB

MOST_IN_MEMORY = (
    8 * MB
)  # Per tensor. Larger ones go to a temporary file, and from there to the page cache.
_FLOPS_PER_BYTE = 8  # Reading a byte back costs about as much.


def row_bytes(front: Program) -> int:
    return sum(value.nbytes(1) for value in front.outputs)


def is_worth_caching(front: Program, rest: Program, samples: int) -> bool:
    size = row_bytes(front) * samples
    fits = size <= MOST_IN_MEMORY or 2 * size < shutil.disk_usage(tempfile.gettempdir()).free
    return fits and front.flops() > max(_FLOPS_PER_BYTE * row_bytes(front), rest.flops() // 4)


def _storage(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> tuple[Array, Array]:
    """One array as a view to write and a view to read."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory: mmap.mmap | bytearray
    if size <= MOST_IN_MEMORY:
        memory = bytearray(size)
    else:
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # A full disk must fail here, not in a page fault.
                os.posix_fallocate(file.fileno(), 0, size)
            memory = mmap.mmap(file.fileno(), size)
    writable: Array = np.ndarray(shape, dtype, memory)
    readable = writable.view()
    readable.flags.writeable = False
    return writable, readable


class FrontCache:
    def __init__(
        self, front: Program, count: int, unit: int, compute: Callable[[Array], Sequence[Array]]
    ) -> None:
        """Rows are computed in fixed runs of `unit`, so that no result depends on the order."""
        stores = [_storage((count, value.size), value.dtype) for value in front.outputs]
        self._writable = [writable for writable, _ in stores]
        self._columns = [ArrayColumn(readable, "the cache") for _, readable in stores]
        self.feeds = [ArrayFeed(column) for column in self._columns]
        self._count, self._unit, self._compute = count, unit, compute
        self._missing = np.ones(-(-count // unit), bool)
        self._is_complete = False
        self.seconds = 0.0  # Spent on computing.

    def fill(self, rows: Array) -> None:
        if self._is_complete:
            return
        units = np.unique(rows // self._unit)
        for unit in units[self._missing[units]].tolist():
            started = time.perf_counter()
            run = slice(unit * self._unit, min(self._count, (unit + 1) * self._unit))
            results = self._compute(np.arange(run.start, run.stop))
            for store, column, result in zip(self._writable, self._columns, results, strict=True):
                store[run] = result
                column.release()
            self._missing[unit] = False
            self.seconds += time.perf_counter() - started
        self._is_complete = not self._missing.any()
