"""Reduction to a smaller shape: the gradient of broadcasting."""

import math

import numpy as np

from .arrays import Array


def sum_to(x: Array, out: Array) -> None:
    """Sum the contiguous `x` over the axes on which `out`, of the same rank, has length 1."""
    axes = [axis for axis in range(x.ndim) if out.shape[axis] != x.shape[axis]]
    if not axes:
        out[...] = x
    elif x.dtype.kind != "f" or any(n > 1 for n in out.shape[axes[0] : axes[-1]]):
        x.sum(axis=tuple(axes), keepdims=True, out=out)
    else:
        # A sum over adjacent axes is one product with ones, several times faster than `sum`.
        ones = np.ones(x.size // out.size, x.dtype)
        inner = math.prod(x.shape[axes[-1] + 1 :])
        if inner == 1:
            np.matmul(x.reshape(-1, len(ones)), ones, out=out.reshape(-1))
        else:
            np.matmul(ones, x.reshape(-1, len(ones), inner), out=out.reshape(-1, inner))
