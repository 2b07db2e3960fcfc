"""Linear resampling along one axis, for resizing and mirror padding."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from .arrays import Array

_MAX_DENSE_SIZE = 96  # Up to this input length, a matrix product is faster than a scatter.


class AxisMap:
    """A sparse linear map along one axis, from an input of length `size`.

    Output position `p` is the sum over terms `t` of `weights[t, p] * x[indices[t, p]]`. Nearest
    neighbour has one term and no weights, and linear interpolation has two terms.
    """

    def __init__(self, size: int, indices: Array, weights: Array | None = None) -> None:
        self.size = size
        self.indices = np.atleast_2d(indices)
        self.weights = weights

    def apply(self, x: Array, axis: int) -> Array:
        """Return `x` resampled along `axis`."""
        y = self._apply_weights(x.take(self.indices[0], axis), 0, axis)
        for term in range(1, len(self.indices)):
            y += self._apply_weights(x.take(self.indices[term], axis), term, axis)
        return y

    @cached_property
    def _transposed_matrix(self) -> Array:
        return self.apply(np.eye(self.size), axis=1)

    def transpose(self, dy: Array, axis: int) -> Array:
        """Return the transposed map applied to `dy`, which is the input gradient of `apply`."""
        shape = (*dy.shape[:axis], self.size, *dy.shape[axis + 1 :])
        if self.size <= _MAX_DENSE_SIZE:
            columns = dy.reshape(math.prod(shape[:axis]), dy.shape[axis], -1)
            return np.reshape(self._transposed_matrix.astype(dy.dtype) @ columns, shape)
        dx = np.zeros(shape, dy.dtype)
        leading_axes: tuple[Any, ...] = (slice(None),) * axis
        for term, indices in enumerate(self.indices):
            weighted = self._apply_weights(dy, term, axis)
            # Fancy `+=` counts a repeated index once, so add in rounds of distinct indices.
            pending = np.arange(len(indices))
            while len(pending):
                targets, first = np.unique(indices[pending], return_index=True)
                dx[(*leading_axes, targets)] += weighted.take(pending[first], axis)
                pending = np.delete(pending, first)
        return dx

    def _apply_weights(self, array: Array, term: int, axis: int) -> Array:
        """Return `array` times one term's weights along `axis`."""
        if self.weights is None:
            return array
        weights = self.weights[term].astype(array.dtype)
        result: Array = array * weights.reshape(-1, *[1] * (array.ndim - axis - 1))
        return result
