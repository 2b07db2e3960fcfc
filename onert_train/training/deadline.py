"""`Deadline`: the moment by which a run with `--time-budget` should end."""

import math
from time import perf_counter


class Deadline:
    """The moment that is `seconds` from now. With None, it never comes."""

    def __init__(self, seconds: float | None) -> None:
        self._end = perf_counter() + (math.inf if seconds is None else seconds)

    @property
    def seconds_left(self) -> float:
        return self._end - perf_counter()

    def halve(self) -> "Deadline":
        """Return the moment at which half of the time that is left has passed."""
        return Deadline(self.seconds_left / 2)
