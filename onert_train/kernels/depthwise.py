"""Depthwise convolution of images (N, H, W, C) with filters (KH, KW, C), one per channel.

The epilogue is the element-wise work fused to a kernel's end: bias, residual addend, rounding, and
a clamp such as ReLU or its gradient.
"""

import numpy as np

from .arrays import Array, scratch
from .epilogue import Epilogue, apply_epilogue, bias_gradient
from .im2col import sliding_view
from .window import Window, taps


def _merge_columns_and_channels(patches: Array) -> Array:
    """Return stride-1 patches as a view of (N, OH, KH, KW, OW * C).

    The long inner axis makes `einsum` about twice as fast.
    """
    count, rows, columns, height, width, channels = patches.shape
    moved = patches.transpose(0, 1, 3, 4, 2, 5)
    return moved.reshape(count, rows, height, width, columns * channels)


def depthwise(x: Array, w: Array, y: Array, window: Window, epilogue: Epilogue) -> None:
    """Write the depthwise convolution of `x` with `w`, followed by the epilogue, to `y`."""
    patches = sliding_view(x, window, y.shape[1:3])
    sums = y if epilogue.addend is None else scratch("product", y.shape, y.dtype)
    if window.stride_w == 1:
        tiled_filter = scratch("filter", (*w.shape[:2], *y.shape[2:]), w.dtype)
        tiled_filter[...] = w[:, :, None]
        rows = sums.reshape(*y.shape[:2], -1)
        np.einsum(
            "nhijr,ijr->nhr",
            _merge_columns_and_channels(patches),
            tiled_filter.reshape(*w.shape[:2], -1),
            out=rows,
        )
    else:
        np.einsum("nhwijc,ijc->nhwc", patches, w, out=sums)
    apply_epilogue(sums, y, epilogue)


def depthwise_gradients(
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
        _add_weight_gradient(x, dy, dw, window)
    if dx is not None and w is not None:
        _write_input_gradient(dy, w, dx, window, epilogue)


def _write_input_gradient(
    dy: Array, w: Array, dx: Array, window: Window, epilogue: Epilogue
) -> None:
    if window.stride_h == window.stride_w == 1:
        # Output r reads input r - top + i*d, so input p is read by output p + top - i*d: the
        # same convolution with the filter reversed and the padding mirrored.
        mirrored = window._replace(
            top=(window.height - 1) * window.dilation_h - window.top,
            left=(window.width - 1) * window.dilation_w - window.left,
        )
        depthwise(dy, w[::-1, ::-1], dx, mirrored, epilogue)
        return
    dx[...] = 0 if epilogue.addend is None else epilogue.addend.reshape(dx.shape)
    for tap in taps(window, dx.shape[1:3], dy.shape[1:3]):
        dx_pixels = dx[tap.input]
        product = scratch("product", dx_pixels.shape, dx.dtype)
        dx_pixels += np.multiply(dy[tap.output], w[tap.i, tap.j], out=product)
    apply_epilogue(dx, dx, epilogue._replace(addend=None))


def _add_weight_gradient(x: Array, dy: Array, dw: Array, window: Window) -> None:
    patches = sliding_view(x, window, dy.shape[1:3])
    if window.stride_w == 1:
        by_column = np.einsum(
            "nhijr,nhr->ijr", _merge_columns_and_channels(patches), dy.reshape(*dy.shape[:2], -1)
        )
        dw += by_column.reshape(*dw.shape[:2], *dy.shape[2:]).sum(axis=2)
    else:
        dw += np.einsum("nhwijc,nhwc->ijc", patches, dy)
