"""The NumPy kernels where the operator table's small sizes do not reach."""

import math

import numpy as np
import pytest

from onert_train.kernels.backend import load_backend
from onert_train.kernels.finish import PLAIN
from onert_train.kernels.special import logistic, normal_cdf
from onert_train.kernels.window import Window
from tests.support import assert_close, normal


@pytest.mark.parametrize(("images", "size"), [(1, 70), (9, 12)])
def test_a_convolution_in_pieces_equals_the_plain_sum(backend, images, size):
    kernels, window = load_backend(backend), Window(3, 3, 2, 1, top=1, left=1)
    x, w = normal(images, size, size, 64), normal(5, 3, 3, 64)
    dy = normal(images, size // 2, size, 5)
    padded = np.pad(x.astype(np.float64), ((0, 0), (1, 1), (1, 1), (0, 0)))
    y, dx, dw = np.zeros(dy.shape), np.zeros_like(padded), np.zeros(w.shape)
    for i, j in np.ndindex(3, 3):
        cells = np.s_[:, i : i + size : 2, j : j + size]
        y += padded[cells] @ w[:, i, j].T
        dx[cells] += dy @ w[:, i, j]
        dw[:, i, j] = np.einsum("nhwo,nhwc->oc", dy, padded[cells])

    ours = np.empty_like(dy), np.empty_like(x), np.zeros_like(w)
    kernels.convolve(x, w, ours[0], window, PLAIN, None)
    kernels.convolve_gradients(x, w, dy, *ours[1:], None, window, PLAIN)
    for actual, expected in zip(ours, (y, dx[:, 1:-1, 1:-1], dw), strict=True):
        assert_close(actual, expected)


def test_the_first_of_equal_maxima_gets_the_gradient(backend):
    x, dx = np.ones((1, 2, 3, 1), np.float32), np.empty((1, 2, 3, 1), np.float32)
    y, dy = np.ones((1, 1, 2, 1), np.float32), np.float32([2, 5]).reshape(1, 1, 2, 1)
    load_backend(backend).max_pool_gradient(x, y, dy, dx, Window(2, 2), PLAIN)
    assert dx.ravel().tolist() == [2, 5, 0, 0, 0, 0]


def test_special_functions_hold_in_the_tails():
    x = np.linspace(-12, 12, 4001, dtype=np.float32)
    assert_close(normal_cdf(x), [(1 + math.erf(v / 2**0.5)) / 2 for v in x.tolist()], 5e-7)
    with np.errstate(over="ignore"):
        assert logistic(np.float32([-1e4, 1e4])).tolist() == [0, 1]
