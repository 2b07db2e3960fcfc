"""A cache of decoded images of one size, with prefetching for the next batch."""

import math
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from ...errors import WriteError
from ...kernels.arrays import Array, Shape
from ..arrays.disk_array import DiskArray, has_room
from ..columns import MAX_IN_MEMORY_BYTES

PREFETCH_ROWS = 16  # The number of samples that are prefetched at a time.
MAX_MEMORY_CACHE_BYTES = MAX_IN_MEMORY_BYTES // 8  # A larger cache is kept on disk.


class ImageCache:
    """A reader of resized images that avoids decoding them during a step, or twice.

    The images of the next batch are *prefetched* into memory by any free threads. They are also
    *cached* for the whole run, if there is room. `load` decodes one of `count` images to `shape`.
    """

    def __init__(self, load: Callable[[int], Array], count: int, shape: Shape) -> None:
        self._load = load
        self._shape = (count, *shape)
        self.resident_bytes = MAX_MEMORY_CACHE_BYTES + PREFETCH_ROWS * math.prod(shape)
        self._prefetched: dict[int, Array] = {}
        self._cache: DiskArray | None = None
        self._is_cached = np.zeros(count, bool)
        self._has_room: bool | None = None  # None until the first image is to be cached.
        self._cache_lock = threading.Lock()

    def plan_prefetch(self, rows: list[int], cache: bool) -> list[Callable[[], None]]:
        """Return a decoding job for each of these images that is not at hand.

        Other prefetched images are dropped. With `cache`, the jobs also keep the images for later
        epochs.
        """
        self._prefetched = {row: self._prefetched[row] for row in rows if row in self._prefetched}
        return [
            partial(self._prefetch, row, cache)
            for row in dict.fromkeys(rows)
            if row not in self._prefetched and not self._is_cached[row]
        ]

    def _prefetch(self, row: int, cache: bool) -> None:
        image = self._load(row)
        self._prefetched[row] = image
        if cache:
            with self._cache_lock:
                self._add_to_cache(row, image)

    def _add_to_cache(self, row: int, image: Array) -> None:
        if self._has_room is None:
            self._has_room = has_room(math.prod(self._shape))
        if not self._has_room:
            return
        try:
            if self._cache is None:
                self._cache = DiskArray(
                    self._shape, image.dtype, max_memory_bytes=MAX_MEMORY_CACHE_BYTES
                )
            self._cache.write(row, image[None])
            self._is_cached[row] = True
        except (WriteError, OSError):  # The run goes on, and decodes the other images each time.
            self._has_room = False

    def get_image(self, row: int) -> Array:
        """Return an image as H x W x C, decoding it now if it is not at hand."""
        if row in self._prefetched:
            return self._prefetched[row]
        if self._cache and self._is_cached[row]:
            image: Array = self._cache.column.read(np.array([row]))[0]
            return image
        return self._load(row)
