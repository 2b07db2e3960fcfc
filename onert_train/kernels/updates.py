"""Optimizer updates on flat arrays, in Keras's form. Each leaves the gradient zeroed.

`gain` multiplies the gradient (clipping), `keep` the weights (decoupled decay), and `scale`, where
given, each weight's step. `marks` has a byte for every MARKED weights. Where it is 0, gradient and
moments are 0 and nothing decays, so the C loops pass those weights by.
"""

import numpy as np

from .arrays import Array, blocks

MARKED = 64


def sum_squares(g: Array, marks: Array | None, total: Array) -> None:
    total += g @ g


def drain(total: Array, part: Array, marks: Array | None) -> None:
    """Adds `part` to `total` and zeroes it."""
    for block in blocks(len(total)):
        total[block] += part[block]
        part[block] = 0


def sgd(
    w: Array,
    g: Array,
    velocity: Array | None,
    scale: Array | None,
    marks: Array | None,
    rate: float,
    gain: float,
    keep: float,
    momentum: float,
) -> None:
    for block in blocks(len(w)):
        step = g[block]
        step *= rate * gain
        if velocity is not None:
            step += momentum * velocity[block]
            velocity[block] = step
        _descend(w[block], step, None if scale is None else scale[block], keep)


def adam(
    w: Array,
    g: Array,
    m: Array,
    v: Array,
    scale: Array | None,
    marks: Array | None,
    rate: float,
    gain: float,
    keep: float,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """`rate` holds the bias correction, so epsilon is added to the uncorrected root."""
    for block in blocks(len(w)):
        step, mean, square = g[block], m[block], v[block]
        if gain != 1:
            step *= gain
        mean += (1 - beta1) * (step - mean)
        step *= step
        step -= square
        step *= 1 - beta2
        square += step
        np.sqrt(square, out=step)
        step += epsilon
        np.divide(mean, step, out=step)
        step *= rate
        _descend(w[block], step, None if scale is None else scale[block], keep)


def _descend(w: Array, step: Array, scale: Array | None, keep: float) -> None:
    if scale is not None:
        step *= scale
    if keep != 1:
        w *= keep
    w -= step
    step.fill(0)
