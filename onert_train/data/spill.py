"""Arrays that grow with the data: in memory while they are small, else in a temporary file."""

import math
import shutil
import tempfile
from typing import Any

import numpy as np

from ..files import writing
from ..kernels.arrays import Array, Shape
from .columns import MOST_IN_MEMORY, ArrayColumn, Column
from .stored import FileColumn


def has_room(size: int) -> bool:
    return size <= MOST_IN_MEMORY or 2 * size < shutil.disk_usage(tempfile.gettempdir()).free


class Store:
    """Its `column` reads the rows that have been written, and zeros for the others."""

    column: Column

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        origin: str = "the cache",
        most_in_memory: int | None = None,
    ) -> None:
        size = math.prod(shape) * dtype.itemsize
        most = MOST_IN_MEMORY if most_in_memory is None else most_in_memory
        self._array = np.zeros(shape, dtype) if size <= most else None
        if self._array is not None:
            self.column = ArrayColumn(self._array, origin)
            return
        with tempfile.TemporaryFile() as file:  # It lasts as long as the column has it open.
            file.truncate(size)
            self.column = self._stored = FileColumn(file, 0, shape, dtype, origin)

    def write(self, first_row: int, rows: Array) -> None:
        if self._array is not None:
            self._array[first_row : first_row + len(rows)] = rows
            return
        with writing(f"to {tempfile.gettempdir()}"):
            self._stored.write(first_row, rows)
