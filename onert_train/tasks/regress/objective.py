"""The regression objective.

An objective is a loss with its targets and metrics. A feed converts a column (one input or target
of all samples) to batches.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...analysis.output_bounds import find_output_bounds
from ...data import synthetic
from ...data.arrays.feed import ArrayFeed
from ...data.columns import Column
from ...data.feed import BatchIndex, Feed
from ...data.labels import encode_labels
from ...data.sampler import Sampler
from ...data.targets import ClassAxis, LabelFeed, get_default_class_axis, make_target_feed
from ...errors import DataError, SettingsError
from ...kernels.arrays import Array
from ..base import TaskContext
from ..inputs.range_checks import sample_values
from ..losses.builtin import LOSSES, BuiltInLoss, choose_activation
from ..losses.labels import LabelEncoding
from ..metrics.base import ErrorAnalyzer, ErrorDescription
from ..metrics.regression import make_regression_metrics
from ..objective import FedObjective, Feeds, Objective, target_field
from ..outputs.activations import to_probabilities
from ..outputs.description import OutputInfo

_DEFAULT_LOSS = "mse"


# The squared error that even a perfect model would have, as a share of the targets' variance.
_MAX_UNREACHABLE_SHARE = 0.05
_MAX_UNREACHABLE_SHARE_WITH_LOSS = 0.9
_MIN_CHECKED_VALUES = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class RegressionObjective(Objective):
    """The loss and metrics of one output whose targets are numbers."""

    loss: BuiltInLoss
    vector_axis: ClassAxis  # The axis along which the cosine distance compares vectors.

    def make_feed(self, column: Column, inputs: Feeds) -> Feed:
        return make_target_feed(encode_labels(column, ()), self.ports[0], self.vector_axis)

    def make_error_analyzers(self) -> Sequence[ErrorAnalyzer]:
        return [_LargestErrorAnalyzer(self.loss)]

    def compute_baseline_loss(self, sampler: Sampler) -> float | None:
        """Return the loss of always predicting the mean, or None with logits or ignored labels."""
        if self.loss.ignores_targets or self.loss.activation:
            return None
        targets = sampler.feeds[self.fields[0]].read(BatchIndex(sampler.rows))
        means = np.broadcast_to(targets.mean(axis=0), targets.shape)
        return float(self.loss.compute([means], [targets], [np.empty_like(targets)]).mean())


class _LargestErrorAnalyzer(ErrorAnalyzer):
    """Shows the target and the prediction of each sample's element with the largest error."""

    values_per_sample = 2

    def __init__(self, loss: BuiltInLoss) -> None:
        self._loss = loss

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        encoding = self._loss.encoding
        expected = encoding.classes.view(targets[0])
        predicted = encoding.classes.view(outputs[0])
        if self._loss.activation:
            predicted = to_probabilities(predicted, self._loss.activation, axis=2)
        mask = encoding.make_mask(expected)
        if mask is not None:
            predicted = np.where(mask, predicted, expected)  # An ignored target has no error.
        expected = expected.reshape(len(out), -1)
        predicted = predicted.reshape(len(out), -1)
        largest_error = (np.arange(len(out)), abs(predicted - expected).argmax(axis=1))
        out[:, 0] = expected[largest_error]
        out[:, 1] = predicted[largest_error]

    def describe_error(self, row: Array) -> ErrorDescription | None:
        expected, predicted = row
        if expected == predicted:
            return None
        return ErrorDescription(f"{expected:.5g}", f"{predicted:.5g}")


def choose_regression_loss(output: OutputInfo, ignore_label: int | None = None) -> BuiltInLoss:
    """Return the loss that the user named for an output, or else the mean squared error."""
    name = output.loss if isinstance(output.loss, str) else _DEFAULT_LOSS
    activation = choose_activation(name, output.head.activation or "logistic")
    if LOSSES[name].compares_vectors:
        ignore_label = None  # Single elements of a vector cannot be left out.
    vector_axis = get_default_class_axis(output.port.step_shape)
    return BuiltInLoss(name, LabelEncoding(vector_axis, ignore_label=ignore_label), activation)


def make_regression(output: OutputInfo, context: TaskContext) -> FedObjective:
    """Return a regression objective for an output. A smoke run gets random targets."""
    port = output.port
    loss = choose_regression_loss(output, context.settings.ignore_label)
    vector_axis = loss.encoding.classes
    if loss.definition.compares_vectors and vector_axis.size == 1:
        raise SettingsError(
            f"the loss {loss.name} compares vectors, but '{port.name}' has single numbers"
        )
    column = output.targets
    if column is None:
        column = synthetic.make_random_targets(
            port, context.synthetic_samples, context.settings.seed, is_binary=False
        )
    field = target_field(port)
    objective = RegressionObjective(
        name=port.name,
        ports=[port],
        fields=[field],
        loss=loss,
        evaluation_metrics=make_regression_metrics(loss),
        vector_axis=vector_axis,
    )
    feed = objective.make_feed(column, {})
    if output.targets is not None and not (loss.definition.compares_vectors or output.discrete):
        _require_reachable_targets(feed, output, context)
    return objective, {field: feed}


def _require_reachable_targets(feed: Feed, output: OutputInfo, context: TaskContext) -> None:
    """Refuse targets that lie beyond the output's last activation or clip.

    A user who names the loss is stopped only if most of the targets' variance is out of reach.
    """
    low, high = find_output_bounds(context.state.graph, output.port.index)
    is_unbounded = math.isinf(low) and math.isinf(high)
    if is_unbounded or context.settings.allow_worse or not isinstance(feed, ArrayFeed):
        return
    if not len(feed.column) or isinstance(feed, LabelFeed):
        return
    targets = sample_values(feed).astype(np.float64)
    targets = targets[targets != context.settings.ignore_label]
    if targets.size < _MIN_CHECKED_VALUES:
        return
    unreachable_error = np.mean((targets - targets.clip(low, high)) ** 2)
    max_share = _MAX_UNREACHABLE_SHARE_WITH_LOSS if output.loss else _MAX_UNREACHABLE_SHARE
    if unreachable_error > max_share * targets.var():
        raise DataError(
            f"{feed.column.origin} has targets from {targets.min():.4g} to {targets.max():.4g}, "
            f"but the output '{output.port.name}' can only give {low:.4g} to {high:.4g}. Scale the "
            "targets to that range, or give --ignore-label for a void label"
        )
