"""Per-class values of an evaluated output, which tables, plots and reports share."""

import numpy as np

from ..kernels.arrays import Array
from ..tasks.metrics.results import OutputMetrics


def get_class_name(output: OutputMetrics, index: int) -> str:
    """Return a class's name, or its index if it has none."""
    return output.class_names[index] if index < len(output.class_names) else str(index)


def group_metrics_by_class(output: OutputMetrics) -> dict[int, dict[str, float | None]]:
    """Return `output.class_metrics` by class index, without the classes that have no value."""
    metrics = output.class_metrics or {}
    return {
        index: dict(zip(metrics, values, strict=True))
        for index, values in enumerate(zip(*metrics.values(), strict=True))
        # The first metric decides whether a class has a value.
        if values[0] is not None
    }


def list_present_classes(confusion: Array) -> list[int]:
    """Return the classes that occur in a confusion matrix as a label or as a prediction."""
    return [int(index) for index in np.flatnonzero(confusion.sum(axis=0) + confusion.sum(axis=1))]


def compute_class_scores(confusion: Array) -> dict[str, Array]:
    """Return each class's precision, recall, F1 and support (its number of samples).

    An undefined ratio, such as the precision of a class that is never predicted, is 0.
    """
    correct = confusion.diagonal()
    support = confusion.sum(axis=1)
    predicted = confusion.sum(axis=0)
    return {
        "precision": correct / np.maximum(predicted, 1),
        "recall": correct / np.maximum(support, 1),
        "f1": 2 * correct / np.maximum(support + predicted, 1),
        "support": support,
    }
