"""Precision, recall and F1 by class, for single-label and multi-label classification."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...kernels.arrays import Array
from .base import Metric
from .classification import Accuracy, count_predictions
from .definitions import define_metric

PRECISION = define_metric("precision", "precision", is_score=True, is_secondary=True)
RECALL = define_metric("recall", "recall", is_score=True)
F1 = define_metric("f1", "F1", is_score=True)
SUPPORT = define_metric("support", "samples", is_count=True)
MACRO_F1 = define_metric("macro_f1", "macro F1", is_score=True, is_secondary=True)
BALANCED_ACCURACY = define_metric(
    "balanced_accuracy", "balanced accuracy", is_score=True, needs_all_samples=True
)

COUNTS_PER_CLASS = 3  # The correct predictions, the true labels and all predictions.
_IGNORED = -1


def compute_class_scores(counts: Array) -> dict[str, list[float | None]]:
    """Return each class's scores from `COUNTS_PER_CLASS` rows of counts by class.

    A class that is neither a label nor a prediction has None. Any other undefined ratio is 0.
    """
    correct, support, predicted = counts
    occurs = (support + predicted > 0).tolist()
    scores = {
        PRECISION: correct / np.maximum(predicted, 1),
        RECALL: correct / np.maximum(support, 1),
        F1: 2 * correct / np.maximum(support + predicted, 1),
        SUPPORT: support.astype(np.int64),
    }
    return {
        key: [
            value if has_value else None
            for value, has_value in zip(row.tolist(), occurs, strict=True)
        ]
        for key, row in scores.items()
    }


def average_classes(values: Sequence[float | None]) -> float:
    """Return the mean over the classes that have a value, or 0 if none has."""
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else 0.0


class ClassScores(Metric):
    """The scores by class, and the macro F1, where each prediction is one class.

    A sample's row has the true class of each of its predictions, and then the predicted ones.
    With `is_balanced`, it also reports the mean recall, which then is the main metric.
    """

    def __init__(self, accuracy: Accuracy, output_size: int, is_balanced: bool = False) -> None:
        self._accuracy = accuracy
        self._is_balanced = is_balanced
        self.reads_discrete_output = accuracy.reads_discrete_output
        self.values_per_sample = 2 * count_predictions(accuracy.encoding, output_size)
        self.sum_count = COUNTS_PER_CLASS * accuracy.class_count

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        scores, labels, mask = self._accuracy.get_scores_and_labels(outputs, targets)
        if mask is not None:
            labels = np.where(mask, labels, _IGNORED)
        out_labels, out_predicted = np.hsplit(out, 2)
        out_labels[...] = labels.reshape(len(out), -1)
        out_predicted[...] = self._accuracy.predict_classes(scores).reshape(len(out), -1)

    def accumulate(self, sums: Array, rows: Array, weights: Array) -> None:
        """Count each prediction once, unless its sample has the weight 0."""
        labels, predicted = np.hsplit(rows[weights > 0].astype(np.intp), 2)
        is_counted = labels != _IGNORED
        class_lists = labels[labels == predicted], labels[is_counted], predicted[is_counted]
        for counts, classes in zip(sums.reshape(COUNTS_PER_CLASS, -1), class_lists, strict=True):
            counts += np.bincount(classes, minlength=len(counts))

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        counts = sums.reshape(COUNTS_PER_CLASS, -1)
        scores = compute_class_scores(counts)
        metrics = {MACRO_F1: average_classes(scores[F1])}
        if self._is_balanced:
            correct, support, _ = counts[:, counts[1] > 0]
            metrics[BALANCED_ACCURACY] = average_classes((correct / support).tolist())
        return {"metrics": metrics, "class_metrics": scores}
