"""Dense convolution of (N, H, W, C) with filters (O, KH, KW, C), as products of patches.

In C there are several ways to the same result, and here is the one definition of them all.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .arrays import Array, as_rows, blocks, scratch
from .finish import PLAIN, Finish, bias_gradient, finish
from .matmul import matmul
from .patches import scatter_patches, sliding_view
from .window import POINTWISE, Window

PATCH_ELEMENTS = 1 << 18
"""Patches are gathered in pieces of about this size, so that they are used while in cache."""

_FEWEST_PIXELS = 256  # Below this, rearranging the filters for each piece would dominate.
_WIDEST_PANEL = 48


class _Piece(NamedTuple):
    images: slice
    rows: slice
    patches: Array
    window: Window

    @property
    def matrix(self) -> Array:
        return self.patches.reshape(math.prod(self.patches.shape[:3]), -1)

    def of(self, results: Array) -> Array:
        return as_rows(results[self.images, self.rows])

    def gathered(self, x: Array) -> Array:
        self.patches[...] = sliding_view(x[self.images], self.window, self.patches.shape[1:3])
        return self.matrix


def piece_pixels(patch_size: int) -> int:
    return max(_FEWEST_PIXELS, PATCH_ELEMENTS // patch_size)


def _pieces(y: Array, channels: int, window: Window) -> Iterator[_Piece]:
    """Cuts the output into whole images, or into equal bands of rows where an image is large."""
    (count, height, width, _), patch = y.shape, (*window[:2], channels)
    pixels = piece_pixels(math.prod(patch))
    bands = max(1, round(height * width / pixels))
    for images in blocks(count, max(1, pixels // (height * width))):
        for rows in blocks(height, math.ceil(height / bands)):
            patches = scratch("patches", (*y[images, rows].shape[:3], *patch), y.dtype)
            shifted = window._replace(top=window.top - rows.start * window.stride_h)
            yield _Piece(images, rows, patches, shifted)


def _is_pointwise(x: Array, y: Array, window: Window) -> bool:
    return window == POINTWISE and x.shape[:3] == y.shape[:3]


def panel_elements(filters: int, depth: int) -> int:
    """The room that `pack_filters` needs for a matrix of that shape."""
    return depth * (filters + _WIDEST_PANEL)


def pack_filters(w: Array, panels: Array) -> None:
    """Rearranges (O, K) as the products read it. BLAS has no use for that."""


def convolve(
    x: Array, w: Array, y: Array, window: Window, how: Finish, panels: Array | None = None
) -> None:
    """`panels` are the packed filters, if they are at hand."""
    filters = w.reshape(y.shape[3], -1).T
    if _is_pointwise(x, y, window):
        matmul(as_rows(x), filters, as_rows(y), how)
        return
    how = how.viewed(lambda array: array.reshape(y.shape))
    for piece in _pieces(y, x.shape[3], window):
        matmul(piece.gathered(x), filters, piece.of(y), how.viewed(piece.of))


def convolve_codes(
    x: Array,
    step: float,
    w: Array,
    scales: Array,
    y: Array,
    window: Window,
    how: Finish,
    panels: Array,
) -> None:
    """For `x` in whole steps and `w` in whole multiples of `scales / step`, up to 255 of each.

    The `panels` are packed from pairs of the filters' 16-bit codes, and the sums are integers.
    """
    convolve(x, w, y, window, how)


def convolve_gradients(
    x: Array | None,
    w: Array | None,
    dy: Array,
    dx: Array | None,
    dw: Array | None,
    dbias: Array | None,
    window: Window,
    how: Finish,
) -> None:
    """Writes `dx`, finished by `how`, and adds to the others. What is not wanted is None."""
    if dbias is not None:
        bias_gradient(dy, dbias)
    if dw is not None and x is not None:
        _add_weight_gradient(x, dy, dw.reshape(dy.shape[3], -1), window)
    if dx is not None and w is not None:
        _input_gradient(dy, w.reshape(dy.shape[3], -1), dx, window, how)


def _input_gradient(dy: Array, filters: Array, dx: Array, window: Window, how: Finish) -> None:
    if _is_pointwise(dx, dy, window):
        matmul(as_rows(dy), filters, as_rows(dx), how)
        return
    dx[...] = 0 if how.addend is None else how.addend.reshape(dx.shape)
    for piece in _pieces(dy, dx.shape[3], window):
        matmul(piece.of(dy), filters, piece.matrix, PLAIN)
        scatter_patches(piece.patches, dx[piece.images], piece.window)
    finish(dx, dx, how._replace(addend=None))


def _add_weight_gradient(x: Array, dy: Array, total: Array, window: Window) -> None:
    if _is_pointwise(x, dy, window):
        matmul(as_rows(dy).T, as_rows(x), total, Finish(addend=total))
        return
    for piece in _pieces(dy, x.shape[3], window):
        matmul(piece.of(dy).T, piece.gathered(x), total, Finish(addend=total))
