"""Checking a column of targets against a model's output, and building the feed for it.

A `Column` holds one target of all samples, and a `Port` describes the model's output. The feed
reads batches from the column for the loss.

Class labels stay integer indices. All other targets are *dense*: floats in the output's shape.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..graph.ops.base import replace_axis
from ..kernels.arrays import Array, Shape
from .arrays.feed import ArrayFeed
from .columns import Column, Constraint, make_integer_constraint, require_numeric
from .inputs import require_shape
from .ports import Port, squeeze_shape
from .scaling import make_dequantizing_scaling


class ClassAxis(NamedTuple):
    """The class axis of an output. A sample can be reshaped to (positions, size, inner).

    For example, [H,W,C] becomes (H*W, C, 1), and [C,H,W] becomes (1, C, H*W).
    """

    size: int  # The number of classes.
    inner: int = 1  # The product of the axes after the class axis.

    def view(self, samples: Array) -> Array:
        """Reshape to (samples, positions, classes, inner). Class indices get a class axis of 1."""
        size = 1 if samples.dtype.kind == "i" else self.size
        return samples.reshape(len(samples), -1, size, self.inner)


def get_default_class_axis(shape: Shape) -> ClassAxis:
    """Return a sample's default class axis: the last, or a vector's only one, as in [C,1,1]."""
    long_axes = squeeze_shape(shape)
    if len(long_axes) == 1 and shape[0] > 1 and len(shape) != 2:
        return ClassAxis(long_axes[0])
    return ClassAxis(math.prod(shape[-1:]))


def find_class_axis(
    output_shape: Shape, label_shape: Shape, known_axis: ClassAxis | None
) -> ClassAxis | None:
    """Return the output's class axis if targets of `label_shape` are class indices, else None.

    Class indices have the shape of the output without its class axis. Both shapes are one sample's.
    """
    if squeeze_shape(label_shape) == squeeze_shape(output_shape):
        return None
    if known_axis:
        fits = math.prod(label_shape) * known_axis.size == math.prod(output_shape)
        return known_axis if fits else None
    for axis in reversed(range(len(output_shape))):
        if squeeze_shape(replace_axis(output_shape, axis)) == squeeze_shape(label_shape):
            return ClassAxis(output_shape[axis], math.prod(output_shape[axis + 1 :]))
    return None


class LabelFeed(ArrayFeed):
    """A feed of class indices."""

    def __init__(self, column: Column, classes: ClassAxis) -> None:
        super().__init__(column, column.shape[1:], np.int64)
        self.classes = classes


@dataclass(frozen=True)
class TargetStatistics:
    """Facts about the values of dense targets, from which a task and a loss are chosen."""

    in_unit_range: bool  # All values are from 0 to 1.
    is_binary: bool  # All values are 0 or 1.
    sums_to_one: bool  # Over the classes, at each position.

    @property
    def is_one_hot(self) -> bool:
        return self.is_binary and self.sums_to_one


def compute_target_statistics(
    column: Column, classes: ClassAxis, ignore_label: int | None = None
) -> TargetStatistics:
    """Scan a column of dense targets. Values equal to `ignore_label` count as 0."""
    is_binary = True
    sums_to_one = classes.size > 1
    for _, chunk in column.chunks():
        if ignore_label not in (None, 0, 1):
            chunk = np.where(chunk == ignore_label, 0, chunk)
        if not (chunk.min() >= 0 and chunk.max() <= 1):
            return TargetStatistics(False, False, False)
        is_binary = is_binary and bool(((chunk == 0) | (chunk == 1)).all())
        totals = classes.view(chunk.astype(np.float32, copy=False)).sum(axis=2)
        sums_to_one = sums_to_one and bool((np.abs(totals - 1) < 0.01).all())
    return TargetStatistics(True, is_binary, sums_to_one)


def make_target_feed(
    column: Column, port: Port, known_axis: ClassAxis | None, ignore_label: int | None = None
) -> ArrayFeed:
    """Check class indices or dense targets against a model's output, and return their feed.

    `known_axis` is the class axis, if the model or earlier data has shown it.
    """
    column = require_numeric(column)
    classes = None
    if column.shape:
        classes = find_class_axis(port.sample_shape, column.shape[1:], known_axis)
    if classes:
        hint = (
            " (labels that count from 1 need 1 taken off; see also --num-classes, --ignore-label)"
        )
        subject = f"the class labels of '{port.name}'"
        constraint = make_integer_constraint(
            0, classes.size - 1, subject, hint=hint, exempt=ignore_label
        )
        return LabelFeed(column.validate(constraint), classes)
    require_shape(column, port, "output")
    # Targets in a quantized output's own type, such as int8, count as quantized values and are
    # dequantized, unless they are all 0 or 1.
    is_quantized = (
        port.tensor.quantization
        and column.dtype == port.tensor.dtype
        and not compute_target_statistics(column, ClassAxis(1), ignore_label).is_binary
    )
    return ArrayFeed(
        column, port.sample_shape, scaling=make_dequantizing_scaling(port) if is_quantized else None
    )


def require_probabilities(
    feed: ArrayFeed, max_value: float, loss: str, ignore_label: int | None
) -> ArrayFeed:
    """Return the feed, after refusing dense targets below 0 or above `max_value`.

    A loss on probabilities has no minimum for such targets.
    """
    if isinstance(feed, LabelFeed) or feed.scaling:
        return feed

    def find_violations(chunk: Array) -> Array:
        violations: Array = (chunk < 0) | (chunk > max_value)
        if ignore_label is not None:
            violations &= chunk != ignore_label
        return violations

    message = (
        f"but the loss {loss} needs targets from 0 to 1. Scale them, leave a void label out with "
        "--ignore-label, or use --loss mse"
    )
    return ArrayFeed(feed.column.validate(Constraint(find_violations, message)), feed.shape)
