"""Max pooling with ties."""

import numpy as np

from onert_train.kernels.backend import load_backend
from onert_train.kernels.epilogue import NO_EPILOGUE
from onert_train.kernels.window import Window


def test_the_first_of_equal_maxima_gets_the_gradient(backend):
    x, dx = np.ones((1, 2, 3, 1), np.float32), np.empty((1, 2, 3, 1), np.float32)
    y, dy = np.ones((1, 1, 2, 1), np.float32), np.float32([2, 5]).reshape(1, 1, 2, 1)
    load_backend(backend).max_pool_gradient(x, y, dy, dx, Window(2, 2), NO_EPILOGUE)
    assert dx.ravel().tolist() == [2, 5, 0, 0, 0, 0]
