"""Open-set evaluation: a classifier that may answer "unknown", on classes that it may not have.

An *extra class* is in the data but not in the model. Its samples get a placeholder label that the
loss leaves out, and a second target with the class's index after the model's own.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...data.columns import Column
from ...data.labels import find_class_names
from ...kernels.arrays import Array
from ..base import TaskContext
from ..losses.builtin import BuiltInLoss
from ..losses.labels import LabelEncoding
from ..metrics.base import ErrorAnalyzer, ErrorDescription, Metric
from ..metrics.classification import Accuracy
from ..metrics.thresholds import THRESHOLDS, count_reaching, make_threshold_fields
from ..outputs.activations import to_probabilities
from ..outputs.class_names import match_class_names

UNKNOWN = "unknown"
NO_EXTRA_CLASS = -1
_IGNORED = -1


def is_unknown(name: str) -> bool:
    """Return whether a class's name is "unknown", in any case and with any underscores."""
    return name.strip("_ ").casefold() == UNKNOWN


def find_extra_classes(
    context: TaskContext, labels: Column, model_names: Sequence[str], class_count: int
) -> list[str]:
    """Return the names of the data's classes that the model lacks, and that it may lack."""
    if context.purpose not in ("evaluate", "compare"):
        return []
    names = find_class_names(labels)
    validation = context.dataset.validation
    if validation and len(validation.targets) == 1:
        names = list(dict.fromkeys(names + find_class_names(validation.targets[0].column)))
    if not model_names:  # The data's names then become the model's, if there are as many.
        return [] if len(names) == class_count else list(filter(is_unknown, names))
    matched = set(match_class_names([name for name in names if not is_unknown(name)], model_names))
    matched |= set(names).intersection(model_names)
    has_unknown = any(map(is_unknown, model_names))
    # With no name in common, the data is for another model, and should be refused.
    may_lack_any = context.purpose == "compare" and bool(matched)
    return [
        name
        for name in names
        if (not has_unknown if is_unknown(name) else may_lack_any and name not in matched)
    ]


class TopClasses(NamedTuple):
    """Each sample's true class, best class and that class's probability."""

    labels: Array  # -1 if it is ignored.
    classes: Array
    scores: Array


def read_top_classes(
    loss: BuiltInLoss, outputs: Sequence[Array], targets: Sequence[Array]
) -> TopClasses:
    """Return the answers of a classifier with one class per sample, from its loss's arguments."""
    encoding = loss.encoding
    scores = outputs[0].reshape(len(outputs[0]), -1)
    if loss.activation:
        scores = to_probabilities(scores, loss.activation)
    if scores.shape[1] == 1:
        scores = np.hstack([1 - scores, scores])
    masked, mask = encoding.mask_targets(encoding.classes.view(targets[0]))
    labels = encoding.get_true_classes(masked).astype(np.intp).ravel()
    if mask is not None:
        labels = np.where(mask.ravel(), labels, _IGNORED)
    if len(targets) > 1:
        labels = np.where(targets[1] == NO_EXTRA_CLASS, labels, targets[1])
    return TopClasses(labels, scores.argmax(axis=1), scores.max(axis=1))


class OpenSetAccuracy(Accuracy):
    """The accuracy over the model's classes and the extra ones.

    With a `min_score`, a lower score answers "unknown". Without one, unknown samples are ignored,
    unless the model has that class itself.
    """

    reads_discrete_output = False

    def __init__(
        self, loss: BuiltInLoss, class_names: Sequence[str], min_score: float | None
    ) -> None:
        """`class_names` has the model's classes, and then the extra ones."""
        classes = loss.encoding.classes
        super().__init__(LabelEncoding(classes, is_exclusive=True), threshold=0)
        self.class_count = len(class_names)
        self.class_names = class_names
        self._loss = loss
        self._min_score = min_score
        self._unknown = next((i for i, name in enumerate(class_names) if is_unknown(name)), None)
        is_extra = self._unknown is not None and self._unknown >= max(classes.size, 2)
        self.extra_unknown_class = self._unknown if is_extra else None

    def read_top_classes(self, outputs: Sequence[Array], targets: Sequence[Array]) -> TopClasses:
        """Return the top classes once the `min_score` has been applied."""
        labels, classes, scores = read_top_classes(self._loss, outputs, targets)
        if self._min_score is None:
            labels = np.where(labels == self.extra_unknown_class, _IGNORED, labels)
        elif self._unknown is not None:
            classes = np.where(scores < np.float32(self._min_score), self._unknown, classes)
        return TopClasses(labels, classes, scores)

    def get_scores_and_labels(
        self, outputs: Sequence[Array], targets: Sequence[Array]
    ) -> tuple[Array, Array, Array | None]:
        """Return the predicted classes in place of scores, as after a model's own ArgMax."""
        labels, classes, _ = (
            a.reshape(-1, 1, 1, 1) for a in self.read_top_classes(outputs, targets)
        )
        return classes, labels, labels != _IGNORED

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        return {**super().compute_results(sums), "class_names": self.class_names}


class OpenSetAnalyzer(ErrorAnalyzer):
    """Names a sample's true and predicted class. A sample's row has its `TopClasses`."""

    values_per_sample = len(TopClasses._fields)

    def __init__(self, accuracy: OpenSetAccuracy) -> None:
        self._accuracy = accuracy

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        out[...] = np.column_stack(self._accuracy.read_top_classes(outputs, targets))

    def describe_error(self, row: Array) -> ErrorDescription | None:
        label, predicted, score = row
        if label in (predicted, _IGNORED):
            return None
        names = self._accuracy.class_names
        # An extra class has no loss, so the confidence ranks the mistakes.
        return ErrorDescription(names[int(label)], names[int(predicted)], float(score))


class ThresholdCounts(Metric):
    """How many answers each threshold keeps, how many are right, and how many are for unknowns.

    A sample's row has its `TopClasses`.
    """

    values_per_sample = len(TopClasses._fields)
    sum_count = 3 * len(THRESHOLDS)

    def __init__(self, loss: BuiltInLoss, unknown_class: int | None) -> None:
        self._loss = loss
        self._unknown_class = unknown_class

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        out[...] = np.column_stack(read_top_classes(self._loss, outputs, targets))

    def accumulate(self, sums: Array, rows: Array, weights: Array) -> None:
        labels, classes, scores = rows[weights > 0].T
        masks = labels != _IGNORED, labels == classes, labels == self._unknown_class
        sums += np.concatenate([count_reaching(scores[mask]) for mask in masks])

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        kept, correct, unknown_kept = sums.reshape(-1, len(THRESHOLDS))
        return make_threshold_fields(kept, correct, kept[0] - unknown_kept[0], unknown_kept)
