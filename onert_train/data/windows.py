"""`WindowFeed`: reads recordings, of audio or of sensors, in windows of a model's input length.

A *frame* is one moment of a recording: an audio sample, or a row of sensor readings.
"""

import copy
from typing import Self

import numpy as np

from ..kernels.arrays import Array
from .arrays.feed import ArrayFeed


class WindowFeed(ArrayFeed):
    """A feed whose part n of a sample is the window that starts at frame `n * hop`.

    A subclass calls `set_windows`, and implements `fill` and `get_time`.
    """

    def set_windows(self, window: int, frame_counts: Array) -> None:
        """Make the parts consecutive windows. The last one counts if it is half full."""
        self.window = window
        self.hop = window
        self.frame_counts = frame_counts
        self.part_counts = np.maximum(np.rint(frame_counts / window), 1).astype(np.intp)

    def slide(self, hop: int) -> Self:
        """Return a feed whose parts are overlapping windows, which cover every frame."""
        feed = copy.copy(self)
        feed.hop = hop
        feed.part_counts = 1 + -(-(self.frame_counts - self.window).clip(0) // hop)
        return feed

    def get_time(self, row: int, frame: float) -> float:
        """Return the time of a position in a recording."""
        raise NotImplementedError
