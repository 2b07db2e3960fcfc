"""Fits columns to a model's outputs. Every form of target reaches the loss as dense floats."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..graph.ops.base import replaced
from ..kernels.arrays import Array, Shape
from .columns import ArrayColumn, Column, first_row, require_numbers, require_whole
from .dataset import Augmentation, Feed
from .images import FolderNames
from .inputs import ArrayFeed, decoding, require_shape
from .ports import Port, squeezed


class Classes(NamedTuple):
    """Where the classes lie in a sample: it reads as (positions, size, inner)."""

    size: int
    inner: int = 1

    def view(self, samples: Array) -> Array:
        return samples.reshape(len(samples), -1, self.size, self.inner)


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


class LabelFeed(Feed):
    def __init__(self, column: Column, classes: Classes) -> None:
        self.column, self.classes = column, classes
        self._indices = np.arange(classes.size)[:, None]

    def fill(self, rows: Array, out: Array, augmentation: Augmentation | None) -> None:
        labels = self.column.read(rows).reshape(len(rows), -1, 1, self.classes.inner)
        np.equal(labels, self._indices, out=self.classes.view(out))


@dataclass(frozen=True)
class Form:
    """What the values of dense targets look like."""

    is_unit: bool  # All within 0..1.
    is_binary: bool
    is_one_hot: bool


def describe_values(column: Column, classes: Classes) -> Form:
    is_unit = is_binary = True
    is_one_hot = classes.size > 1
    for _, chunk in column.chunks():
        is_unit = is_unit and bool(chunk.min() >= 0 and chunk.max() <= 1)
        is_binary = is_unit and is_binary and bool(((chunk == 0) | (chunk == 1)).all())
        is_one_hot = is_binary and is_one_hot and bool((classes.view(chunk).sum(axis=2) == 1).all())
        if not is_unit:
            break
    return Form(is_unit, is_binary, is_one_hot)


def text_labels(column: Column) -> Array:
    labels = column.read(np.arange(len(column)))
    text = np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
    return text if isinstance(column, FolderNames) else np.char.strip(text)


def class_names(column: Column) -> list[str]:
    """The sorted names among text labels; none if the labels are numbers, or spell numbers."""
    if column.dtype.kind not in "US":
        return []
    names: list[str] = np.unique(text_labels(column)).tolist()
    try:
        if not isinstance(column, FolderNames):
            np.array(names).astype(np.float64)
            return []
    except ValueError:
        _require_one_spelling(column, names)
    return names


def _require_one_spelling(column: Column, names: Sequence[str]) -> None:
    """'Cat' beside 'cat' is a slip. Single letters are exempt, as 'A' and 'a' are classes."""
    spellings: dict[str, str] = {}
    for name in (name for name in names if len(name) > 1):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := spellings.setdefault(plain, name)) != name:
            raise DataError(
                f"{column.locate(first_row(0, text_labels(column) == other))} has the class "
                f"'{other}', and others have '{name}'; spell each class one way"
            )


def as_numbers(column: Column, names: Sequence[str]) -> Column:
    """Text labels as class indices, or as the numbers that they spell."""
    if column.dtype.kind not in "US":
        return column
    text, lines = text_labels(column), getattr(column, "lines", None)
    if not names and not class_names(column):
        return ArrayColumn(text.astype(np.float64), column.origin, lines)
    found, inverse = np.unique(text, return_inverse=True)
    position = {name: i for i, name in reversed(list(enumerate(names)))}
    indices = np.array([position.get(name, -1) for name in found.tolist()], np.int64)
    indices = indices[inverse].reshape(text.shape)
    if (unknown := indices < 0).any():
        raise DataError(
            f"{column.locate(first_row(0, unknown))} has the class '{text[unknown][0]}', which the "
            "training data does not have"
        )
    return ArrayColumn(indices, column.origin, lines)


def target_feed(column: Column, port: Port, known: Classes | None) -> Feed:
    """`known` is the class axis, if the model or earlier data has shown it."""
    require_numbers(column)
    if column.shape and (classes := classes_for_labels(port.sample_shape, column.shape[1:], known)):
        try:
            require_whole(column, 0, classes.size - 1, f"the class labels of '{port.name}'")
        except DataError as error:
            raise DataError(
                f"{error} (--num-classes gives the model another number of classes)"
            ) from None
        return LabelFeed(column, classes)
    require_shape(column, port, "output")
    quantization = port.tensor.quantization
    # Zeros and ones are labels; anything else in the output's own type is already quantized.
    is_own_type = column.dtype == port.tensor.dtype
    if quantization and is_own_type and not describe_values(column, Classes(1)).is_binary:
        return ArrayFeed(column, decoding(port))
    return ArrayFeed(column)


def require_probabilities(feed: Feed, loss: str) -> None:
    """Cross-entropy with negative targets, or binary targets above 1, has no minimum."""
    if not isinstance(feed, ArrayFeed) or feed.scaling:
        return
    for start, chunk in feed.column.chunks():
        bad = (chunk < 0) | (chunk > 1) if loss == "bce" else chunk < 0
        if bad.any():
            raise DataError(
                f"{feed.column.locate(first_row(start, bad))} holds {chunk[bad][0]}, but the loss "
                f"{loss} needs targets from 0 to 1; for other values use --loss mse"
            )
