"""The arithmetic of the built-in losses.

Each takes predictions and targets as (samples, positions, classes, inner), writes the gradient of
its values' sum into `g`, and returns the values: per element, position or sample. Those over a
softmax also take class indices, with the class axis at length 1, and never make one-hot rows.
"""

from functools import lru_cache

import numpy as np

from ..kernels.arrays import Array
from ..kernels.special import logistic
from .labels import are_indices

_SHORTEST = 1e-6  # A vector shorter than this has no direction.


def _sum_classes(array: Array) -> Array:
    total: Array = np.add.reduce(array, 2, keepdims=True)
    return total


def _cells(z: Array, labels: Array) -> Array:
    """Where each label's element lies in the flat array."""
    cells: Array = _first_cells(*z.shape) + (labels if z.shape[3] == 1 else labels * z.shape[3])
    return cells


@lru_cache(8)
def _first_cells(samples: int, positions: int, size: int, inner: int) -> Array:
    starts = size * inner * np.arange(samples * positions).reshape(samples, positions, 1, 1)
    cells: Array = starts + np.arange(inner)
    return cells


def softmax_cross_entropy(z: Array, t: Array, g: Array, smoothing: float = 0.0) -> Array:
    """-sum(t * log softmax(z)). The gradient has sum(t) in it, since a row need not sum to 1."""
    shifted, flat = np.subtract(z, np.maximum.reduce(z, 2, keepdims=True), out=g), g.reshape(-1)
    cells = _cells(z, t) if are_indices(t) else None
    mass: Array | float = _sum_classes(t) if cells is None else 1
    right = _sum_classes(shifted * t) if cells is None else flat[cells]
    if smoothing:
        right = (1 - smoothing) * right + smoothing * shifted.mean(axis=2, keepdims=True)
        mass = (1 - smoothing) * mass + smoothing
    total = _sum_classes(np.exp(shifted, out=g))
    g *= mass / total
    if cells is None:
        g -= t * (1 - smoothing) if smoothing else t
    else:
        flat[cells] -= 1 - smoothing
    if smoothing:
        g -= smoothing / z.shape[2]
    values: Array = mass * np.log(total) - right
    return values


def logistic_cross_entropy(z: Array, t: Array, g: Array, smoothing: float = 0.0) -> Array:
    if smoothing:
        t = t * (1 - smoothing) + smoothing / 2
    np.subtract(logistic(z), t, out=g)
    values: Array = np.maximum(z, 0) - z * t + np.log1p(np.exp(-np.abs(z)))
    return values


def _x_log_x(x: Array) -> Array:
    result: Array = x * np.log(np.where(x > 0, x, 1))
    return result


def softmax_divergence(z: Array, t: Array, g: Array) -> Array:
    values = softmax_cross_entropy(z, t, g)
    return values if are_indices(t) else values + _sum_classes(_x_log_x(t))


def logistic_divergence(z: Array, t: Array, g: Array) -> Array:
    values: Array = logistic_cross_entropy(z, t, g) + _x_log_x(t) + _x_log_x(1 - t)
    return values


def _log_softmax(z: Array, out: Array) -> Array:
    np.subtract(z, np.maximum.reduce(z, 2, keepdims=True), out=out)
    out -= np.log(_sum_classes(np.exp(out)))
    return out


def softmax_focal(z: Array, t: Array, g: Array) -> Array:
    """-sum(t * (1 - p)^2 * log p). With `pull` as its slope by -log p, g = p * sum(pull) - pull."""
    cells, flat = _cells(z, t) if are_indices(t) else None, _log_softmax(z, g).reshape(-1)
    log_p, share = (g, t) if cells is None else (flat[cells], 1)
    miss = -np.expm1(log_p)
    values = -_sum_classes(share * miss * miss * log_p)
    pull = share * miss * (miss - 2 * np.exp(log_p) * log_p)
    np.multiply(np.exp(g, out=g), _sum_classes(pull), out=g)
    if cells is None:
        g -= pull
    else:
        flat[cells] -= pull
    return values


def logistic_focal(z: Array, t: Array, g: Array) -> Array:
    """(1 - p_t)^2 times the cross-entropy, where p_t is the probability of the target."""
    entropy, p, q = logistic_cross_entropy(z, t, g), logistic(z), logistic(-z)
    miss = t * q + (1 - t) * p
    g[...] = miss * (miss * g - 2 * (2 * t - 1) * p * q * entropy)
    values: Array = miss * miss * entropy
    return values


def _dice(p: Array, t: Array, counted: Array | None, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """1 - (2 sum(p t) + 1) / (sum(p) + sum(t) + 1), and its slope by p."""
    share = 1 if counted is None else counted
    total = ((p + t) * share).sum(axis=axes, keepdims=True) + 1
    overlap = (2 * (p * t * share).sum(axis=axes, keepdims=True) + 1) / total
    return 1 - overlap, (overlap - 2 * t) / total * share


def softmax_dice(z: Array, t: Array, g: Array, counted: Array | None = None) -> Array:
    """Per class, so that a small one weighs as much as the background."""
    p = np.exp(_log_softmax(z, g), out=g)
    values, slope = _dice(p, t, counted, (1, 3))
    p *= slope - _sum_classes(slope * p)
    return values


def logistic_dice(z: Array, t: Array, g: Array, counted: Array | None = None) -> Array:
    p = logistic(z)
    values, slope = _dice(p, t, counted, (1, 2, 3))
    np.multiply(slope, p * logistic(-z), out=g)
    return values


def squared_error(y: Array, t: Array, g: Array) -> Array:
    error: Array = y - t
    np.multiply(error, 2, out=g)
    return np.square(error, out=error)


def absolute_error(y: Array, t: Array, g: Array) -> Array:
    values: Array = np.abs(np.subtract(y, t, out=g))
    np.sign(g, out=g)
    return values


def huber(y: Array, t: Array, g: Array) -> Array:
    slope = np.clip(y - t, -1, 1, out=g)
    values: Array = slope * (y - t - 0.5 * slope)
    return values


def cosine_distance(y: Array, t: Array, g: Array) -> Array:
    length = np.sqrt(_sum_classes(y * y))
    floor = np.maximum(length, _SHORTEST)
    unit, aim = y / floor, t / np.maximum(np.sqrt(_sum_classes(t * t)), _SHORTEST)
    cosine = _sum_classes(unit * aim)
    np.divide(unit * (cosine * (length > _SHORTEST)) - aim, floor, out=g)
    return 1 - cosine
