"""The reconstruction objective, which trains an autoencoder on the normal samples.

An objective is a loss with its targets and metrics. A feed converts a column (one input or target
of all samples) to batches. A `Field` is the key of a feed, and a `Port` is an input or output of
the model.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...data.arrays.feed import ArrayFeed
from ...data.columns import ArrayColumn, Column
from ...data.feed import BatchIndex, Feed
from ...data.ports import Port
from ...data.sampler import Field, Sampler
from ...errors import DataError, SettingsError
from ...graph.ir import format_shape
from ...kernels.arrays import Array, Shape
from ...messages import Notifier
from ...state import ModelState
from ..base import TaskContext
from ..inputs.normalization import SCALING_FLAGS
from ..inputs.range_checks import sample_values
from ..metrics.base import ErrorAnalyzer
from ..metrics.regression import make_regression_metrics
from ..objective import FedObjective, Feeds, target_field
from ..outputs.description import OutputInfo
from ..regress.objective import RegressionObjective, choose_regression_loss
from .labels import ANOMALY, NORMAL, are_anomalies, make_anomaly_labels, read_anomaly_flags
from .metrics import AnomalyAUC, ReconstructionErrorAnalyzer

# The inputs that an output from 0 to 1 can reconstruct, with some tolerance.
_MIN_UNIT_INPUT = -0.05
_MAX_UNIT_INPUT = 1.05


@dataclass(frozen=True, eq=False, kw_only=True)
class ReconstructionObjective(RegressionObjective):
    """Regression of an output on the model's input. Its second target is the anomaly label."""

    input_field: Field
    label_field: Field

    def make_feeds(self, targets: Mapping[Field, Column], inputs: Feeds) -> dict[Field, Feed]:
        """Return two target feeds: the model's input in the output's shape, and the labels."""
        input_feed = inputs[self.input_field]
        label_column = next(iter(targets.values()), None)
        labels = make_anomaly_labels(label_column, len(input_feed.column))
        origin = input_feed.column.origin if label_column is None else label_column.origin
        return {
            self.fields[0]: _ReshapedFeed(input_feed, self.ports[0].sample_shape),
            self.label_field: ArrayFeed(ArrayColumn(labels, origin), ()),
        }

    def mask_samples(self, targets: Sequence[Array]) -> Array:
        """Leave anomalies out of the loss, since a good model has a large error on them."""
        _, labels = targets
        return np.asarray(labels != ANOMALY)

    def make_error_analyzers(self) -> Sequence[ErrorAnalyzer]:
        return [ReconstructionErrorAnalyzer(AnomalyAUC(reads_logits=bool(self.loss.activation)))]

    def select_training_samples(self, sampler: Sampler, notifier: Notifier) -> Sampler:
        """Return the samples that are not labelled as anomalies."""
        is_anomaly = are_anomalies(self._read_labels(sampler))
        if is_anomaly.all():
            raise DataError("all training samples are labelled as anomalies; 0 marks a normal one")
        if count := np.count_nonzero(is_anomaly):
            notifier.info(
                f"{count:,} training samples are labelled as anomalies, and are left out."
            )
        return sampler.subset(~is_anomaly)

    def read_sample_classes(self, sampler: Sampler) -> Array | None:
        """Return the anomaly labels, if there are both normal samples and anomalies."""
        labels = self._read_labels(sampler)
        has_both = NORMAL in labels and ANOMALY in labels
        return labels.astype(np.intp) if has_both else None

    def _read_labels(self, sampler: Sampler) -> Array:
        return sampler.feeds[self.label_field].read(BatchIndex(sampler.rows))


class _ReshapedFeed(Feed):
    """The samples of another feed, in another shape of the same size."""

    def __init__(self, feed: Feed, shape: Shape) -> None:
        self._feed = feed
        self.column = feed.column
        self.shape = shape
        self.dtype = feed.dtype

    def fill(self, batch: BatchIndex, out: Array) -> None:
        self._feed.fill(batch, out.reshape(len(out), *self._feed.shape))


def find_reconstruction_output(state: ModelState, outputs: Sequence[int]) -> int | None:
    """Return the first of the output tensors that has as many elements as the first input."""
    sizes = {index: math.prod(shape) for index, shape in state.report.shapes.items()}
    for index in outputs:
        if sizes.get(index) == sizes[state.graph.inputs[0]]:
            return index
    return None


def require_whole_samples(feed: Feed) -> None:
    """Refuse samples that are longer than the model's input, and would run as several windows."""
    if feed.part_counts is not None and feed.part_counts.max() > 1:
        longest = feed.column.locate(int(feed.part_counts.argmax()))
        raise DataError(
            f"{longest} is longer than the input, and --task reconstruct cannot score such a "
            "clip; cut the clips to the input's length"
        )


def make_reconstruction(context: TaskContext, output: OutputInfo, inputs: Feeds) -> FedObjective:
    """Return the objective that trains an output to reproduce the model's first input."""
    port = output.port
    input_field, input_feed = next(iter(inputs.items()))
    loss = choose_regression_loss(output)
    require_whole_samples(input_feed)
    _require_same_size(input_feed, port)
    is_smoke_run = bool(context.synthetic_samples)
    if output.head.activation and isinstance(input_feed, ArrayFeed) and not is_smoke_run:
        _require_unit_range(input_feed, port)
    if output.targets is not None and read_anomaly_flags(output.targets) is None:
        context.notifier.info(
            f"The labels of {output.targets.origin} are not used. For an AUC they must be 0 for "
            "normal and 1 for an anomaly, or name a class 'normal' or 'good'."
        )
    label_field = Field("target", port.index, "anomaly labels")
    auc = AnomalyAUC(reads_logits=bool(loss.activation))
    objective = ReconstructionObjective(
        name=port.name,
        ports=[port],
        fields=[target_field(port), label_field],
        loss=loss,
        evaluation_metrics=[*make_regression_metrics(loss), auc],
        vector_axis=loss.encoding.classes,
        input_field=input_field,
        label_field=label_field,
    )
    targets = {} if output.targets is None else {label_field: output.targets}
    return objective, objective.make_feeds(targets, inputs)


def _require_same_size(input_feed: Feed, output: Port) -> None:
    """Refuse an input that is not made of as many floats as the output has."""
    is_same_size = math.prod(input_feed.shape) == math.prod(output.sample_shape)
    if not is_same_size or input_feed.dtype.kind != "f":
        raise SettingsError(
            f"--task reconstruct needs an output like the input {format_shape(input_feed.shape)}, "
            f"but '{output.name}' is {format_shape(output.sample_shape)}"
        )


def _require_unit_range(input_feed: ArrayFeed, output: Port) -> None:
    """Refuse inputs that an output with a sigmoid or softmax can never reproduce."""
    values = sample_values(input_feed)
    if values.min() < _MIN_UNIT_INPUT or values.max() > _MAX_UNIT_INPUT:
        raise DataError(
            f"'{output.name}' gives 0 to 1, but the inputs from {input_feed.column.origin} range "
            f"from {values.min():.3g} to {values.max():.3g}; give {SCALING_FLAGS}"
        )
