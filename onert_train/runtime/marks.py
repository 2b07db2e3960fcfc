"""Which weights have ever had a gradient. Most rows of a large embedding table have not."""

import numpy as np

from ..kernels.arrays import Array
from ..kernels.updates import MARKED


class Marks:
    """A mark too many costs only time, so none is ever taken back."""

    FEWEST = 1 << 16  # In a smaller table, marking would take longer than the update.

    def __init__(self, count: int) -> None:
        self.bytes = np.zeros(-(-count // MARKED), np.uint8)

    def add_span(self, start: int, length: int) -> None:
        self.bytes[start // MARKED : -(-(start + length) // MARKED)] = 1

    def add_runs(self, starts: Array, length: int) -> None:
        cells = np.add.outer(starts, [*range(0, length, MARKED), length - 1])
        self.bytes[cells // MARKED] = 1

    def add_all(self) -> None:
        self.bytes.fill(1)
