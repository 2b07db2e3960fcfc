"""`Metric` and `ErrorAnalyzer`, the extension points for measuring a model and listing mistakes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...kernels.arrays import Array


class Metric:
    """A measure of a model's quality, such as the accuracy. It holds no running state.

    `measure` writes a row of numbers for each sample, `accumulate` adds the rows to running sums,
    and `compute_results` turns the sums into results. Sums can be added across batches and ranks.

    A subclass sets the two sizes, and implements `measure` and `compute_results`:

        MAX_ERROR = define_metric("max_error", "mean of the largest errors")

        class MaxError(Metric):
            values_per_sample = 2
            sum_count = 2

            def measure(self, outputs, targets, out):
                out[:, 0] = abs(outputs[0] - targets[0]).max(axis=1)
                out[:, 1] = 1

            def compute_results(self, sums):
                return {"metrics": {MAX_ERROR: float(sums[0] / sums[1])}}
    """

    values_per_sample: int  # The length of the row that `measure` writes for each sample.
    sum_count: int  # The number of running sums.

    # If the model's output is discrete, such as an ArgMax: whether `measure` gets that output in
    # place of the scores before it.
    reads_discrete_output = False
    # Whether `compute_results` gets the rows of all samples in place of sums. A metric that ranks
    # samples, such as the AUC, needs this. Its `sum_count` is 0.
    keeps_rows = False
    # Whether `measure` gets all of a dataset's samples at once, as a search for neighbours needs.
    # That is only for evaluations, beside a loss that spans the batch.
    compares_samples = False

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        """Fill `out`, of shape (samples, values_per_sample). This runs in the worker threads.

        The arguments are those of the loss, so `outputs` are logits if it applies an activation.
        """
        raise NotImplementedError

    def accumulate(self, sums: Array, rows: Array, weights: Array) -> None:
        """Add a batch's rows to `sums`. `weights` are the dataset's sample weights."""
        sums += weights @ rows

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        """Return the results, keyed by the fields of `OutputMetrics` that they go into."""
        raise NotImplementedError


class ErrorDescription(NamedTuple):
    """What is wrong with the prediction for one sample."""

    expected: str  # The target, in words.
    found: str  # The prediction, in words.
    severity: float | None = None  # Mistakes are sorted by this, and then by their loss.


class ErrorAnalyzer(Metric):
    """Finds and describes the samples that a model gets wrong, for `--mistakes`.

    A subclass sets `values_per_sample`, and implements `measure` and `describe_error`:

        class SignAnalyzer(ErrorAnalyzer):
            values_per_sample = 2

            def measure(self, outputs, targets, out):
                out[:, 0] = targets[0][:, 0]
                out[:, 1] = outputs[0][:, 0]

            def describe_error(self, row):
                target, output = row
                if target * output >= 0:
                    return None
                return ErrorDescription(f"{target:+.3g}", f"{output:+.3g}")
    """

    sum_count = 0
    keeps_rows = True

    def describe_error(self, row: Array) -> ErrorDescription | None:
        """Describe a sample's mistake from its row of `measure`. Return None if it is correct."""
        raise NotImplementedError

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        return {}


class MetricErrorAnalyzer(ErrorAnalyzer):
    """An analyzer that reuses a metric's `measure`. Subclasses implement `describe_error`."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self.values_per_sample = metric.values_per_sample
        self.compares_samples = metric.compares_samples

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        self._metric.measure(outputs, targets, out)


class HighestLossAnalyzer(ErrorAnalyzer):
    """Lists every sample by its loss, for outputs that are never simply right or wrong.

    It measures nothing, and reports each sample as a mistake with an empty description.
    """

    values_per_sample = 0

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        pass

    def describe_error(self, row: Array) -> ErrorDescription | None:
        return ErrorDescription("", "")
