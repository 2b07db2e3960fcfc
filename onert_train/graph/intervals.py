"""Interval arithmetic: the values that an operator can give for inputs within known intervals."""

import math
from collections.abc import Callable
from itertools import product

Interval = tuple[float, float]
"""The lowest and the highest value."""

IntervalRule = Callable[..., Interval]
"""A function from the interval of each of an operator's inputs to that of its output."""

UNBOUNDED = (-math.inf, math.inf)


def keep_interval(data: Interval, *_: Interval) -> Interval:
    """Return the first input's interval, as for an operator that selects or averages its values."""
    return data


def make_monotonic_rule(function: Callable[..., float]) -> IntervalRule:
    """Return the rule for an element-wise function that is monotonic in each argument."""

    def find_interval(*inputs: Interval) -> Interval:
        corners = [function(*arguments) for arguments in product(*inputs)]
        if any(map(math.isnan, corners)):
            return UNBOUNDED
        return min(corners), max(corners)

    return find_interval


def divide_intervals(dividend: Interval, divisor: Interval) -> Interval:
    if divisor[0] <= 0 <= divisor[1]:
        return UNBOUNDED
    return make_monotonic_rule(lambda a, b: a / b)(dividend, divisor)
