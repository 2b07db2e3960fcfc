"""Weighted picks along one axis, for resizing and mirrored padding."""

from typing import Any

import numpy as np

from .arrays import Array


class AxisMap:
    """Output position `p` is the sum over terms of `weights[term, p] * x[indices[term, p]]`."""

    def __init__(self, size: int, indices: Array, weights: Array | None = None) -> None:
        self.size = size
        self.indices = np.atleast_2d(indices)
        self.weights = weights

    def apply(self, x: Array, axis: int) -> Array:
        terms = (
            self._weigh(x.take(picks, axis), term, axis) for term, picks in enumerate(self.indices)
        )
        total = next(terms)
        for term in terms:
            total += term
        return total

    def transpose(self, dy: Array, axis: int) -> Array:
        """The gradient of `apply`."""
        dx = np.zeros((*dy.shape[:axis], self.size, *dy.shape[axis + 1 :]), dy.dtype)
        before: tuple[Any, ...] = (slice(None),) * axis
        for term, picks in enumerate(self.indices):
            weighted = self._weigh(dy, term, axis)
            # Fancy `+=` counts a repeated index once, so add in rounds of distinct indices.
            waiting = np.arange(len(picks))
            while len(waiting):
                targets, first = np.unique(picks[waiting], return_index=True)
                dx[(*before, targets)] += weighted.take(waiting[first], axis)
                waiting = np.delete(waiting, first)
        return dx

    def _weigh(self, array: Array, term: int, axis: int) -> Array:
        if self.weights is None:
            return array
        weights = self.weights[term].astype(array.dtype)
        result: Array = array * weights.reshape(-1, *[1] * (array.ndim - axis - 1))
        return result
