"""The NumPy kernels of the built-in losses.

Each kernel takes outputs or logits, and targets, of shape (samples, positions, classes, inner).
`positions` and `inner` are the products of the axes before and after the class axis, so
[N,H,W,C] is (N, H*W, C, 1). It returns the unreduced loss, by element, position or sample, and
writes the gradient of that loss's sum into `gradient`, which also serves as scratch space.

The softmax kernels, except Dice, also accept class indices as targets, with a class axis of length
1. They never expand these to one-hot vectors. "Logistic" is TFLite's name for the sigmoid.
"""

from functools import lru_cache

import numpy as np

from ...kernels.arrays import Array
from ...kernels.special import logistic
from .labels import are_indices

_MIN_VECTOR_NORM = 1e-6  # A shorter vector is treated as having no direction.


def softmax_cross_entropy(
    logits: Array, targets: Array, gradient: Array, smoothing: float = 0.0
) -> Array:
    """Return the categorical cross-entropy, -sum(targets * log softmax(logits)).

    Soft targets need not sum to 1, so their sum appears in the gradient.
    Label smoothing: Szegedy et al., 2016, "Rethinking the Inception Architecture for Computer
    Vision".
    """
    shifted = np.subtract(logits, np.maximum.reduce(logits, 2, keepdims=True), out=gradient)
    flat_gradient = gradient.reshape(-1)
    target_sum: Array | float
    if are_indices(targets):
        label_offsets = _compute_label_offsets(logits, targets)
        target_sum = 1
        target_logit = flat_gradient[label_offsets]
    else:
        label_offsets = None
        target_sum = _sum_classes(targets)
        target_logit = _sum_classes(shifted * targets)
    if smoothing:
        mean_logit = shifted.mean(axis=2, keepdims=True)
        target_logit = (1 - smoothing) * target_logit + smoothing * mean_logit
        target_sum = (1 - smoothing) * target_sum + smoothing

    # The gradient is softmax * target_sum, minus the smoothed targets.
    exp_sum = _sum_classes(np.exp(shifted, out=gradient))
    gradient *= target_sum / exp_sum
    if label_offsets is None:
        gradient -= targets * (1 - smoothing) if smoothing else targets
    else:
        flat_gradient[label_offsets] -= 1 - smoothing
    if smoothing:
        gradient -= smoothing / logits.shape[2]
    losses: Array = target_sum * np.log(exp_sum) - target_logit
    return losses


def logistic_cross_entropy(
    logits: Array, targets: Array, gradient: Array, smoothing: float = 0.0
) -> Array:
    """Return the binary cross-entropy of sigmoid(logits), in a form that cannot overflow."""
    if smoothing:
        targets = targets * (1 - smoothing) + smoothing / 2
    np.subtract(logistic(logits), targets, out=gradient)
    losses: Array = np.maximum(logits, 0) - logits * targets + np.log1p(np.exp(-np.abs(logits)))
    return losses


def softmax_kl_divergence(logits: Array, targets: Array, gradient: Array) -> Array:
    """Return KL(targets || softmax(logits)): the cross-entropy minus the targets' entropy."""
    losses = softmax_cross_entropy(logits, targets, gradient)
    return losses if are_indices(targets) else losses + _sum_classes(_x_log_x(targets))


def logistic_kl_divergence(logits: Array, targets: Array, gradient: Array) -> Array:
    """Return KL(targets || sigmoid(logits)), with each element as a Bernoulli distribution."""
    losses: Array = (
        logistic_cross_entropy(logits, targets, gradient)
        + _x_log_x(targets)
        + _x_log_x(1 - targets)
    )
    return losses


def softmax_focal(logits: Array, targets: Array, gradient: Array) -> Array:
    """Return the focal loss with gamma = 2: -sum(targets * (1 - p)^2 * log p), for a softmax p.

    Lin et al., 2017, "Focal Loss for Dense Object Detection".
    """
    flat_gradient = _log_softmax(logits, out=gradient).reshape(-1)
    target_weight: Array | int
    if are_indices(targets):
        label_offsets = _compute_label_offsets(logits, targets)
        log_p = flat_gradient[label_offsets]
        target_weight = 1
    else:
        label_offsets = None
        log_p = gradient
        target_weight = targets
    one_minus_p = -np.expm1(log_p)
    losses = -_sum_classes(target_weight * one_minus_p * one_minus_p * log_p)

    # With `slope` as the loss's derivative by -log p, the gradient is p * sum(slope) - slope.
    slope = target_weight * one_minus_p * (one_minus_p - 2 * np.exp(log_p) * log_p)
    np.multiply(np.exp(gradient, out=gradient), _sum_classes(slope), out=gradient)
    if label_offsets is None:
        gradient -= slope
    else:
        flat_gradient[label_offsets] -= slope
    return losses


