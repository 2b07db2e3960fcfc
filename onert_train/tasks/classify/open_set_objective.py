"""The objective of an open-set evaluation, which `open_set` describes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...circle.metadata_reader import default_class_names, has_class_names
from ...data.arrays.feed import ArrayFeed
from ...data.columns import ArrayColumn, ClassNameColumn, Column
from ...data.feed import Feed
from ...data.labels import ClassIndex, replace_labels
from ...data.sampler import Field
from ...errors import DataError
from ...kernels.arrays import Array
from ..base import TaskContext
from ..metrics.base import ErrorAnalyzer, Metric
from ..metrics.class_scores import ClassScores
from ..metrics.classification import make_confusion_matrix
from ..objective import FedObjective, Feeds
from ..outputs.description import OutputInfo
from ..prediction import get_class_name
from .objective import ClassificationObjective, make_classification
from .open_set import (
    NO_EXTRA_CLASS,
    UNKNOWN,
    OpenSetAccuracy,
    OpenSetAnalyzer,
    ThresholdCounts,
    find_extra_classes,
    is_unknown,
)
from .targets import get_known_class_names


@dataclass(frozen=True, eq=False, kw_only=True)
class OpenSetObjective(ClassificationObjective):
    """Classification with `--min-score` or with extra classes. It is never trained."""

    accuracy: OpenSetAccuracy
    extra_classes: Mapping[str, int]  # The index of each extra class, by its name in the data.

    @property
    def takes_min_score(self) -> bool:
        return True

    def make_feeds(self, targets: Mapping[Field, Column], inputs: Feeds) -> dict[Field, Feed]:
        label_field, extra_field = self.fields
        if label_field not in targets:
            raise DataError(f"there is no target for the output '{self.name}'")
        column = targets[label_field]
        labels, extras = _hide_extra_classes(column, self.extra_classes, self.class_names)
        return {
            label_field: self.make_feed(labels, inputs),
            extra_field: ArrayFeed(ArrayColumn(extras, column.origin), (), np.int64),
        }

    def mask_samples(self, targets: Sequence[Array]) -> Array:
        return np.asarray(targets[1] == NO_EXTRA_CLASS)

    def make_report_metrics(self, top_k: int) -> Sequence[Metric]:
        thresholds = ThresholdCounts(self.loss, self.accuracy.extra_unknown_class)
        return [*make_confusion_matrix(self.accuracy, self.encoding.classes.size), thresholds]

    def make_error_analyzers(self) -> Sequence[ErrorAnalyzer]:
        return [OpenSetAnalyzer(self.accuracy)]


def make_open_set_classification(output: OutputInfo, context: TaskContext) -> FedObjective | None:
    """Return the objective for an output: an open-set one if the evaluation needs that."""
    labels = output.targets
    if labels is None or context.purpose == "train":
        return make_classification(output, context)
    class_count = max(int(np.prod(output.port.sample_shape)), 2)
    model_names = get_known_class_names(output, class_count, context)
    if context.purpose == "compare" and np.prod(output.port.sample_shape) > 1:
        model_names = model_names or default_class_names(class_count)
        labels = _align_labels(labels, model_names, context)
        if labels is not output.targets:
            output = output._replace(class_names=model_names)
        model_names = get_known_class_names(output, class_count, context)
    extra_names = []
    if len(labels.shape) == 1:
        extra_names = find_extra_classes(context, labels, model_names, class_count)
    extra_classes = {name: class_count + i for i, name in enumerate(extra_names)}
    known_labels, _ = _hide_extra_classes(labels, extra_classes, model_names)
    closed_set = make_classification(output._replace(targets=known_labels), context)
    if not closed_set or not (extra_names or context.min_score is not None):
        return closed_set
    closed, _ = closed_set
    assert isinstance(closed, ClassificationObjective)
    if not closed.has_one_class_per_sample:
        return closed_set

    names = [*(closed.class_names or default_class_names(class_count)), *extra_names]
    if context.min_score is not None and not any(map(is_unknown, names)):
        names.append(UNKNOWN)
    if lacking := [name for name in extra_names if not is_unknown(name)]:
        context.notifier.info(f"{context.state.name} lacks the classes {', '.join(lacking)}.")
    accuracy = OpenSetAccuracy(closed.loss, names, context.min_score)
    (label_field,) = closed.fields
    objective = OpenSetObjective(
        name=closed.name,
        ports=closed.ports,
        fields=[label_field, label_field._replace(name="extra class")],
        loss=closed.loss,
        metrics=[accuracy],
        evaluation_metrics=[ClassScores(accuracy, closed.encoding.classes.size)],
        class_names=closed.class_names,
        encoding=closed.encoding,
        accuracy=accuracy,
        extra_classes=extra_classes,
    )
    return objective, objective.make_feeds({label_field: labels}, {})


def _align_labels(labels: Column, model_names: Sequence[str], context: TaskContext) -> Column:
    """Return labels that mean the same to both models of a comparison, whatever their classes."""
    if labels.dtype.kind in "US" or not labels.has_values:
        return labels
    shares_names = has_class_names(model_names) and set(model_names) & set(context.index_names)
    index_names = list(context.index_names if shares_names else model_names)
    if len(labels.shape) == 2:
        names = labels.names or index_names
        if len(names) != labels.shape[1] or list(names) == list(model_names):
            return labels
        # Classes that the model lacks are left out here, and `compare` gives them the score 0.
        lookup = ClassIndex(model_names)
        kept = [i for i, name in enumerate(names) if lookup.find(name) is not None]
        if not kept:
            return labels
        aligned = ArrayColumn(labels.read_all()[:, kept], labels.origin, labels.lines)
        aligned.names = [names[i] for i in kept]
        return aligned
    values, codes = np.unique(labels.read_all(), return_inverse=True)
    are_indices = values[0] >= 0 and (values == np.rint(values)).all()
    are_names = has_class_names(model_names) and all(map(str.isdigit, model_names))
    if not are_indices or are_names or context.settings.ignore_label is not None:
        return labels
    if index_names == list(model_names) and values[-1] < len(model_names):
        return labels
    names = [get_class_name(index_names, int(value)) for value in values]
    return ClassNameColumn(np.array(names)[codes], labels.origin, labels.lines)


def _hide_extra_classes(
    labels: Column, extra_classes: Mapping[str, int], model_names: Sequence[str]
) -> tuple[Column, Array]:
    """Return the labels with a placeholder for extra classes, and each sample's extra class."""
    extras = np.full(len(labels), NO_EXTRA_CLASS)
    if not extra_classes:
        return labels, extras
    placeholder = model_names[0] if model_names else "0"
    labels, rows_by_name = replace_labels(labels, list(extra_classes), placeholder)
    for name, rows in rows_by_name.items():
        extras[rows] = extra_classes[name]
    return labels, extras
