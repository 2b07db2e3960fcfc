"""Multi-label classification, in which a sample has any number of classes: metrics and mistakes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...kernels.arrays import Array
from ..metrics.base import ErrorDescription, Metric, MetricErrorAnalyzer
from ..metrics.class_scores import (
    COUNTS_PER_CLASS,
    F1,
    MACRO_F1,
    average_classes,
    compute_class_scores,
)
from ..metrics.classification import Accuracy
from ..metrics.definitions import EXACT_MATCH, define_metric
from ..metrics.thresholds import THRESHOLDS, count_reaching, make_threshold_fields
from ..outputs.activations import OutputActivation, to_probabilities
from ..prediction import get_class_name

MICRO_F1 = define_metric("micro_f1", "micro F1", is_score=True, needs_all_samples=True)

DEFAULT_MIN_SCORE = 0.5
_IGNORED = -1


class MultiLabelScores(Metric):
    """The scores by class, the micro and macro F1, the exact matches, and the thresholds.

    A sample's row has each class's probability, and then its label: 1, 0, or -1 if it is ignored.
    """

    def __init__(
        self, accuracy: Accuracy, activation: OutputActivation | None, min_score: float | None
    ) -> None:
        self._accuracy = accuracy
        self._activation = activation
        self._min_score = DEFAULT_MIN_SCORE if min_score is None else min_score
        class_count = accuracy.encoding.classes.size
        self.values_per_sample = 2 * class_count
        # The counts by class, the kept and the right labels by threshold, and the exact matches.
        self._part_ends = np.cumsum([COUNTS_PER_CLASS * class_count, 2 * len(THRESHOLDS), 2])
        self.sum_count = int(self._part_ends[-1])

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        scores, labels, mask = self._accuracy.get_scores_and_labels(outputs, targets)
        if self._activation:
            scores = to_probabilities(scores, self._activation, axis=2)
        if mask is not None:
            labels = np.where(mask, labels, _IGNORED)
        out[...] = np.hstack([scores.reshape(len(out), -1), labels.reshape(len(out), -1)])

    def split_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return which labels are true, and which are predicted, for one row or several."""
        scores, labels = np.split(rows, 2, axis=-1)
        return labels == 1, (scores >= np.float32(self._min_score)) & (labels != _IGNORED)

    def _split_sums(self, sums: Array) -> tuple[Array, Array, Array]:
        by_class, by_threshold, matches, _ = np.split(sums, self._part_ends)
        return by_class.reshape(COUNTS_PER_CLASS, -1), by_threshold.reshape(2, -1), matches

    def accumulate(self, sums: Array, rows: Array, weights: Array) -> None:
        """Count each sample once, unless it has the weight 0."""
        rows = rows[weights > 0]
        scores, labels = np.hsplit(rows, 2)
        is_true, is_predicted = self.split_rows(rows)
        by_class, by_threshold, matches = self._split_sums(sums)
        by_class += np.sum([is_true & is_predicted, is_true, is_predicted], axis=1)
        by_threshold += count_reaching(scores[labels != _IGNORED]), count_reaching(scores[is_true])
        matches += (is_true == is_predicted).all(axis=1).sum(), len(rows)

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        by_class, (kept, kept_correct), (matches, samples) = self._split_sums(sums)
        correct, true, predicted = by_class.sum(axis=1).tolist()
        scores = compute_class_scores(by_class)
        return {
            "metrics": {
                MICRO_F1: 2 * correct / max(true + predicted, 1),
                MACRO_F1: average_classes(scores[F1]),
                EXACT_MATCH: float(matches / max(samples, 1)),
            },
            # The F1 comes first as a class's main metric, since giving all labels has full recall.
            "class_metrics": {F1: scores[F1]} | scores,
            **make_threshold_fields(kept, kept_correct, true),
        }


class MultiLabelAnalyzer(MetricErrorAnalyzer):
    """Lists a sample's true and predicted classes, if they differ."""

    def __init__(self, scores: MultiLabelScores, class_names: Sequence[str]) -> None:
        super().__init__(scores)
        self._scores = scores
        self._class_names = class_names

    def describe_error(self, row: Array) -> ErrorDescription | None:
        is_true, is_predicted = self._scores.split_rows(row)
        error_count = np.count_nonzero(is_true != is_predicted)
        if not error_count:
            return None
        return ErrorDescription(self._list(is_true), self._list(is_predicted), int(error_count))

    def _list(self, is_present: Array) -> str:
        indices = np.flatnonzero(is_present).tolist()
        return ", ".join(get_class_name(self._class_names, i) for i in indices) or "nothing"
