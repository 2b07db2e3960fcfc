"""The results of an evaluation, as the public API returns them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...kernels.arrays import Array
from .thresholds import ThresholdMetrics


@dataclass(frozen=True, kw_only=True)
class OutputMetrics:
    """The loss and metrics of one output. A metric that does not apply is None."""

    name: str
    loss_name: str
    loss: float  # Not multiplied by the output's loss weight.
    accuracy: float | None = None
    top_k: int | None = None  # The k of `top_k_accuracy`.
    top_k_accuracy: float | None = None
    confusion: Array | None = None  # Counts by true class (rows) and predicted class (columns).
    class_names: Sequence[str] = ()
    # Task-specific metrics by key, such as "mean_iou".
    metrics: Mapping[str, float] | None = field(default=None, hash=False)
    # Metrics with a value for each class, which is None if the class does not occur.
    class_metrics: Mapping[str, Sequence[float | None]] | None = field(default=None, hash=False)
    # What each score threshold keeps and gets right, and the one with the highest F1.
    thresholds: Sequence[ThresholdMetrics] | None = field(default=None, hash=False, repr=False)
    recommended_min_score: float | None = None

    def get_class_name(self, index: int) -> str:
        """Return a class's name, or its index if it has none."""
        return self.class_names[index] if index < len(self.class_names) else str(index)

    def list_confused_classes(self) -> list[int]:
        """Return the classes that occur in the confusion matrix as a label or as a prediction."""
        assert self.confusion is not None
        occurrences = self.confusion.sum(axis=0) + self.confusion.sum(axis=1)
        return [int(index) for index in occurrences.nonzero()[0]]

    def group_by_class(self) -> dict[int, dict[str, float | None]]:
        """Return `class_metrics` by class index, without the classes that have no value."""
        metrics = self.class_metrics or {}
        return {
            index: dict(zip(metrics, values, strict=True))
            for index, values in enumerate(zip(*metrics.values(), strict=True))
            if values[0] is not None
        }


@dataclass(frozen=True, kw_only=True)
class Mistake:
    """A sample that the model gets wrong on one output."""

    row: int  # The sample's index in the dataset.
    sample: str  # The sample's file, or its location within a file or an array.
    output: str  # The output's name.
    loss: float
    expected: str  # The target, in words.
    found: str  # The prediction, in words.
    text: str | None = None  # The sample itself, if it is a text.
    severity: float = 0.0  # The task's own measure of the mistake, which ranks before the loss.


@dataclass(frozen=True, kw_only=True)
class FalseAccepts:
    """How often a model triggers at one threshold, on audio that lacks its words."""

    min_score: float
    count: int
    hours: float  # The length of that audio.
    per_hour: float


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A model's loss and metrics on a dataset."""

    samples: int  # The number of samples.
    loss: float  # The weighted sum of the outputs' losses.
    accuracy: float | None  # The mean over the outputs that have an accuracy.
    outputs: Sequence[OutputMetrics]
    mistakes: Sequence[Mistake] | None = None  # The worst first, or None if not requested.
    false_accepts: Sequence[FalseAccepts] | None = None  # If the data has long background audio.

    @property
    def losses(self) -> dict[str, float] | None:
        """The losses by output name, or None if there is only one output."""
        if len(self.outputs) <= 1:
            return None
        return {output.name: output.loss for output in self.outputs}

    @property
    def metrics(self) -> Mapping[str, float] | None:
        """The task-specific metrics, such as `ap50` or `mean_iou`, if there is only one output."""
        return self.outputs[0].metrics if len(self.outputs) == 1 else None
