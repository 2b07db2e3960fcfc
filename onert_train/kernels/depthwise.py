"""Depthwise convolution of (N, H, W, C) with one filter (KH, KW, C) per channel."""

import numpy as np

from .arrays import Array, scratch
from .finish import Finish, bias_gradient, finish
from .patches import sliding_view
from .window import Window, taps


def _whole_rows(windows: Array) -> Array:
    """(N, OH, KH, KW, OW * C) at stride 1: long inner loops make `einsum` about twice as fast."""
    count, rows, columns, height, width, channels = windows.shape
    moved = windows.transpose(0, 1, 3, 4, 2, 5)
    return moved.reshape(count, rows, height, width, columns * channels)


def depthwise(x: Array, w: Array, y: Array, window: Window, how: Finish) -> None:
    windows = sliding_view(x, window, y.shape[1:3])
    sums = y if how.addend is None else scratch("product", y.shape, y.dtype)
    if window.stride_w == 1:
        repeated = scratch("filter", (*w.shape[:2], *y.shape[2:]), w.dtype)
        repeated[...] = w[:, :, None]
        rows = sums.reshape(*y.shape[:2], -1)
        np.einsum(
            "nhijr,ijr->nhr", _whole_rows(windows), repeated.reshape(*w.shape[:2], -1), out=rows
        )
    else:
        np.einsum("nhwijc,ijc->nhwc", windows, w, out=sums)
    finish(sums, y, how)


def depthwise_gradients(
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
        _add_weight_gradient(x, dy, dw, window)
    if dx is not None and w is not None:
        _input_gradient(dy, w, dx, window, how)


def _input_gradient(dy: Array, w: Array, dx: Array, window: Window, how: Finish) -> None:
    if window.stride_h == window.stride_w == 1:
        # Output r reads input r - top + i*d, so input p is read by output p + top - i*d: the
        # same convolution with the filter reversed and the padding mirrored.
        mirrored = window._replace(
            top=(window.height - 1) * window.dilation_h - window.top,
            left=(window.width - 1) * window.dilation_w - window.left,
        )
        depthwise(dy, w[::-1, ::-1], dx, mirrored, how)
        return
    dx[...] = 0 if how.addend is None else how.addend.reshape(dx.shape)
    for tap in taps(window, dx.shape[1:3], dy.shape[1:3]):
        cells = dx[tap.source]
        share = scratch("product", cells.shape, dx.dtype)
        cells += np.multiply(dy[tap.target], w[tap.i, tap.j], out=share)
    finish(dx, dx, how._replace(addend=None))


def _add_weight_gradient(x: Array, dy: Array, dw: Array, window: Window) -> None:
    windows = sliding_view(x, window, dy.shape[1:3])
    if window.stride_w == 1:
        by_column = np.einsum("nhijr,nhr->ijr", _whole_rows(windows), dy.reshape(*dy.shape[:2], -1))
        dw += by_column.reshape(*dw.shape[:2], *dy.shape[2:]).sum(axis=2)
    else:
        dw += np.einsum("nhwijc,nhwc->ijc", windows, dy)
