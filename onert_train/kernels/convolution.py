"""Dense convolution of images (N, H, W, C) with filters (O, KH, KW, C), by im2col and matmul.

These functions also define the results of the C backend's other algorithms (Winograd, integer).

The epilogue is the element-wise work fused to a kernel's end: bias, residual addend, rounding, and
a clamp such as ReLU or its gradient.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .arrays import Array, as_rows, blocks, scratch
from .epilogue import NO_EPILOGUE, Epilogue, apply_epilogue, bias_gradient
from .im2col import col2im, sliding_view
from .matmul import matmul
from .window import POINTWISE, Window

_IM2COL_BLOCK_ELEMENTS = 1 << 18  # Small enough that a block is still in cache when it is used.
_MIN_BLOCK_PIXELS = 256  # With fewer, BLAS's repacking of the filters per block would dominate.
_MAX_PANEL_WIDTH = 48  # MAX_PANEL_WIDTH in native/params.h.


class _Block(NamedTuple):
    """Some rows of some output images, with a buffer for their input patches."""

    images: slice
    rows: slice
    patches: Array  # (images, rows, OW, KH, KW, C)
    window: Window  # Shifted so that the block's first row is output row 0.

    @property
    def patch_matrix(self) -> Array:
        """The patch buffer, with one row per output pixel."""
        return self.patches.reshape(math.prod(self.patches.shape[:3]), -1)

    def select(self, output: Array) -> Array:
        """Return this block of an array shaped like the output, with one row per pixel."""
        return as_rows(output[self.images, self.rows])

    def im2col(self, x: Array) -> Array:
        """Fill the patch buffer from the input, and return it as a matrix."""
        self.patches[...] = sliding_view(x[self.images], self.window, self.patches.shape[1:3])
        return self.patch_matrix


def im2col_block_pixels(patch_size: int) -> int:
    """Return about how many output pixels one im2col block holds."""
    return max(_MIN_BLOCK_PIXELS, _IM2COL_BLOCK_ELEMENTS // patch_size)


def _output_blocks(y: Array, channels: int, window: Window) -> Iterator[_Block]:
    """Split the output into groups of whole images, or into equal bands of a large image."""
    count, height, width, _ = y.shape
    patch_shape = (window.height, window.width, channels)
    pixels = im2col_block_pixels(math.prod(patch_shape))
    bands = max(1, round(height * width / pixels))
    for images in blocks(count, max(1, pixels // (height * width))):
        for rows in blocks(height, math.ceil(height / bands)):
            patches = scratch("patches", (*y[images, rows].shape[:3], *patch_shape), y.dtype)
            shifted = window._replace(top=window.top - rows.start * window.stride_h)
            yield _Block(images, rows, patches, shifted)


def _is_pointwise(x: Array, y: Array, window: Window) -> bool:
    """Return whether the convolution is a plain matrix product, which needs no im2col."""
    return window == POINTWISE and x.shape[:3] == y.shape[:3]


def panel_elements(filters: int, depth: int) -> int:
    """Return the floats that `pack_filters` needs for a matrix of (filters, depth)."""
    return depth * (filters + _MAX_PANEL_WIDTH)


def pack_filters(w: Array, panels: Array) -> None:
    """Pack filters (O, K) into the panel layout of the C microkernel. NumPy needs no panels."""


def convolve(
    x: Array, w: Array, y: Array, window: Window, epilogue: Epilogue, panels: Array | None = None
) -> None:
    """Write the convolution of `x` with `w`, followed by the epilogue, to `y`.

    `panels` is `w` after `pack_filters`, if the caller has it. Only the C backend reads it.
    """
    filters = w.reshape(y.shape[3], -1).T
    if _is_pointwise(x, y, window):
        matmul(as_rows(x), filters, as_rows(y), epilogue)
        return
    epilogue = epilogue.map_arrays(lambda array: array.reshape(y.shape))
    for block in _output_blocks(y, x.shape[3], window):
        matmul(block.im2col(x), filters, block.select(y), epilogue.map_arrays(block.select))


def convolve_quantized(
    x: Array,
    step: float,
    w: Array,
    scales: Array,
    y: Array,
    window: Window,
    epilogue: Epilogue,
    panels: Array,
) -> None:
    """Convolve fake-quantized operands, which lets the C backend sum in integers.

    `x` holds whole multiples of `step`, and each filter whole multiples of its `scales / step`,
    both with magnitudes up to 255. `panels` is packed from the filters' quantized values, as pairs
    of int16.
    """
    convolve(x, w, y, window, epilogue)


def convolve_gradients(
    x: Array | None,
    w: Array | None,
    dy: Array,
    dx: Array | None,
    dw: Array | None,
    dbias: Array | None,
    window: Window,
    epilogue: Epilogue,
) -> None:
    """Write `dx`, followed by the epilogue, and add to `dw` and `dbias`.

    A gradient that is None is skipped. `x` is needed only for `dw`, and `w` only for `dx`.
    """
    if dbias is not None:
        bias_gradient(dy, dbias)
    if dw is not None and x is not None:
        _add_weight_gradient(x, dy, dw.reshape(dy.shape[3], -1), window)
    if dx is not None and w is not None:
        _write_input_gradient(dy, w.reshape(dy.shape[3], -1), dx, window, epilogue)


def _write_input_gradient(
    dy: Array, filters: Array, dx: Array, window: Window, epilogue: Epilogue
) -> None:
    if _is_pointwise(dx, dy, window):
        matmul(as_rows(dy), filters, as_rows(dx), epilogue)
        return
    dx[...] = 0 if epilogue.addend is None else epilogue.addend.reshape(dx.shape)
    for block in _output_blocks(dy, dx.shape[3], window):
        matmul(block.select(dy), filters, block.patch_matrix, NO_EPILOGUE)
        col2im(block.patches, dx[block.images], block.window)
    apply_epilogue(dx, dx, epilogue._replace(addend=None))


def _add_weight_gradient(x: Array, dy: Array, dw: Array, window: Window) -> None:
    if _is_pointwise(x, dy, window):
        matmul(as_rows(dy).T, as_rows(x), dw, Epilogue(addend=dw))
        return
    for block in _output_blocks(dy, x.shape[3], window):
        matmul(block.select(dy).T, block.im2col(x), dw, Epilogue(addend=dw))