def logistic_focal(logits: Array, targets: Array, gradient: Array) -> Array:
    """Return the binary focal loss: the cross-entropy times (1 - the target's probability)^2."""
    cross_entropy = logistic_cross_entropy(logits, targets, gradient)
    p = logistic(logits)
    one_minus_p = logistic(-logits)
    p_wrong = targets * one_minus_p + (1 - targets) * p
    gradient[...] = p_wrong * (
        p_wrong * gradient - 2 * (2 * targets - 1) * p * one_minus_p * cross_entropy
    )
    losses: Array = p_wrong * p_wrong * cross_entropy
    return losses


def softmax_dice(
    logits: Array, targets: Array, gradient: Array, mask: Array | None = None
) -> Array:
    """Return each class's Dice loss, so that a small class weighs as much as the background."""
    probabilities = np.exp(_log_softmax(logits, out=gradient), out=gradient)
    losses, slope = _soft_dice(probabilities, targets, mask, axes=(1, 3))
    gradient *= slope - _sum_classes(slope * probabilities)  # Backpropagate through the softmax.
    return losses


def logistic_dice(
    logits: Array, targets: Array, gradient: Array, mask: Array | None = None
) -> Array:
    """Return each sample's Dice loss, over all of its elements."""
    probabilities = logistic(logits)
    losses, slope = _soft_dice(probabilities, targets, mask, axes=(1, 2, 3))
    np.multiply(slope, probabilities * logistic(-logits), out=gradient)
    return losses


def _soft_dice(
    probabilities: Array, targets: Array, mask: Array | None, axes: tuple[int, ...]
) -> tuple[Array, Array]:
    """Return the Dice loss 1 - (2 sum(p t) + 1) / (sum(p) + sum(t) + 1), and its derivative by p.

    Milletari et al., 2016, "V-Net: Fully Convolutional Neural Networks for Volumetric Medical Image
    Segmentation". This variant has no squares in the denominator.
    """
    weight = 1 if mask is None else mask
    denominator = ((probabilities + targets) * weight).sum(axis=axes, keepdims=True) + 1
    intersection = (probabilities * targets * weight).sum(axis=axes, keepdims=True)
    dice = (2 * intersection + 1) / denominator
    return 1 - dice, (dice - 2 * targets) / denominator * weight


def squared_error(outputs: Array, targets: Array, gradient: Array) -> Array:
    error: Array = outputs - targets
    np.multiply(error, 2, out=gradient)
    return np.square(error, out=error)


def absolute_error(outputs: Array, targets: Array, gradient: Array) -> Array:
    error = np.subtract(outputs, targets, out=gradient)
    losses: Array = np.abs(error)
    np.sign(error, out=gradient)
    return losses


def huber(outputs: Array, targets: Array, gradient: Array) -> Array:
    """Return the Huber loss with delta = 1: quadratic for errors up to 1, and linear beyond.

    Huber, 1964, "Robust Estimation of a Location Parameter".
    """
    clipped_error = np.clip(outputs - targets, -1, 1, out=gradient)
    losses: Array = clipped_error * (outputs - targets - 0.5 * clipped_error)
    return losses


def cosine_distance(outputs: Array, targets: Array, gradient: Array) -> Array:
    """Return 1 minus the cosine similarity of the vectors along the class axis."""
    norm = np.sqrt(_sum_classes(outputs * outputs))
    clamped_norm = np.maximum(norm, _MIN_VECTOR_NORM)
    unit_outputs = outputs / clamped_norm
    unit_targets = targets / np.maximum(np.sqrt(_sum_classes(targets * targets)), _MIN_VECTOR_NORM)
    cosine = _sum_classes(unit_outputs * unit_targets)
    is_unclamped = norm > _MIN_VECTOR_NORM  # A clamped norm is a constant, with no gradient.
    np.divide(unit_outputs * (cosine * is_unclamped) - unit_targets, clamped_norm, out=gradient)
    return 1 - cosine


def _sum_classes(array: Array) -> Array:
    total: Array = np.add.reduce(array, 2, keepdims=True)
    return total


def _log_softmax(logits: Array, out: Array) -> Array:
    np.subtract(logits, np.maximum.reduce(logits, 2, keepdims=True), out=out)
    out -= np.log(_sum_classes(np.exp(out)))
    return out


def _x_log_x(x: Array) -> Array:
    """Return x * log(x), which is 0 at x = 0."""
    result: Array = x * np.log(np.where(x > 0, x, 1))
    return result


def _compute_label_offsets(logits: Array, labels: Array) -> Array:
    """Return the index of each label's logit in the flattened logits."""
    class_stride = logits.shape[3]
    class_offsets = labels if class_stride == 1 else labels * class_stride
    offsets: Array = _compute_first_class_offsets(*logits.shape) + class_offsets
    return offsets


@lru_cache(8)
def _compute_first_class_offsets(samples: int, positions: int, classes: int, inner: int) -> Array:
    """Return the flat index of class 0 at each position, for logits of this shape."""
    starts = classes * inner * np.arange(samples * positions).reshape(samples, positions, 1, 1)
    offsets: Array = starts + np.arange(inner)
    return offsets
