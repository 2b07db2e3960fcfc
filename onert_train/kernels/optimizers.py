"""Optimizer steps on flat arrays, with Keras's formulas, and the gradient sums before them.

A step updates the weights `w` from the gradient `g`, and leaves `g` zeroed. Its other arguments:

- `grad_scale` multiplies the gradient, for clipping.
- `decay_factor` multiplies the weights, for decoupled weight decay.
- `step_scale`, if not None, multiplies the step of each weight.
- `active`, if not None, has one byte per `WEIGHTS_PER_FLAG` weights. A 0 promises that their
  gradients and moments are 0 and that they do not decay, so the C kernels skip them.
"""

import numpy as np

from .arrays import Array, blocks

WEIGHTS_PER_FLAG = 64


def sum_squares(g: Array, active: Array | None, total: Array) -> None:
    """Add the squared L2 norm of `g` to `total`, an array of one element."""
    total += g @ g


def accumulate_and_clear(total: Array, partial: Array, active: Array | None) -> None:
    """Add `partial` to `total`, and zero `partial`."""
    for block in blocks(len(total)):
        total[block] += partial[block]
        partial[block] = 0


def sgd(
    w: Array,
    g: Array,
    velocity: Array | None,
    step_scale: Array | None,
    active: Array | None,
    learning_rate: float,
    grad_scale: float,
    decay_factor: float,
    momentum: float,
) -> None:
    """Take one SGD step, with momentum if `velocity` is not None."""
    for block in blocks(len(w)):
        step = g[block]
        step *= learning_rate * grad_scale
        if velocity is not None:
            step += momentum * velocity[block]
            velocity[block] = step
        _apply_step(w[block], step, None if step_scale is None else step_scale[block], decay_factor)


def adam(
    w: Array,
    g: Array,
    m: Array,
    v: Array,
    step_scale: Array | None,
    active: Array | None,
    learning_rate: float,
    grad_scale: float,
    decay_factor: float,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """Take one Adam step (Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization").

    `learning_rate` includes the bias correction, so epsilon is added to the uncorrected `sqrt(v)`.
    """
    for block in blocks(len(w)):
        step = g[block]  # The gradient's memory holds each intermediate value in turn.
        first_moment = m[block]
        second_moment = v[block]
        if grad_scale != 1:
            step *= grad_scale
        first_moment += (1 - beta1) * (step - first_moment)
        step *= step
        step -= second_moment
        step *= 1 - beta2
        second_moment += step
        np.sqrt(second_moment, out=step)
        step += epsilon
        np.divide(first_moment, step, out=step)
        step *= learning_rate
        _apply_step(w[block], step, None if step_scale is None else step_scale[block], decay_factor)


def _apply_step(w: Array, step: Array, step_scale: Array | None, decay_factor: float) -> None:
    """Decay the weights, subtract the step, and zero it."""
    if step_scale is not None:
        step *= step_scale
    if decay_factor != 1:
        w *= decay_factor
    w -= step
    step.fill(0)
