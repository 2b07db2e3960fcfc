"""im2col and col2im: from images (N, H, W, C) to their patches (N, OH, OW, KH, KW, C) and back."""

import numpy as np

from .arrays import Array, Shape, scratch
from .window import Window, taps


def sliding_view(x: Array, window: Window, output_size: Shape) -> Array:
    """Return the patches of the contiguous `x` as a strided view, for an output of (OH, OW).

    If any window reaches into the padding, the view is of a zero-padded copy in scratch memory.
    """
    count, height, width, channels = x.shape
    rows = (output_size[0] - 1) * window.stride_h + (window.height - 1) * window.dilation_h + 1
    columns = (output_size[1] - 1) * window.stride_w + (window.width - 1) * window.dilation_w + 1
    top, left = window.top, window.left
    if top > 0 or left > 0 or rows - top > height or columns - left > width:
        x = _zero_pad(x, top, left, rows, columns)
        top = left = 0
    # The strides come from the shape, because `x.strides` is arbitrary on axes of length 1.
    pixel_bytes = channels * x.itemsize
    row_bytes = x.shape[2] * pixel_bytes
    return np.ndarray(
        (count, *output_size, window.height, window.width, channels),
        x.dtype,
        x,
        offset=-top * row_bytes - left * pixel_bytes,  # Negative padding crops.
        strides=(
            x.shape[1] * row_bytes,
            row_bytes * window.stride_h,
            pixel_bytes * window.stride_w,
            row_bytes * window.dilation_h,
            pixel_bytes * window.dilation_w,
            x.itemsize,
        ),
    )


def _zero_pad(x: Array, top: int, left: int, rows: int, columns: int) -> Array:
    """Return images of `rows` x `columns` with `x` at (`top`, `left`), and zeros around it."""
    count, height, width, channels = x.shape
    padded = scratch("padded", (count, rows, columns, channels), x.dtype)
    overlaps = taps(Window(1, 1, top=top, left=left), (height, width), (rows, columns))
    if not overlaps:
        padded.fill(0)
        return padded
    (overlap,) = overlaps
    _, inner_rows, inner_columns = overlap.output
    padded[:, : inner_rows.start] = padded[:, inner_rows.stop :] = 0
    padded[:, :, : inner_columns.start] = padded[:, :, inner_columns.stop :] = 0
    padded[overlap.output] = x[overlap.input]
    return padded


def col2im(patches: Array, x: Array, window: Window) -> None:
    """Add each element of the patches to the element of `x` that it corresponds to."""
    for tap in taps(window, x.shape[1:3], patches.shape[1:3]):
        pixels = x[tap.input]
        pixels += patches[(*tap.output, tap.i, tap.j)]
