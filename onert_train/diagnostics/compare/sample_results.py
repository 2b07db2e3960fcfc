"""`SampleResults`: a model's loss and metrics for each sample, which score any resample."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...errors import DivergedError
from ...inference.evaluate import BoundModel, describe_wrong_answers, with_exact_match
from ...kernels.arrays import Array
from ...tasks.base import TaskContext
from ...tasks.metrics.class_scores import SUPPORT
from ...tasks.metrics.definitions import ACCURACY, find_main_key
from ...tasks.metrics.results import Evaluation, Mistake
from ...training.measurement import iterate_rows
from ...training.results import Observer
from .results import LOSS


class MetricKey(NamedTuple):
    """Identifies a value in both models' evaluations."""

    output: int  # The output's position, since a converter may rename it.
    metric: str
    class_name: str | None = None


class SampleResults:
    """Runs a model once on a dataset, and keeps what each sample adds to the metrics."""

    def __init__(self, context: TaskContext, observer: Observer) -> None:
        model = BoundModel(context, observer)
        self.sampler = model.select_samples(model.task, model.sampler)
        self._scoring = model.task.make_scoring(for_evaluation=True, analyze_errors=True)
        batches = []
        done = 0
        with model.executable.limit_threads():
            for rows, results in iterate_rows(model.executable, self._scoring, self.sampler):
                batches.append([np.array(values) for values in results])
                done += len(rows)
                model.report_progress(done, len(self.sampler))
        self._rows = [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]
        if not all(np.isfinite(rows).all() for rows in self._rows):
            raise DivergedError(f"the loss of {context.state.name} is not finite")
        self._weights = self.sampler.get_weights(self.sampler.rows)
        self._answers = model.check_answers(model.task, context.dataset, self.sampler, in_full=True)
        self._is_correct = np.full(len(self.sampler), np.nan)  # NaN without an answer.
        for answer in self._answers:
            self._is_correct[answer.position] = answer.is_correct

    @property
    def value_count(self) -> int:
        """The number of values that `evaluate` reads for all samples."""
        return sum(rows.size for rows in self._rows)

    def evaluate(self, positions: Array) -> Evaluation:
        """Return the metrics of the samples at these positions, which may repeat."""
        evaluation = self._scoring.make_evaluation(self._sum(positions), len(positions))
        is_correct = self._is_correct[positions]
        return with_exact_match(evaluation, is_correct[~np.isnan(is_correct)].tolist())

    def list_mistakes(self) -> list[Mistake]:
        """Return the mistakes on all samples, the worst first."""
        sums = self._sum(np.arange(len(self.sampler)))
        mistakes = self._scoring.list_mistakes(sums, self.sampler)
        return list(describe_wrong_answers(mistakes, self._answers, self.sampler))

    def _sum(self, positions: Array) -> Array:
        sums = self._scoring.make_sums(len(positions))
        results = [rows[positions] for rows in self._rows]
        self._scoring.accumulate(sums, results, self._weights[positions], np.arange(len(positions)))
        return sums


_Values = Mapping[MetricKey, float]


def pair_values(old: Evaluation, new: Evaluation) -> tuple[_Values, _Values]:
    """Return the values of both evaluations. A class that only one has scores 0 in the other."""
    old_values = _list_values(old, new)
    new_values = _list_values(new, new)
    zeros = {key: 0.0 for key in (*old_values, *new_values) if key.class_name is not None}
    return {**zeros, **old_values}, {**zeros, **new_values}


def _list_values(evaluation: Evaluation, reference: Evaluation) -> _Values:
    """Return each output's metrics, and the main metric of each class that has samples.

    Classes are paired with those of `reference` by name or, if no name is in both, by index.
    """
    values = {}
    for position, output in enumerate(evaluation.outputs):
        overall = {**(output.metrics or {}), ACCURACY: output.accuracy, LOSS: output.loss}
        for metric, value in overall.items():
            if value is not None:
                values[MetricKey(position, metric)] = value
        if not output.class_metrics:
            continue
        metric = find_main_key(output.class_metrics)
        named = reference.outputs[position]
        if set(output.class_names).intersection(named.class_names):
            named = output
        for index, by_metric in output.group_by_class().items():
            if by_metric.get(SUPPORT, 1):
                key = MetricKey(position, metric, named.get_class_name(index))
                values[key] = by_metric[metric] or 0.0
    return values
