"""The reconstruction error, and how well it separates anomalies from normal samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...kernels.arrays import Array
from ...kernels.special import logistic
from ..losses.labels import mean_per_sample
from ..metrics.base import ErrorDescription, Metric, MetricErrorAnalyzer
from ..metrics.definitions import define_metric
from .labels import ANOMALY, NORMAL, UNLABELLED

AUC = define_metric("auc", "AUC", is_score=True, needs_all_samples=True)


def compute_reconstruction_errors(outputs: Array, inputs: Array) -> Array:
    """Return each sample's mean squared error, which is its anomaly score."""
    return mean_per_sample(np.square(outputs.reshape(inputs.shape) - inputs))


class AnomalyAUC(Metric):
    """The area under the ROC curve: the chance that an anomaly outscores a normal sample.

    A sample's row has its reconstruction error and its anomaly label.
    """

    values_per_sample = 2
    sum_count = 0
    keeps_rows = True

    def __init__(self, reads_logits: bool) -> None:
        self._reads_logits = reads_logits

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        inputs, labels = targets
        reconstructions = logistic(outputs[0]) if self._reads_logits else outputs[0]
        out[:, 0] = compute_reconstruction_errors(reconstructions, inputs)
        out[:, 1] = labels

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        """Return the AUC, or nothing unless both labels occur. `sums` has every sample's row."""
        errors, labels = sums.T
        normal_errors = np.sort(errors[labels == NORMAL])
        anomaly_errors = errors[labels == ANOMALY]
        if not (len(normal_errors) and len(anomaly_errors)):
            return {}
        # Count the normal samples below each anomaly. A tie counts as half.
        below = np.searchsorted(normal_errors, anomaly_errors, "left")
        below_or_tied = np.searchsorted(normal_errors, anomaly_errors, "right")
        return {"metrics": {AUC: float((below + below_or_tied).mean() / 2 / len(normal_errors))}}


class ReconstructionErrorAnalyzer(MetricErrorAnalyzer):
    """Lists every sample by its reconstruction error, from the rows of `AnomalyAUC`."""

    def describe_error(self, row: Array) -> ErrorDescription | None:
        error, label = row
        if label == UNLABELLED:
            expected = ""
        elif label == NORMAL:
            expected = "normal"
        else:
            expected = "an anomaly"
        return ErrorDescription(expected, f"an error of {error:.4g}", severity=float(error))
