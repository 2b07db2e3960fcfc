"""A cache of decoded images at a model's input size, with prefetching for the next batch."""

import math
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from ...errors import WriteError
from ...kernels.arrays import Array, Shape
from ..arrays.disk_array import DiskArray, has_room
from ..augmentation import Augmentation
from ..columns import MAX_IN_MEMORY_BYTES
from ..feed import BatchIndex
from .column import ImageColumn
from .framing import Framing

PREFETCH_ROWS = 16  # The number of samples that are prefetched at a time.
MAX_MEMORY_CACHE_BYTES = MAX_IN_MEMORY_BYTES // 8  # A larger cache is kept on disk.


class ImageCache:
    """A reader of resized images that avoids decoding them during a step, or twice.

    The images of the next batch are *prefetched* into memory by any free threads. Uncropped images
    are also *cached* for the whole run, if there is room. Random crops are decoded every time.
    """

    def __init__(self, images: ImageColumn, shape: Shape, framing: Framing) -> None:
        self._framing = framing
        self._images = images
        self._shape = shape
        self.resident_bytes = MAX_MEMORY_CACHE_BYTES + PREFETCH_ROWS * math.prod(shape)
        self._prefetched: dict[int, Array] = {}
        self._prefetched_for: Augmentation | None = None  # The augmentation they were made with.
        self._cache: DiskArray | None = None
        self._is_cached = np.zeros(len(images), bool)
        self._has_room: bool | None = None  # None until the first image is to be cached.
        self._cache_lock = threading.Lock()

    def plan_prefetch(self, batch: BatchIndex, cache: bool) -> list[Callable[[], None]]:
        """Return a decoding job for each image of the batch that is not at hand.

        Prefetched images that are not in the batch are dropped. With `cache`, the jobs also keep
        uncropped images for later epochs.
        """
        rows = dict.fromkeys(batch.rows.tolist())
        reusable = self._prefetched if self._prefetched_for == batch.augmentation else {}
        self._prefetched = {row: reusable[row] for row in rows if row in reusable}
        self._prefetched_for = batch.augmentation
        crops = batch.augmentation is not None and batch.augmentation.crops
        return [
            partial(self._prefetch, batch, row, cache and not crops)
            for row in rows
            if row not in self._prefetched and (crops or not self._is_cached[row])
        ]

    def _load(self, batch: BatchIndex, row: int) -> Array:
        window = self._framing.draw_params(batch, row).crop_window
        framing = self._framing
        return self._images.load(
            row, self._shape, window, framing.fill_level, framing.interpolation
        )

    def _prefetch(self, batch: BatchIndex, row: int, cache: bool) -> None:
        image = self._load(batch, row)
        self._prefetched[row] = image
        if cache:
            with self._cache_lock:
                self._add_to_cache(row, image)

    def _add_to_cache(self, row: int, image: Array) -> None:
        shape = (len(self._images), *self._shape)
        if self._has_room is None:
            self._has_room = has_room(math.prod(shape))
        if not self._has_room:
            return
        try:
            if self._cache is None:
                self._cache = DiskArray(shape, image.dtype, max_memory_bytes=MAX_MEMORY_CACHE_BYTES)
            self._cache.write(row, image[None])
            self._is_cached[row] = True
        except (WriteError, OSError):  # The run goes on, and decodes the other images each time.
            self._has_room = False

    def get_image(self, batch: BatchIndex, row: int) -> Array:
        """Return an augmented image as H x W x C, decoding it now if it is not at hand."""
        params = batch.draw_augmentation(row)
        if self._prefetched_for == batch.augmentation and row in self._prefetched:
            image = self._prefetched[row]
        elif self._cache and self._is_cached[row] and not params.crop_window:
            image = self._cache.column.read(np.array([row]))[0]
        else:
            image = self._load(batch, row)
        return image[:, ::-1] if params.flip else image
