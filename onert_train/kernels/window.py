"""The geometry that convolutions and pools share."""

from functools import lru_cache
from typing import NamedTuple

from .arrays import Shape

Cells = tuple[slice, slice, slice]


class Window(NamedTuple):
    """Output row `r` reads input rows `r * stride_h - top + i * dilation_h`; columns alike.

    Cells outside the image are padding. The output's size says how far it reaches below and right.
    """

    height: int
    width: int
    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1
    top: int = 0
    left: int = 0


POINTWISE = Window(1, 1)


class Tap(NamedTuple):
    """One window position, with the input cells that it reads for the output cells."""

    i: int
    j: int
    source: Cells
    target: Cells


def _overlap(offset: int, stride: int, inputs: int, outputs: int) -> tuple[slice, slice] | None:
    first = max(0, -(offset // stride))
    stop = min(outputs, (inputs - 1 - offset) // stride + 1)
    if first >= stop:
        return None
    source = slice(first * stride + offset, (stop - 1) * stride + offset + 1, stride)
    return source, slice(first, stop)


@lru_cache(maxsize=1024)
def taps(window: Window, image: Shape, output: Shape) -> tuple[Tap, ...]:
    """The window's positions that touch an image of H x W, in row-major order."""
    rows = [
        (i, _overlap(i * window.dilation_h - window.top, window.stride_h, image[0], output[0]))
        for i in range(window.height)
    ]
    columns = [
        (j, _overlap(j * window.dilation_w - window.left, window.stride_w, image[1], output[1]))
        for j in range(window.width)
    ]
    every = slice(None)
    return tuple(
        Tap(i, j, (every, row[0], column[0]), (every, row[1], column[1]))
        for i, row in rows
        if row
        for j, column in columns
        if column
    )
