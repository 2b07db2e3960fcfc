"""Accuracy, top-k accuracy, the confusion matrix, and the analysis of misclassified samples.

A sample may have many predictions: one for each position (a pixel or time step) if classes are
exclusive, or else one for each element. Scores are viewed as (samples, positions, classes, inner),
where `inner` is the product of the axes after the class axis.

A metric's `measure` writes a *row* of `values_per_sample` numbers for each sample. The rows of all
samples are added into `sum_count` running sums, from which `compute_results` gives the result.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...kernels.arrays import BLOCK, Array, blocks, sparse_zeros
from ..losses.labels import LabelEncoding, are_indices, mean_per_sample
from .base import ErrorAnalyzer, ErrorDescription, Metric

_MAX_CONFUSION_CLASSES = 2048
_MAX_TOP_K_BLOCK_ELEMENTS = 32 * BLOCK  # Limits the temporaries when there are many classes.
_IGNORED_ENTRY = -1  # Stands for an ignored target among indices into the confusion matrix.


class Accuracy(Metric):
    """The fraction of predictions that are correct, among those whose target is not ignored.

    A sample's row has the fractions of its predictions that are correct and that are not ignored.
    """

    values_per_sample = 2
    sum_count = 2
    reads_discrete_output = True

    def __init__(self, encoding: LabelEncoding, threshold: float) -> None:
        self.encoding = encoding
        self.threshold = threshold  # For binary labels: 0 on logits, and 0.5 on probabilities.
        self.class_count = encoding.classes.size if encoding.is_exclusive else 2

    def predict_classes(self, scores: Array) -> Array:
        """Return each position's class index or, for binary labels, each element's boolean."""
        if are_indices(scores):  # The model has applied an ArgMax itself.
            return scores
        if self.encoding.is_exclusive:
            indices: Array = scores.argmax(axis=2, keepdims=True)
            return indices
        return scores > self.threshold

    def is_correct(self, scores: Array, labels: Array) -> Array:
        correct: Array = self.predict_classes(scores) == labels
        return correct

    def get_scores_and_labels(
        self, outputs: Sequence[Array], targets: Sequence[Array]
    ) -> tuple[Array, Array, Array | None]:
        """Return the scores, the true classes, and the mask of targets that are not ignored."""
        view = self.encoding.classes.view
        masked_targets, mask = self.encoding.mask_targets(view(targets[0]))
        return view(outputs[0]), self.encoding.get_true_classes(masked_targets), mask

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        scores, labels, mask = self.get_scores_and_labels(outputs, targets)
        correct = self.is_correct(scores, labels)
        if mask is None:
            out[:, 0] = mean_per_sample(correct)
            out[:, 1] = 1
        else:
            out[:, 0] = mean_per_sample(correct & mask)
            out[:, 1] = mean_per_sample(mask)

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        correct, total = sums
        return {"accuracy": float(correct / total) if total else 0.0}


class TopKAccuracy(Accuracy):
    """The fraction of positions whose true class is among the `k` highest scores."""

    reads_discrete_output = False

    def __init__(self, encoding: LabelEncoding, k: int) -> None:
        super().__init__(encoding, threshold=0)
        self.k = k

    def is_correct(self, scores: Array, labels: Array) -> Array:
        class_count = scores.shape[2]
        label_scores = np.take_along_axis(scores, labels, axis=2)
        label_ranks = np.zeros(label_scores.shape, np.intp)
        for block in blocks(class_count, max(1, _MAX_TOP_K_BLOCK_ELEMENTS // label_scores.size)):
            block_scores = scores[:, :, block]
            wins_ties = np.arange(class_count)[block, None] < labels  # As in argmax.
            label_ranks += (
                (block_scores > label_scores) | ((block_scores == label_scores) & wins_ties)
            ).sum(axis=2, keepdims=True)
        correct: Array = label_ranks < self.k
        return correct

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        return {"top_k": self.k, "top_k_accuracy": super().compute_results(sums)["accuracy"]}


class ConfusionMatrix(Metric):
    """Counts of predictions by true and predicted class. Binary labels share one 2 x 2 matrix.

    A sample's row has an index into the flattened matrix for each of its predictions.
    """

    def __init__(self, accuracy: Accuracy, output_size: int) -> None:
        self._accuracy = accuracy
        self.reads_discrete_output = accuracy.reads_discrete_output
        self.class_count = accuracy.class_count
        self.values_per_sample = count_predictions(accuracy.encoding, output_size)
        self.sum_count = self.class_count**2

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        scores, labels, mask = self._accuracy.get_scores_and_labels(outputs, targets)
        entries = labels * self.class_count + self._accuracy.predict_classes(scores)
        if mask is not None:
            entries = np.where(mask, entries, _IGNORED_ENTRY)
        out[...] = entries.reshape(out.shape)

    def accumulate(self, sums: Array, rows: Array, weights: Array) -> None:
        """Count each prediction once, unless its sample has the weight 0."""
        entries = rows[weights > 0].astype(np.intp)
        np.add.at(sums, entries[entries != _IGNORED_ENTRY], 1.0)

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        # A large matrix is mostly zeros, which take no memory as long as they are not written.
        counts = sparse_zeros(len(sums), np.int64)
        nonzero = np.flatnonzero(sums)
        counts[nonzero] = sums[nonzero]
        return {"confusion": counts.reshape(self.class_count, -1)}


class MisclassificationAnalyzer(ErrorAnalyzer):
    """Names a sample's true and predicted class or, if it has many predictions, counts the errors.

    A sample's row has the true and predicted class of its first error, and the number of errors.
    """

    values_per_sample = 3
    reads_discrete_output = True

    def __init__(self, accuracy: Accuracy, class_names: Sequence[str], output_size: int) -> None:
        self._accuracy = accuracy
        self._class_names = class_names
        self._predictions_per_sample = count_predictions(accuracy.encoding, output_size)

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        scores, labels, mask = self._accuracy.get_scores_and_labels(outputs, targets)
        predicted = self._accuracy.predict_classes(scores)
        is_wrong = predicted != labels
        if mask is not None:
            is_wrong = is_wrong & mask
        is_wrong = is_wrong.reshape(len(scores), -1)
        first_error = (np.arange(len(scores)), is_wrong.argmax(axis=1))
        out[:, 0] = labels.reshape(is_wrong.shape)[first_error]
        out[:, 1] = predicted.reshape(is_wrong.shape)[first_error]
        out[:, 2] = is_wrong.sum(axis=1)

    def describe_error(self, row: Array) -> ErrorDescription | None:
        label, predicted, error_count = map(int, row)
        if not error_count:
            return None
        if self._predictions_per_sample > 1:
            # Reads as: expected "100 right" (all of them), found "7 wrong".
            return ErrorDescription(
                f"{self._predictions_per_sample:,} right", f"{error_count:,} wrong", error_count
            )
        return ErrorDescription(self._get_class_name(label), self._get_class_name(predicted))

    def _get_class_name(self, index: int) -> str:
        return self._class_names[index] if self._class_names else str(index)


def count_predictions(encoding: LabelEncoding, output_size: int) -> int:
    """Return how many predictions a sample has, if its output has `output_size` elements."""
    return output_size // encoding.classes.size if encoding.is_exclusive else output_size


def make_confusion_matrix(accuracy: Accuracy, output_size: int) -> list[Metric]:
    """Return the confusion matrix, or nothing if there are too many classes for one."""
    if accuracy.class_count > _MAX_CONFUSION_CLASSES:
        return []
    return [ConfusionMatrix(accuracy, output_size)]
