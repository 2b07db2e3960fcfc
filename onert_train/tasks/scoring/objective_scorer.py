"""`ObjectiveScorer`: computes one objective's loss and metrics per sample, and reduces them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ...data.sampler import Sampler
from ...kernels.arrays import Array
from ..losses.labels import mean_per_sample
from ..metrics.base import ErrorAnalyzer, Metric
from ..metrics.results import Mistake, OutputMetrics
from ..objective import Objective

# The first columns of a sample's row, and likewise the first running sums.
LOSS_COLUMN = 0
WEIGHT_COLUMN = 1
LOSS_COLUMN_COUNT = 2


def make_consecutive_slices(start: int, sizes: Sequence[int]) -> list[slice]:
    """Return adjacent slices of these sizes, the first of which begins at `start`."""
    return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=start))]


class MetricSlot(NamedTuple):
    """A metric, and where its numbers are stored."""

    metric: Metric
    columns: slice  # Within a sample's row.
    sums: slice  # Within the objective's running sums.


class ObjectiveScorer:
    """Lays out an objective's loss and metrics in a row per sample, and in running sums.

    Both begin with the loss and its weight, followed by each metric's numbers. If a metric has
    `keeps_rows`, its columns and the loss's are also stored for all samples, in a *sample table*.
    """

    def __init__(self, objective: Objective, metrics: Sequence[Metric]) -> None:
        self.objective = objective
        self.loss = objective.loss
        column_counts = [metric.values_per_sample for metric in metrics]
        sum_counts = [metric.sum_count for metric in metrics]
        self.row_width = LOSS_COLUMN_COUNT + sum(column_counts)
        self.sum_count = LOSS_COLUMN_COUNT + sum(sum_counts)
        columns = make_consecutive_slices(LOSS_COLUMN_COUNT, column_counts)
        sums = make_consecutive_slices(LOSS_COLUMN_COUNT, sum_counts)
        self.slots = [MetricSlot(*entry) for entry in zip(metrics, columns, sums, strict=True)]

        stored_columns = [slot.columns for slot in self.slots if slot.metric.keeps_rows]
        self.has_table = bool(stored_columns)
        # The indices of the row's columns that the sample table stores.
        self.table_columns: Array = np.zeros(0, np.intp)
        if self.has_table:
            self.table_columns = np.r_[:LOSS_COLUMN_COUNT, *stored_columns]
        # Whether one matrix product can update all sums.
        self._sums_all_columns = not self.has_table and all(
            type(metric).accumulate is Metric.accumulate for metric in metrics
        )

    def measure(
        self,
        outputs: Sequence[Array],
        targets: Sequence[Array],
        gradients: Sequence[Array],
        rows: Array,
        discrete_output: Array | None = None,
    ) -> int:
        """Fill `rows` and `gradients`, and return the number of values in the unreduced loss.

        If the model's output is discrete, `outputs` has the scores before `discrete_output`.
        """
        losses = self.loss.compute(outputs, targets, gradients)
        sample_mask = self.objective.mask_samples(targets)
        rows[:, LOSS_COLUMN] = mean_per_sample(losses) * sample_mask
        if self.loss.ignores_targets:
            rows[:, WEIGHT_COLUMN] = self.loss.compute_sample_weights(targets) * sample_mask
        else:
            rows[:, WEIGHT_COLUMN] = sample_mask
        for metric, columns, _ in self.slots:
            if metric.compares_samples:
                continue
            if discrete_output is not None and metric.reads_discrete_output:
                metric.measure([discrete_output], targets, rows[:, columns])
            else:
                metric.measure(outputs, targets, rows[:, columns])
        return losses.size

    def score(
        self, outputs: Sequence[Array], targets: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        """Return the results of `measure` in new arrays: the rows, and the gradients."""
        rows = np.zeros((len(outputs[0]), self.row_width), outputs[0].dtype)
        gradients = [np.empty_like(output) for output in outputs]
        self.measure(outputs, targets, gradients, rows)
        return rows, gradients

    @property
    def compares_samples(self) -> bool:
        return any(slot.metric.compares_samples for slot in self.slots)

    def compare_samples(
        self, outputs: Sequence[Array], targets: Sequence[Array], rows: Array
    ) -> None:
        """Fill the columns of the metrics that need all of a dataset's samples at once."""
        for metric, columns, _ in self.slots:
            if metric.compares_samples:
                metric.measure(outputs, targets, rows[:, columns])

    def accumulate(self, sums: Array, rows: Array, weights: Array) -> None:
        """Add a batch's rows to the objective's sums. `weights` are the sample weights."""
        if self._sums_all_columns:
            sums += weights.dot(rows)
            return
        sums[:LOSS_COLUMN_COUNT] += weights @ rows[:, :LOSS_COLUMN_COUNT]
        for slot in self.slots:
            if not slot.metric.keeps_rows:
                slot.metric.accumulate(sums[slot.sums], rows[:, slot.columns], weights)

    def compute_results(self, sums: Array, table: Array) -> OutputMetrics:
        """Return the loss and metrics from the objective's sums and sample table."""
        fields: dict[str, Any] = {}
        for slot in self.slots:
            totals = (
                self._select_columns(slot, table) if slot.metric.keeps_rows else sums[slot.sums]
            )
            for name, value in slot.metric.compute_results(totals).items():
                # Several metrics may add keys to the same dictionary, such as `metrics`.
                fields[name] = fields[name] | value if name in fields else value
        fields.setdefault("class_names", self.objective.class_names)
        weight = sums[WEIGHT_COLUMN]
        return OutputMetrics(
            name=self.objective.name,
            loss_name=self.loss.name,
            loss=float(sums[LOSS_COLUMN] / weight) if weight else 0.0,
            **fields,
        )

    def iterate_mistakes(self, table: Array, sampler: Sampler) -> Iterator[Mistake]:
        """Yield each mistake that an error analyzer finds.

        A sample that does not count for the loss, such as a labelled anomaly, is listed only if it
        has a severity, which then stands in for its loss.
        """
        input_column = sampler.inputs[0].column
        dataset_rows = sampler.rows.tolist()
        for slot in self.slots:
            if not isinstance(slot.metric, ErrorAnalyzer):
                continue
            errors = map(slot.metric.describe_error, self._select_columns(slot, table))
            loss_columns = table[:, :LOSS_COLUMN_COUNT]
            for row, (loss, weight), error in zip(dataset_rows, loss_columns, errors, strict=True):
                if error is None or not (weight or error.severity):
                    continue
                severity = error.severity or 0
                yield Mistake(
                    row=row,
                    sample=input_column.locate(row),
                    output=self.objective.name,
                    loss=float(loss / weight) if weight else severity,
                    expected=error.expected,
                    found=error.found,
                    text=input_column.texts[row] if input_column.texts else None,
                    severity=float(severity),
                )

    def _select_columns(self, slot: MetricSlot, table: Array) -> Array:
        """Return the columns of the sample table that belong to one metric."""
        stored = self.table_columns
        return table[:, (stored >= slot.columns.start) & (stored < slot.columns.stop)]
