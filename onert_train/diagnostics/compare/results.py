"""The results of `compare`, as the public API returns them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...tasks.metrics.definitions import get_metric_definition

LOSS = "loss"


@dataclass(frozen=True, kw_only=True)
class MetricChange:
    """One metric of both models, overall or for one class."""

    metric: str  # Its key, such as "accuracy", or "loss".
    output: str
    class_name: str | None = None
    samples: int | None = None  # Of the class, if they are counted.
    old: float
    new: float
    # In points for a score from 0 to 1, and else in percent of the old value.
    change: float
    interval: tuple[float, float]  # The 95% confidence interval of `change`.
    is_gated: bool  # Whether `max_drop` applies to it.
    has_failed: bool

    @property
    def is_score(self) -> bool:
        """Whether it ranges from 0 to 1, and higher is better. Otherwise lower is better."""
        return is_score(self.metric)

    @property
    def title(self) -> str:
        return LOSS if self.metric == LOSS else get_metric_definition(self.metric).title


def is_score(key: str) -> bool:
    return key != LOSS and get_metric_definition(key).is_score


@dataclass(frozen=True, kw_only=True)
class ChangedSample:
    """A sample on which the two models differ."""

    sample: str  # Its file, or its location within a file or an array.
    text: str | None
    output: str
    expected: str
    old: str | None  # What the old model wrongly found, in words. None if it was correct.
    new: str | None
    is_worse: bool


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`."""

    samples: int  # The number of samples.
    old_size: int  # Of the file, in bytes.
    new_size: int
    max_drop: float
    metrics: Sequence[MetricChange]  # Overall. Each output's main metric comes first.
    classes: Sequence[MetricChange]  # The main metric of each class.
    changed: Sequence[ChangedSample]  # The worse ones first, and in each group the largest change.

    @property
    def failures(self) -> list[MetricChange]:
        """The metrics and classes that have fallen by more than `max_drop`."""
        return [change for change in (*self.metrics, *self.classes) if change.has_failed]

    @property
    def passed(self) -> bool:
        return not self.failures
