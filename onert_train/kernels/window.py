"""Sliding-window geometry, shared by convolution and pooling."""

from functools import lru_cache
from typing import NamedTuple

from .arrays import Shape

ImageSlices = tuple[slice, slice, slice]  # Along (N, H, W).


class Window(NamedTuple):
    """The size, strides, dilations and padding of a 2-D sliding window.

    Output row `r` reads input rows `r * stride_h - top + i * dilation_h` for `i` below `height`,
    and likewise for columns. Pixels outside the image are padding. The padding at the bottom and
    on the right follows from the output's size.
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
    """One position (i, j) of a window: through it, the pixels `output` read the pixels `input`."""

    i: int
    j: int
    input: ImageSlices
    output: ImageSlices


def _overlap(
    offset: int, stride: int, input_size: int, output_size: int
) -> tuple[slice, slice] | None:
    """Return the input and output slices of one axis where output `p` reads `p * stride + offset`.

    Positions that read padding are left out. The result is None if all of them do.
    """
    first = max(0, -(offset // stride))
    stop = min(output_size, (input_size - 1 - offset) // stride + 1)
    if first >= stop:
        return None
    inputs = slice(first * stride + offset, (stop - 1) * stride + offset + 1, stride)
    return inputs, slice(first, stop)


@lru_cache(maxsize=1024)
def taps(window: Window, input_size: Shape, output_size: Shape) -> tuple[Tap, ...]:
    """Return, in row-major order, the window's positions that read more than padding.

    Both sizes are (height, width).
    """
    all_images = slice(None)
    result = []
    for i in range(window.height):
        row_offset = i * window.dilation_h - window.top
        rows = _overlap(row_offset, window.stride_h, input_size[0], output_size[0])
        if rows is None:
            continue
        for j in range(window.width):
            column_offset = j * window.dilation_w - window.left
            columns = _overlap(column_offset, window.stride_w, input_size[1], output_size[1])
            if columns is not None:
                inputs = (all_images, rows[0], columns[0])
                outputs = (all_images, rows[1], columns[1])
                result.append(Tap(i, j, inputs, outputs))
    return tuple(result)
