"""The names under which metrics are reported, and how each one is shown and compared."""

from collections.abc import Collection, Mapping
from typing import NamedTuple


class MetricDefinition(NamedTuple):
    """How to present the metric with one key of `Evaluation.metrics`."""

    key: str
    title: str
    # Whether it ranges from 0 to 1, and higher is better. Such a metric is shown as a percentage,
    # and a task's first one decides whether training has made a model better.
    is_score: bool = False
    is_secondary: bool = False  # Whether it is a score that never decides that.
    is_count: bool = False  # Whether it is a number of samples, and no measure of quality.
    has_column: bool = False  # Whether the table of epochs shows it even if it is not a score.
    needs_all_samples: bool = False  # Whether only evaluations measure it, and steps do not.

    @property
    def may_be_main(self) -> bool:
        """Whether models are compared by it, if it is the first such metric of their task."""
        return self.is_score and not self.is_secondary


_DEFINITIONS: dict[str, MetricDefinition] = {}


def define_metric(key: str, title: str, **traits: bool) -> str:
    """Register a metric's key, and return it. `traits` are fields of `MetricDefinition`."""
    _DEFINITIONS[key] = MetricDefinition(key, title, **traits)
    return key


def get_metric_definition(key: str) -> MetricDefinition:
    return _DEFINITIONS[key]


ACCURACY = define_metric("accuracy", "accuracy", is_score=True)
EXACT_MATCH = define_metric("exact_match", "exact match", is_score=True, needs_all_samples=True)


def find_main_key(keys: Collection[str]) -> str:
    """Return the key of the metric by which classes are compared, among those that they have."""
    return next(key for key in keys if get_metric_definition(key).may_be_main)


class MetricValue(NamedTuple):
    """A measured value, with the definition of its metric."""

    definition: MetricDefinition
    value: float


def find_main_score(
    accuracy: float | None, metrics: Mapping[str, float] | None
) -> MetricValue | None:
    """Return the score that models are compared by: the task's first, or else the accuracy."""
    for key, value in (metrics or {}).items():
        if get_metric_definition(key).may_be_main:
            return MetricValue(get_metric_definition(key), value)
    return None if accuracy is None else MetricValue(get_metric_definition(ACCURACY), accuracy)
