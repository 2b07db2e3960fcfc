"""Reads the classes of a dataset's samples as the data gives them, whatever the model's are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...data.columns import Column
from ...data.image.boxes import BoxColumn
from ...data.labels import factorize_labels
from ...data.targets import ClassAxis, compute_target_statistics
from ...kernels.arrays import Array

_MAX_NUMERIC_CLASSES = 1000
_MIN_SAMPLES_PER_NUMBER = 3  # Whole numbers that repeat less often are quantities, not classes.


class SampleClasses(NamedTuple):
    """Pairs of a sample's index and the name of a class that it has."""

    rows: Array
    names: Array


def read_classes(targets: Column | None, known_names: Sequence[str]) -> SampleClasses | None:
    """Return the classes of labels, of a column per class or of boxes, or else None.

    `known_names` name the classes of labels that are indices.
    """
    if isinstance(targets, BoxColumn):
        rows = np.repeat(np.arange(len(targets)), np.diff(targets.starts))
        return SampleClasses(rows, targets.labels.read_all())
    if targets is None or not targets.has_values or len(targets.shape) > 2:
        return None
    width = targets.shape[1] if len(targets.shape) == 2 else 1
    if targets.dtype.kind in "US":
        names, codes = factorize_labels(targets)
        return SampleClasses(np.arange(len(targets)), names[codes.ravel()]) if width == 1 else None
    if width > 1:
        if not compute_target_statistics(targets, ClassAxis(width)).is_binary:
            return None
        rows, indices = np.nonzero(targets.read_all())
        return SampleClasses(rows, _name_indices(indices, targets.names or known_names))
    values = targets.read_all().ravel()
    if (values != np.rint(values)).any():
        return None
    return SampleClasses(np.arange(len(values)), _name_indices(values.astype(int), known_names))


def are_quantities(classes: SampleClasses) -> bool:
    """Return whether numeric labels have too many distinct values to be classes."""
    names = np.unique(classes.names)
    if not all(name.lstrip("-").replace(".", "", 1).isdigit() for name in names.tolist()):
        return False
    return len(names) > min(_MAX_NUMERIC_CLASSES, len(classes.rows) / _MIN_SAMPLES_PER_NUMBER)


def _name_indices(indices: Array, names: Sequence[str]) -> Array:
    distinct, codes = np.unique(indices, return_inverse=True)
    labels = [names[i] if 0 <= i < len(names) else str(i) for i in distinct.tolist()]
    return np.array(labels, str)[codes]
