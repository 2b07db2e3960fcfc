"""Arrays that grow with the data: in memory while they are small, else in a temporary file."""

import math
import mmap
import os
import shutil
import tempfile
from typing import Any

import numpy as np

from ..kernels.arrays import Array, Shape
from ..machine import MB

MOST_IN_MEMORY = 8 * MB


def has_room(size: int) -> bool:
    return size <= MOST_IN_MEMORY or 2 * size < shutil.disk_usage(tempfile.gettempdir()).free


def spilled_array(shape: Shape, dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size <= MOST_IN_MEMORY:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # A full disk must fail here, not in a page fault.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), size))
