"""Copies and arithmetic between arrays of one rank that broadcast, table rows, and rounding."""

from collections.abc import Callable

import numpy as np

from .arrays import Array


def copy(x: Array, out: Array) -> None:
    out[...] = x


Arithmetic = Callable[[Array, Array, Array], object]  # The third is the result.
add: Arithmetic = np.add
subtract: Arithmetic = np.subtract
multiply: Arithmetic = np.multiply


def add_rows(y: Array, picks: Array, table: Array) -> None:
    """`table[picks] += y`, where a row may be picked twice."""
    width = table.shape[1]  # `add.at` is only fast with flat indices.
    cells = np.add.outer(picks * width, np.arange(width))
    np.add.at(table.reshape(-1), cells.reshape(-1), y.reshape(-1))


def round_channels(x: Array, y: Array, step: Array, least: Array, most: Array) -> None:
    """Each channel of (outer, channels, inner) to from `least` to `most` whole steps."""
    np.rint(np.divide(x, step[:, None], out=y), out=y)
    y.clip(least[:, None], most[:, None], out=y)
    y *= step[:, None]
