"""Dense convolution of (N, H, W, C) with filters (O, KH, KW, C), as products of patches."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .arrays import Array, as_rows, blocks, scratch
from .backend import Backend
from .window import Window

PATCH_ELEMENTS = 1 << 18
"""Patches are gathered in pieces of about this size, so that they are used while in cache."""

_FEWEST_PIXELS = 256  # Below this, rearranging the filters for each piece would dominate.
_POINTWISE = Window(1, 1)


class _Piece(NamedTuple):
    images: slice
    output: Array
    patches: Array
    window: Window

    @property
    def matrix(self) -> Array:
        return self.patches.reshape(len(self.output), -1)


def piece_pixels(patch_size: int) -> int:
    return max(_FEWEST_PIXELS, PATCH_ELEMENTS // patch_size)


def _pieces(y: Array, w: Array, window: Window) -> Iterator[_Piece]:
    """Cuts the output into whole images, or into equal bands of rows where an image is large."""
    count, height, width, _ = y.shape
    pixels = piece_pixels(w[0].size)
    bands = max(1, round(height * width / pixels))
    for images in blocks(count, max(1, pixels // (height * width))):
        for rows in blocks(height, math.ceil(height / bands)):
            output = y[images, rows]
            patches = scratch("patches", (*output.shape[:3], *w.shape[1:]), y.dtype)
            shifted = window._replace(top=window.top - rows.start * window.stride_h)
            yield _Piece(images, as_rows(output), patches, shifted)


def _is_pointwise(x: Array, y: Array, window: Window) -> bool:
    return window == _POINTWISE and x.shape[:3] == y.shape[:3]


def convolve(
    backend: Backend,
    x: Array,
    w: Array,
    y: Array,
    window: Window,
    bias: Array | None = None,
    low: float = -math.inf,
    high: float = math.inf,
) -> None:
    filters = w.reshape(len(w), -1).T
    if _is_pointwise(x, y, window):
        backend.matmul(as_rows(x), filters, as_rows(y), bias, low, high)
        return
    for piece in _pieces(y, w, window):
        backend.gather_patches(x[piece.images], piece.patches, piece.window)
        backend.matmul(piece.matrix, filters, piece.output, bias, low, high)


def input_gradient(backend: Backend, dy: Array, w: Array, dx: Array, window: Window) -> None:
    filters = w.reshape(len(w), -1)
    if _is_pointwise(dx, dy, window):
        backend.matmul(as_rows(dy), filters, as_rows(dx), None, -math.inf, math.inf)
        return
    dx.fill(0)
    for piece in _pieces(dy, w, window):
        backend.matmul(piece.output, filters, piece.matrix, None, -math.inf, math.inf)
        backend.scatter_patches(piece.patches, dx[piece.images], piece.window)


def weight_gradient(backend: Backend, x: Array, dy: Array, dw: Array, window: Window) -> None:
    """Adds to `dw`."""
    filters = dw.reshape(len(dw), -1)
    if _is_pointwise(x, dy, window):
        backend.matmul_add(as_rows(dy).T, as_rows(x), filters)
        return
    for piece in _pieces(dy, dw, window):
        backend.gather_patches(x[piece.images], piece.patches, piece.window)
        backend.matmul_add(piece.output.T, piece.matrix, filters)
