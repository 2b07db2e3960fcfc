"""Array types, and temporary memory that is small or reused."""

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
"""Elements that a formula handles at once, so that its temporaries stay in cache."""

_ALIGNMENT = 64
_per_thread = threading.local()


def aligned_bytes(count: int) -> Array:
    """Zeroed bytes that start on a cache line. Pages cost memory only once they are used."""
    raw = np.zeros(count + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + count]


def aligned_zeros(count: int, dtype: DTypeLike) -> Array:
    return aligned_bytes(count * np.dtype(dtype).itemsize).view(dtype)


def sparse_zeros(count: int, dtype: DTypeLike) -> Array:
    """For an array of which little is written. NumPy's huge pages would make all of it resident."""
    if count < BLOCK:
        return np.zeros(count, dtype)
    pages = mmap.mmap(-1, count * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype)


def scratch(name: str, shape: Shape, dtype: DTypeLike) -> Array:
    """This thread's temporary array of that name, with arbitrary contents."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    held = getattr(_per_thread, name, None)
    if held is None or held.size < size:
        held = aligned_bytes(size)
        setattr(_per_thread, name, held)
    return np.ndarray(shape, dtype, held)


def blocks(count: int, size: int = BLOCK) -> Iterator[slice]:
    for start in range(0, count, size):
        yield slice(start, min(start + size, count))


def blockwise(formula: Callable[..., Array], out: Array, *arrays: Array) -> None:
    """`out = formula(*arrays)` on contiguous arrays of one size; `out` may be one of them."""
    if out.size <= BLOCK:
        out[...] = formula(*arrays)
        return
    flat_out, flat = out.reshape(-1), [array.reshape(-1) for array in arrays]
    for block in blocks(out.size):
        flat_out[block] = formula(*(array[block] for array in flat))


def as_rows(array: Array) -> Array:
    """A matrix view with the last axis as columns."""
    return array.reshape(-1, array.shape[-1])
