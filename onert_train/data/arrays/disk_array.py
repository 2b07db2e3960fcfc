"""Arrays that grow with the dataset: in memory while they are small, else in a temporary file."""

import math
import shutil
import tempfile
from typing import Any

import numpy as np

from ...files import find_temporary_folder, wrap_temporary_errors
from ...kernels.arrays import Array, Shape
from ..columns import MAX_IN_MEMORY_BYTES, ArrayColumn, Column
from .file_column import FileColumn


def has_room(num_bytes: int) -> bool:
    """Return whether an array fits in memory, or in half of the temporary folder's free space."""
    if num_bytes <= MAX_IN_MEMORY_BYTES:
        return True
    return 2 * num_bytes < shutil.disk_usage(find_temporary_folder()).free


class DiskArray:
    """A zero-initialised array that is written by rows and read through its `column`.

    It lives in a temporary file if it is larger than `max_memory_bytes`. `origin` names it in
    error messages.
    """

    column: Column

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        origin: str = "the cache",
        max_memory_bytes: int | None = None,
    ) -> None:
        num_bytes = math.prod(shape) * dtype.itemsize
        limit = MAX_IN_MEMORY_BYTES if max_memory_bytes is None else max_memory_bytes
        self._storage: Array | FileColumn
        if num_bytes <= limit:
            self._storage = np.zeros(shape, dtype)
            self.column = ArrayColumn(self._storage, origin)
        else:
            # The file lasts as long as the column has it open.
            with wrap_temporary_errors(), tempfile.TemporaryFile() as file:
                file.truncate(num_bytes)
                self.column = self._storage = FileColumn(file, 0, shape, dtype, origin)

    def write(self, first_row: int, rows: Array) -> None:
        """Store consecutive rows, from the index `first_row` on."""
        if isinstance(self._storage, FileColumn):
            with wrap_temporary_errors():
                self._storage.write(first_row, rows)
        else:
            self._storage[first_row : first_row + len(rows)] = rows
