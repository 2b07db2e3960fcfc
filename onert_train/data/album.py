"""Pictures at a model's size: decoded ahead of their step, and only once where there is room."""

import math
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from ..errors import WriteError
from ..kernels.arrays import Array, Shape
from . import spill
from .columns import MOST_IN_MEMORY
from .images import ImageColumn
from .source import Pick

ROWS_AHEAD = 16
_MOST_IN_MEMORY = MOST_IN_MEMORY // 8


class Album:
    def __init__(self, images: ImageColumn, size: Shape) -> None:
        self._images, self._size = images, size
        self.resident_bytes = _MOST_IN_MEMORY + ROWS_AHEAD * math.prod(size)
        self._ready: dict[int, Array] = {}  # For the rows of `_ready_for` alone.
        self._ready_for: object = None
        self._store: spill.Store | None = None
        self._has_room: bool | None = None
        self._is_kept, self._turn = np.zeros(len(images), bool), threading.Lock()

    def decoding(self, pick: Pick, keeps: bool) -> list[Callable[[], None]]:
        """A job for each of these pictures that is not at hand."""
        wanted = dict.fromkeys(pick.rows.tolist())
        ready = self._ready if self._ready_for == pick.augmentation else {}
        self._ready = {row: ready[row] for row in wanted if row in ready}
        self._ready_for = pick.augmentation
        crops = bool(pick.augmentation and pick.augmentation.reframes)
        rows = [r for r in wanted if r not in self._ready and (crops or not self._is_kept[r])]
        return [partial(self._decode, pick, row, keeps and not crops) for row in rows]

    def _decode(self, pick: Pick, row: int, keeps: bool) -> None:
        self._ready[row] = picture = self._images.load(row, self._size, pick.draw(row).window)
        if keeps:
            with self._turn:
                self._keep(row, picture)

    def _keep(self, row: int, picture: Array) -> None:
        shape = (len(self._images), *self._size)
        if self._has_room is None:
            self._has_room = spill.has_room(math.prod(shape))
        try:
            if self._has_room:
                self._store = self._store or spill.Store(
                    shape, picture.dtype, most_in_memory=_MOST_IN_MEMORY
                )
                self._store.write(row, picture[None])
                self._is_kept[row] = True
        except (WriteError, OSError):  # The run goes on, and decodes the others each time.
            self._has_room = False

    def picture(self, pick: Pick, row: int) -> Array:
        """As H x W x C."""
        flip, window, _ = pick.draw(row)
        if self._ready_for == pick.augmentation and row in self._ready:
            picture = self._ready[row]
        elif self._store and self._is_kept[row] and not window:
            picture = self._store.column.read(np.array([row]))[0]
        else:
            picture = self._images.load(row, self._size, window)
        return picture[:, ::-1] if flip else picture
