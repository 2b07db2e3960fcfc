"""Activation functions at extreme inputs."""

import math

import numpy as np

from onert_train.kernels.special import logistic, normal_cdf
from tests.support import assert_close


def test_normal_cdf_and_sigmoid_are_accurate_in_the_tails():
    x = np.linspace(-12, 12, 4001, dtype=np.float32)
    assert_close(normal_cdf(x), [(1 + math.erf(v / 2**0.5)) / 2 for v in x.tolist()], 5e-7)
    with np.errstate(over="ignore"):
        assert logistic(np.float32([-1e4, 1e4])).tolist() == [0, 1]
