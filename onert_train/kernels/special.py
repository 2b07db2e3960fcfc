"""Activations, softmax and cross-entropy, in numerically stable forms."""

import math

import numpy as np

from .arrays import Array, blockwise

_exact_erf = np.vectorize(math.erf, otypes=[np.float64])


def logistic(x: Array) -> Array:
    """Return the sigmoid. It is accurate in both tails: if `exp` overflows, the result is 0."""
    result: Array = 1 / (1 + np.exp(-x))
    return result


def normal_cdf(x: Array) -> Array:
    """Return the CDF of the standard normal distribution.

    Float32 uses Abramowitz and Stegun's formula 26.2.17, whose error is below 7.5e-8.
    """
    if x.dtype == np.float64:
        exact: Array = 0.5 + 0.5 * _exact_erf(x / math.sqrt(2))
        return exact
    t = 1 / (1 + 0.2316419 * np.abs(x))
    series = 0.31938153 + t * (
        -0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))
    )
    result: Array = 0.5 + np.copysign(0.5 - normal_density(x) * t * series, x)
    return result


def normal_density(x: Array) -> Array:
    """Return the density of the standard normal distribution."""
    result: Array = np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return result


def gelu(x: Array, dy: Array | None, out: Array) -> None:
    """Write the exact GELU, `x * cdf(x)`, to `out`; or its input gradient, if `dy` is given."""
    if dy is None:
        blockwise(lambda x: x * normal_cdf(x), out, x)
    else:
        blockwise(lambda x, dy: dy * (normal_cdf(x) + x * normal_density(x)), out, x, dy)


def swish(x: Array, dy: Array | None, out: Array, factor: float, cubic: float) -> None:
    """Write `x * sigmoid(factor * x + cubic * x^3)` to `out`; or, given `dy`, its input gradient.

    This covers SiLU and the sigmoid and tanh approximations of GELU.
    """

    def gate(x: Array) -> Array:
        return logistic(x * (factor + cubic * x * x) if cubic else factor * x)

    def gradient(x: Array, dy: Array) -> Array:
        s = gate(x)
        result: Array = dy * (
            s + x * s * (1 - s) * (factor + 3 * cubic * x * x if cubic else factor)
        )
        return result

    if dy is None:
        blockwise(lambda x: x * gate(x), out, x)
    else:
        blockwise(gradient, out, x, dy)


def sum_last(x: Array) -> Array:
    """Return `x.sum(-1, keepdims=True)` by BLAS, which is much faster on short rows."""
    result: Array = x.reshape(-1, x.shape[-1]) @ np.ones(x.shape[-1], x.dtype)
    return result.reshape(*x.shape[:-1], 1)


def softmax(x: Array, y: Array, beta: float = 1) -> None:
    """Write the softmax of `beta * x` over the last axis to `y`, which may be `x`."""
    if beta != 1:
        x = np.multiply(x, beta, out=y)
    np.subtract(x, x.max(axis=-1, keepdims=True), out=y)
    np.exp(y, out=y)
    y /= sum_last(y)


def softmax_gradient(y: Array, dy: Array, dx: Array, beta: float) -> None:
    """Write the input gradient of `softmax`, from its output `y`, to `dx`."""
    # dy_i/dx_j = beta * y_i * ([i = j] - y_j), so dx = beta * y * (dy - sum(dy * y)).
    np.subtract(dy, np.einsum("...i,...i", dy, y)[..., None], out=dx)
    dx *= y
    if beta != 1:
        dx *= beta


def cross_entropy(
    logits: Array,
    labels: Array | None,
    soft_labels: Array | None,
    sample_weights: Array,
    gradient: Array,
    metrics: Array,
    ignore_index: int | None,
) -> None:
    """Compute softmax cross-entropy, accuracy and the gradient for (samples, positions, classes).

    The targets are class indices in `labels`, or probabilities in `soft_labels`. Positions whose
    class is `ignore_index` count as 0.

    `gradient` gets the gradient of each sample's mean loss, times the sample's weight. With
    `labels`, it may be the same array as `logits`.

    `metrics` (samples, 4) gets the means over positions of (loss, valid, correct, valid), where
    `valid` is 1 unless the position is ignored: a numerator and a denominator for each metric.
    """
    if soft_labels is not None:
        labels = soft_labels.argmax(2)
    assert labels is not None
    _, positions, classes = logits.shape
    valid = np.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    # Flat indices. An ignored label may be out of range, so it points to class 0.
    label_indices = np.arange(0, logits.size, classes).reshape(labels.shape) + labels * valid
    correct = logits.argmax(2) == labels

    shifted = np.subtract(logits, np.maximum.reduce(logits, 2, keepdims=True), out=gradient)
    if soft_labels is None:
        target_logits = shifted.reshape(-1)[label_indices]
    else:
        target_logits = np.einsum("spc,spc->sp", shifted, soft_labels)
    sum_exp = np.add.reduce(np.exp(shifted, out=gradient), 2, keepdims=True)
    gradient /= sum_exp
    log_sum_exp = np.log(sum_exp)

    if soft_labels is None:
        gradient.reshape(-1)[label_indices] -= 1
    else:
        mass = np.add.reduce(soft_labels, 2, keepdims=True)  # It need not be 1.
        log_sum_exp *= mass
        gradient *= mass
        gradient -= soft_labels
    gradient *= (sample_weights.reshape(-1, 1) / positions * valid)[..., None]
    columns = log_sum_exp[..., 0] - target_logits, valid, correct, valid
    metrics.T[...] = np.add.reduce(np.array(columns) * valid, 2) / positions


def log_softmax(x: Array) -> Array:
    """Return the logarithm of the softmax over the last axis."""
    shifted = x - x.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(sum_last(np.exp(shifted)))
    return result
