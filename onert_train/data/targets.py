"""Fits columns to a model's outputs. Class labels stay indices; other targets are floats."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..graph.ops.base import replaced
from ..kernels.arrays import Array, Shape
from .columns import Column, Demand, of_numbers, whole
from .inputs import ArrayFeed, decoding, require_shape
from .ports import Port, squeezed


class Classes(NamedTuple):
    """Where the classes lie in a sample: it reads as (positions, size, inner)."""

    size: int
    inner: int = 1

    def view(self, samples: Array) -> Array:
        """Class indices keep the class axis at length 1."""
        size = 1 if samples.dtype.kind == "i" else self.size
        return samples.reshape(len(samples), -1, size, self.inner)


def last_axis(shape: Shape) -> Classes:
    """A vector's classes are its one long axis, even as [C,1,1]."""
    long = squeezed(shape)
    return Classes(
        long[0] if len(long) == 1 and shape[0] > 1 and len(shape) != 2 else math.prod(shape[-1:])
    )


def classes_for_labels(shape: Shape, labels: Shape, known: Classes | None) -> Classes | None:
    """The axis that class indices of that shape lack, if they are class indices at all."""
    if squeezed(labels) == squeezed(shape):
        return None
    if known:
        return known if math.prod(labels) * known.size == math.prod(shape) else None
    for axis in reversed(range(len(shape))):
        if squeezed(replaced(shape, axis)) == squeezed(labels):
            return Classes(shape[axis], math.prod(shape[axis + 1 :]))
    return None


class LabelFeed(ArrayFeed):
    def __init__(self, column: Column, classes: Classes) -> None:
        super().__init__(column, column.shape[1:], np.int64)
        self.classes = classes


@dataclass(frozen=True)
class Form:
    """What the values of dense targets look like."""

    is_unit: bool  # All within 0..1.
    is_binary: bool
    sums_to_one: bool  # Over the classes, at each position.

    @property
    def is_one_hot(self) -> bool:
        return self.is_binary and self.sums_to_one


def describe_values(column: Column, classes: Classes, exempt: int | None = None) -> Form:
    is_unit = is_binary = True
    sums_to_one = classes.size > 1
    for _, chunk in column.chunks():
        if exempt not in (None, 0, 1):
            chunk = np.where(chunk == exempt, 0, chunk)
        is_unit = is_unit and bool(chunk.min() >= 0 and chunk.max() <= 1)
        is_binary = is_unit and is_binary and bool(((chunk == 0) | (chunk == 1)).all())
        totals = classes.view(chunk.astype(np.float32, copy=False)).sum(axis=2)
        sums_to_one = is_unit and sums_to_one and bool((np.abs(totals - 1) < 0.01).all())
        if not is_unit:
            break
    return Form(is_unit, is_binary, sums_to_one)


def target_feed(
    column: Column, port: Port, known: Classes | None, exempt: int | None = None
) -> ArrayFeed:
    """`known` is the class axis, if the model or earlier data has shown it."""
    column = of_numbers(column)
    if column.shape and (classes := classes_for_labels(port.sample_shape, column.shape[1:], known)):
        hint = (
            " (labels that count from 1 need 1 taken off; see also --num-classes, --ignore-label)"
        )
        what = f"the class labels of '{port.name}'"
        demand = whole(0, classes.size - 1, what, hint=hint, exempt=exempt)
        return LabelFeed(column.checked(demand), classes)
    require_shape(column, port, "output")
    # Zeros and ones are labels; anything else in the output's own type is already quantized.
    is_own_type = port.tensor.quantization and column.dtype == port.tensor.dtype
    is_coded = is_own_type and not describe_values(column, Classes(1), exempt).is_binary
    return ArrayFeed(column, port.sample_shape, scaling=decoding(port) if is_coded else None)


def of_probabilities(feed: ArrayFeed, most: float, loss: str, exempt: int | None) -> ArrayFeed:
    """A loss on probabilities has no minimum where targets lie below 0 or above `most`."""
    if isinstance(feed, LabelFeed) or feed.scaling:
        return feed
    demand = Demand(
        lambda chunk: ((chunk < 0) | (chunk > most)) & (exempt is None or chunk != exempt),
        f"but the loss {loss} needs targets from 0 to 1. Scale them, leave a void label out with "
        "--ignore-label, or use --loss mse",
    )
    return ArrayFeed(feed.column.checked(demand), feed.shape)
