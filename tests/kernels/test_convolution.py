"""Convolution at sizes that need several im2col blocks, which the operator tests do not reach."""

import numpy as np
import pytest

from onert_train.kernels.backend import load_backend
from onert_train.kernels.epilogue import NO_EPILOGUE
from onert_train.kernels.window import Window
from tests.support import assert_close, normal


@pytest.mark.parametrize(("images", "size"), [(1, 70), (9, 12)])
def test_blocked_convolution_equals_the_direct_sum(backend, images, size):
    kernels = load_backend(backend)
    window = Window(3, 3, 2, 1, top=1, left=1)
    x, w = normal(images, size, size, 64), normal(5, 3, 3, 64)
    dy = normal(images, size // 2, size, 5)
    padded = np.pad(x.astype(np.float64), ((0, 0), (1, 1), (1, 1), (0, 0)))
    y, dx, dw = np.zeros(dy.shape), np.zeros_like(padded), np.zeros(w.shape)
    for i, j in np.ndindex(3, 3):
        pixels = np.s_[:, i : i + size : 2, j : j + size]
        y += padded[pixels] @ w[:, i, j].T
        dx[pixels] += dy @ w[:, i, j]
        dw[:, i, j] = np.einsum("nhwo,nhwc->oc", dy, padded[pixels])

    results = np.empty_like(dy), np.empty_like(x), np.zeros_like(w)
    kernels.convolve(x, w, results[0], window, NO_EPILOGUE, None)
    kernels.convolve_gradients(x, w, dy, *results[1:], None, window, NO_EPILOGUE)
    for actual, expected in zip(results, (y, dx[:, 1:-1, 1:-1], dw), strict=True):
        assert_close(actual, expected)
