"""The classification objective, and the choice of its loss from an output and its targets.

An objective is a loss with its targets and metrics. A feed converts a column (one input or target
of all samples) to batches. An output's `head` is its final softmax or sigmoid, and `discrete` is
set if it ends in an ArgMax, a comparison or a rounding.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...data.arrays.feed import ArrayFeed
from ...data.columns import Column
from ...data.feed import BatchIndex, Feed
from ...data.labels import encode_labels, name_numeric_labels, order_by_class
from ...data.sampler import Sampler
from ...data.targets import LabelFeed, make_target_feed, require_probabilities
from ...errors import DataError, SettingsError
from ...kernels.arrays import Array, blocks
from ...settings import ClassWeights
from ...state import ModelState
from ..base import TaskContext
from ..losses.builtin import BuiltInLoss, choose_activation
from ..losses.labels import LabelEncoding
from ..metrics.base import ErrorAnalyzer, HighestLossAnalyzer, Metric
from ..metrics.class_scores import ClassScores
from ..metrics.classification import (
    Accuracy,
    MisclassificationAnalyzer,
    TopKAccuracy,
    make_confusion_matrix,
)
from ..objective import FedObjective, Feeds, Objective, average_groups, target_field
from ..outputs.activations import OutputActivation, to_probabilities
from ..outputs.description import OutputInfo
from .multi_label import MultiLabelAnalyzer, MultiLabelScores
from .open_set import ThresholdCounts
from .targets import TargetInfo, describe_targets, get_known_class_names

DEFAULT_LOSS_BY_ACTIVATION = {"softmax": "cce", "logistic": "bce"}
_FALLBACK_LOSS = "mse"  # For targets that are not probabilities.
_MIN_PROBABILITY = 1e-7  # Keeps the logit of a probability finite.
_MAX_ELEMENTS_PER_BLOCK = 1 << 18


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassificationObjective(Objective):
    """The loss and metrics of one output whose targets are classes or probabilities."""

    loss: BuiltInLoss
    encoding: LabelEncoding
    accuracy: Accuracy | None  # None if the targets are soft, so that no prediction is "correct".
    multi_label: MultiLabelScores | None = None  # Set if a sample has any number of classes.

    @property
    def class_count(self) -> int:
        """The number of classes. A single score stands for two."""
        return max(self.encoding.classes.size, 2)

    @property
    def has_one_class_per_sample(self) -> bool:
        size = self.encoding.classes.size
        is_single_label = self.encoding.is_exclusive or size == 1
        return bool(self.accuracy) and is_single_label and self._output_size == size

    @property
    def takes_class_weights(self) -> bool:
        return self.has_one_class_per_sample and not self.loss.definition.is_per_sample

    @property
    def takes_min_score(self) -> bool:
        return self.multi_label is not None

    @property
    def allows_noise(self) -> bool:
        return self._output_size == self.encoding.classes.size

    @property
    def _output_size(self) -> int:
        return math.prod(self.ports[0].sample_shape)

    def make_feed(self, column: Column, inputs: Feeds) -> Feed:
        if self.class_names:
            ignore_label = self.encoding.ignore_label
            column = name_numeric_labels(column, self.class_count, self.class_names, ignore_label)
        labels = encode_labels(order_by_class(column, self.class_names), self.class_names)
        feed = make_target_feed(
            labels, self.ports[0], self.encoding.classes, self.encoding.ignore_label
        )
        return self.require_valid_targets(feed)

    def require_valid_targets(self, feed: ArrayFeed) -> Feed:
        """Return the feed with a check that its targets are probabilities, if the loss needs it."""
        if not self.loss.activation:
            return feed
        return require_probabilities(
            feed, self.loss.max_target, self.loss.name, self.encoding.ignore_label
        )

    def make_report_metrics(self, top_k: int) -> Sequence[Metric]:
        if not self.accuracy or self.multi_label:
            return ()
        metrics = make_confusion_matrix(self.accuracy, self._output_size)
        if self.encoding.is_exclusive and top_k < self.encoding.classes.size:
            metrics.append(TopKAccuracy(self.encoding, top_k))
        if self.has_one_class_per_sample and self.loss.activation:
            metrics.append(ThresholdCounts(self.loss, unknown_class=None))
        return metrics

    def with_balanced_metrics(self) -> Self:
        if not (self.accuracy and self.has_one_class_per_sample):
            return self
        scores = ClassScores(self.accuracy, self._output_size, is_balanced=True)
        return replace(self, evaluation_metrics=[scores])

    def make_error_analyzers(self) -> Sequence[ErrorAnalyzer]:
        if self.multi_label:
            return [MultiLabelAnalyzer(self.multi_label, self.class_names)]
        if not self.accuracy:
            return [HighestLossAnalyzer()]
        return [MisclassificationAnalyzer(self.accuracy, self.class_names, self._output_size)]

    def average_windows(self, windows: Array, counts: Array) -> Array:
        """Average the windows' probabilities, as applications do, and return those as logits."""
        activation = self.loss.activation
        if not activation:
            return average_groups(windows, counts)
        probabilities = to_probabilities(self.encoding.classes.view(windows), activation, axis=2)
        mean = average_groups(probabilities, counts).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        logits = np.log(mean if activation == "softmax" else mean / (1 - mean))
        return np.reshape(logits, (len(counts), *windows.shape[1:]))

    def annotate(self, state: ModelState) -> ModelState:
        """Return the model with the class names to save in its file."""
        if not self.class_names:
            return state
        return state.with_metadata({self.ports[0].index: self.class_names}, {}, {})

    def read_sample_classes(self, sampler: Sampler) -> Array | None:
        """Return each sample's class, or None for soft targets or a class per position."""
        if not self.accuracy or self._output_size != self.encoding.classes.size:
            return None
        return np.concatenate([labels.ravel() for labels, _ in self._iterate_labels(sampler)])

    def find_absent_classes(self, sampler: Sampler) -> list[int]:
        classes = self.read_sample_classes(sampler)
        is_multi_label = self.encoding.classes.size > 1 and not self.encoding.is_exclusive
        if classes is None or is_multi_label or self.loss.ignores_targets:
            return []
        return sorted(set(range(self.class_count)).difference(classes.tolist()))

    @property
    def has_class_labels(self) -> bool:
        is_single_label = self.encoding.is_exclusive and self.loss.activation == "softmax"
        return is_single_label and self.loss.definition.takes_smoothing

    def for_training(
        self, sampler: Sampler, label_smoothing: float, class_weights: ClassWeights
    ) -> Self:
        smoothing = label_smoothing if self.loss.definition.takes_smoothing else 0.0
        weights = self._resolve_class_weights(sampler, class_weights)
        return replace(self, loss=replace(self.loss, smoothing=smoothing, class_weights=weights))

    def _resolve_class_weights(self, sampler: Sampler, setting: ClassWeights) -> Sequence[float]:
        """Return a weight for each class from `--class-weights`, or nothing if there are none."""
        if not setting or not self.accuracy:
            return ()
        if self.encoding.classes.size > 1 and not self.encoding.is_exclusive:
            raise SettingsError(
                "--class-weights needs one class per sample, but the targets have several"
            )
        if self.loss.definition.is_per_sample:
            raise SettingsError(f"--class-weights does not go with the loss {self.loss.name}")
        if isinstance(setting, str):
            return self._compute_balanced_weights(sampler)
        if len(setting) != self.class_count:
            raise SettingsError(
                f"--class-weights has {len(setting)} values, but '{self.name}' has "
                f"{self.class_count} classes"
            )
        return [setting[index] for index in range(self.class_count)]

    def _compute_balanced_weights(self, sampler: Sampler) -> Sequence[float]:
        """Return inverse-frequency weights, with which all classes that occur weigh the same."""
        counts = np.zeros(self.class_count)
        for labels, mask in self._iterate_labels(sampler):
            valid_labels = labels if mask is None else labels[mask]
            counts += np.bincount(valid_labels.ravel(), minlength=self.class_count)
        mean_count = counts.sum() / np.count_nonzero(counts)
        return tuple((mean_count / np.maximum(counts, 1)).tolist())

    def _iterate_labels(self, sampler: Sampler) -> Iterator[tuple[Array, Array | None]]:
        """Yield the samples' class indices in blocks, each with the mask of those not ignored."""
        feed = sampler.feeds[self.fields[0]]
        classes = self.encoding.classes
        encoding = replace(self.encoding, is_exclusive=classes.size > 1)
        rows_per_block = max(1, _MAX_ELEMENTS_PER_BLOCK // math.prod(feed.shape))
        for block in blocks(len(sampler), rows_per_block):
            batch = BatchIndex(sampler.rows[block])
            targets, mask = encoding.mask_targets(classes.view(feed.read(batch)))
            yield encoding.get_true_classes(targets).astype(np.int32), mask


def make_accuracy(loss: BuiltInLoss) -> Accuracy:
    """Return the accuracy on what a loss reads, which is either logits or probabilities."""
    return Accuracy(loss.encoding, threshold=0 if loss.activation else 0.5)


def make_classification(output: OutputInfo, context: TaskContext) -> FedObjective | None:
    """Return a classification objective for an output, or None if its targets are not classes."""
    if output.discrete and output.discrete.kind == "number":
        return None
    targets = describe_targets(output, context)
    loss_name, activation = _choose_loss(output, targets)

    if output.discrete:
        is_exclusive = output.discrete.kind == "class"
    elif targets.feed.column.names:  # A table with a column per class.
        is_exclusive = activation == "softmax"
    else:
        is_exclusive = activation == "softmax" or targets.statistics.is_one_hot
    has_probabilities = bool(activation or output.head.activation)
    has_accuracy = is_exclusive or (targets.statistics.is_binary and has_probabilities)
    if not (activation or has_accuracy or targets.class_names):
        return None
    _check_classes(output, targets, activation, has_accuracy, context)

    # Soft targets can ignore only a value that is not a probability, and only under a sigmoid.
    ignore_label = context.settings.ignore_label
    can_ignore = has_accuracy or (activation == "logistic" and ignore_label not in (0, 1))
    encoding = LabelEncoding(targets.classes, is_exclusive, ignore_label if can_ignore else None)
    loss = BuiltInLoss(loss_name, encoding, activation)
    accuracy = make_accuracy(loss) if has_accuracy else None
    class_count = max(targets.classes.size, 2)
    field = target_field(output.port)
    output_size = math.prod(output.port.sample_shape)
    multi_label = None
    evaluation_metrics: list[Metric] = []
    if accuracy and not is_exclusive and 1 < output_size == targets.classes.size:
        multi_label = MultiLabelScores(accuracy, activation, context.min_score)
        evaluation_metrics.append(multi_label)
    elif accuracy:
        evaluation_metrics.append(ClassScores(accuracy, output_size))
    objective = ClassificationObjective(
        name=output.port.name,
        ports=[output.port],
        fields=[field],
        loss=loss,
        metrics=[accuracy] if accuracy else [],
        evaluation_metrics=evaluation_metrics,
        multi_label=multi_label,
        class_names=tuple(
            targets.class_names or get_known_class_names(output, class_count, context)
        ),
        encoding=encoding,
        accuracy=accuracy,
    )
    return objective, {field: objective.require_valid_targets(targets.feed)}


def _choose_loss(output: OutputInfo, targets: TargetInfo) -> tuple[str, OutputActivation | None]:
    """Return the name of the loss, and the activation that the loss applies."""
    inferred = _infer_activation(output, targets)
    name: str
    if isinstance(output.loss, str):
        name = output.loss
    elif inferred:
        name = DEFAULT_LOSS_BY_ACTIVATION[inferred]
    else:
        name = _FALLBACK_LOSS
    fallback: OutputActivation = "softmax" if targets.statistics.sums_to_one else "logistic"
    return name, choose_activation(name, inferred or output.head.activation or fallback)


def _infer_activation(output: OutputInfo, targets: TargetInfo) -> OutputActivation | None:
    """Return the activation whose probabilities the targets are, or None if they are numbers."""
    statistics = targets.statistics
    if output.head.activation:
        return output.head.activation if statistics.in_unit_range else None
    if statistics.is_one_hot:
        return "softmax"
    # Floats that happen to be 0 or 1 are no evidence of classes.
    has_binary_labels = statistics.is_binary and targets.feed.column.dtype.kind != "f"
    return "logistic" if has_binary_labels or targets.class_names else None


def _check_classes(
    output: OutputInfo,
    targets: TargetInfo,
    activation: OutputActivation | None,
    has_accuracy: bool,
    context: TaskContext,
) -> None:
    """Report a number of classes that does not suit the loss, `--ignore-label` or the targets."""
    name = output.port.name
    score_count = targets.classes.size
    ignore_label = context.settings.ignore_label
    if activation == "softmax" and score_count == 1:
        raise SettingsError(
            f"the output '{name}' has one class, so its cross-entropy is always 0; use --loss "
            f"{DEFAULT_LOSS_BY_ACTIVATION['logistic']}"
        )
    if ignore_label in (0, 1) and score_count <= 2 and has_accuracy:
        context.notifier.warn(f"--ignore-label {ignore_label} leaves '{name}' only one class.")
    if targets.feed.column.names:
        if activation == "softmax" and not targets.statistics.is_one_hot:
            raise DataError(
                f"{targets.origin} has samples with several classes or none, but '{name}' is a "
                "softmax, which gives one. --num-classes auto makes a head for several"
            )
    elif targets.class_names and score_count > 1 and not isinstance(targets.feed, LabelFeed):
        raise DataError(f"{targets.origin} has a name for each element of '{name}'; give one")
