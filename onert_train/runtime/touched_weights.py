"""Tracks which weights have ever had a gradient, so that updates can skip the others.

In fine-tuning, most rows of a large embedding table are never looked up.
"""

import numpy as np

from ..kernels.arrays import Array
from ..kernels.optimizers import WEIGHTS_PER_FLAG

MIN_TRACKED_TABLE_SIZE = 1 << 16  # For fewer weights, tracking takes longer than updating all.


class TouchedWeights:
    """One flag for each block of `WEIGHTS_PER_FLAG` consecutive weights in the flat array.

    An unnecessary flag costs only time, so flags are never cleared.
    """

    def __init__(self, num_weights: int) -> None:
        self.flags = np.zeros(-(-num_weights // WEIGHTS_PER_FLAG), np.uint8)

    def mark_range(self, start: int, length: int) -> None:
        self.flags[start // WEIGHTS_PER_FLAG : -(-(start + length) // WEIGHTS_PER_FLAG)] = 1

    def mark_ranges(self, starts: Array, length: int) -> None:
        """Mark many ranges of the same length, such as the rows of an embedding table."""
        offset_in_each_block = [*range(0, length, WEIGHTS_PER_FLAG), length - 1]
        self.flags[np.add.outer(starts, offset_in_each_block) // WEIGHTS_PER_FLAG] = 1

    def mark_all(self) -> None:
        self.flags.fill(1)
