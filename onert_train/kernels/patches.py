"""Images (N, H, W, C) to their windows (N, OH, OW, KH, KW, C) and back."""

import numpy as np

from .arrays import Array, Shape, scratch
from .window import Window, taps


def sliding_view(x: Array, window: Window, output: Shape) -> Array:
    """The windows of contiguous `x` as a view, of a zero-padded copy if they leave the image."""
    count, height, width, channels = x.shape
    rows = (output[0] - 1) * window.stride_h + (window.height - 1) * window.dilation_h + 1
    columns = (output[1] - 1) * window.stride_w + (window.width - 1) * window.dilation_w + 1
    top, left = window.top, window.left
    if top > 0 or left > 0 or rows - top > height or columns - left > width:
        padded = scratch("padded", (count, rows, columns, channels), x.dtype)
        overlap = taps(Window(1, 1, top=top, left=left), (height, width), (rows, columns))
        if not overlap:
            padded.fill(0)
        for tap in overlap:
            _, down, across = tap.target
            padded[:, : down.start] = padded[:, down.stop :] = 0
            padded[:, :, : across.start] = padded[:, :, across.stop :] = 0
            padded[tap.target] = x[tap.source]
        x, top, left = padded, 0, 0
    n, h, w, c = (x.itemsize * step for step in _steps(x.shape))
    strides = (h * window.stride_h, w * window.stride_w, h * window.dilation_h)
    return np.ndarray(
        (count, *output, window.height, window.width, channels),
        x.dtype,
        x,
        offset=-top * h - left * w,
        strides=(n, *strides, w * window.dilation_w, c),
    )


def _steps(shape: Shape) -> Shape:
    """Elements between neighbours on each axis; `strides` is arbitrary on axes of length 1."""
    _, height, width, channels = shape
    return height * width * channels, width * channels, channels, 1


def scatter_patches(patches: Array, x: Array, window: Window) -> None:
    """Adds every patch cell to the image cell that it was gathered from."""
    for tap in taps(window, x.shape[1:3], patches.shape[1:3]):
        cells = x[tap.source]
        cells += patches[(*tap.target, tap.i, tap.j)]
