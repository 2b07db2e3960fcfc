"""The mean absolute error and the root mean squared error."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...kernels.arrays import Array
from ..losses.builtin import BuiltInLoss
from ..losses.labels import mean_per_sample
from .base import Metric
from .definitions import define_metric

MAE = define_metric("mae", "mean absolute error")
RMSE = define_metric("rmse", "RMS error")


class RegressionErrors(Metric):
    """The MAE and the RMSE, in the units of the targets.

    A sample's row has its absolute error, its squared error, and the fraction that is not ignored.
    """

    values_per_sample = 3
    sum_count = 3

    def __init__(self, ignore_label: int | None) -> None:
        # No target is equal to NaN, so NaN ignores nothing.
        self._ignored_value = np.nan if ignore_label is None else ignore_label

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        mask = targets[0] != self._ignored_value
        errors = (outputs[0].reshape(targets[0].shape) - targets[0]) * mask
        out[:, 0] = mean_per_sample(abs(errors))
        out[:, 1] = mean_per_sample(errors**2)
        out[:, 2] = mean_per_sample(mask)

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        absolute_error, squared_error, weight = sums.tolist()
        weight = weight or 1
        return {"metrics": {MAE: absolute_error / weight, RMSE: (squared_error / weight) ** 0.5}}


def make_regression_metrics(loss: BuiltInLoss) -> list[Metric]:
    """Return the MAE and RMSE, unless the loss reads logits or only a vector's direction."""
    if loss.activation or loss.definition.compares_vectors:
        return []
    return [RegressionErrors(loss.encoding.ignore_label)]
