"""Array type aliases, and helpers that keep temporary memory small, aligned or reused."""

import math
import mmap
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

BLOCK = 1 << 15
"""Elements to process at once, so that NumPy's temporaries stay in cache."""

_CACHE_LINE_BYTES = 64
_scratch_buffers = threading.local()


def aligned_bytes(count: int) -> Array:
    """Return zeroed bytes that start on a cache line. Pages cost memory only once they are used."""
    raw = np.zeros(count + _CACHE_LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE_BYTES
    return raw[start : start + count]


def aligned_zeros(count: int, dtype: DTypeLike) -> Array:
    """Return a flat array of zeros that starts on a cache line."""
    return aligned_bytes(count * np.dtype(dtype).itemsize).view(dtype)


def sparse_zeros(count: int, dtype: DTypeLike) -> Array:
    """Return a flat array of zeros that takes memory only where it is written.

    `np.zeros` uses huge pages, so a few scattered writes would make all of it resident.
    """
    if count < BLOCK:
        return np.zeros(count, dtype)
    pages = mmap.mmap(-1, count * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype)


def scratch(name: str, shape: Shape, dtype: DTypeLike) -> Array:
    """Return an uninitialized temporary array.

    Calls from one thread with the same `name` share memory, so an array is valid only until the
    next such call.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = getattr(_scratch_buffers, name, None)
    if buffer is None or buffer.size < size:
        buffer = aligned_bytes(size)
        setattr(_scratch_buffers, name, buffer)
    return np.ndarray(shape, dtype, buffer)


def blocks(count: int, size: int = BLOCK) -> Iterator[slice]:
    """Yield consecutive slices of at most `size` that cover `range(count)`."""
    for start in range(0, count, size):
        yield slice(start, min(start + size, count))


def blockwise(formula: Callable[..., Array], out: Array, *arrays: Array) -> None:
    """Compute the element-wise `out = formula(*arrays)` in cache-sized blocks.

    All arrays are contiguous and of one size. `out` may be one of the inputs.
    """
    if out.size <= BLOCK:
        out[...] = formula(*arrays)
        return
    flat_out = out.reshape(-1)
    flat_inputs = [array.reshape(-1) for array in arrays]
    for block in blocks(out.size):
        flat_out[block] = formula(*(array[block] for array in flat_inputs))


def as_rows(array: Array) -> Array:
    """Return the array as a matrix whose columns are its last axis."""
    return array.reshape(-1, array.shape[-1])
