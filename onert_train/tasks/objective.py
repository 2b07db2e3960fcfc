"""`Objective`: one term of the total loss, with its targets and metrics.

A feed converts a column (one input or target of all samples) to batches. A `Field` is the key of a
feed, and a `Sampler` is a set of rows with their feeds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..data.columns import Column
from ..data.feed import Feed
from ..data.ports import Port
from ..data.sampler import Field, Sampler
from ..errors import DataError
from ..kernels.arrays import Array
from ..messages import Notifier
from ..settings import ClassWeights
from ..state import ModelState
from .losses.base import Loss
from .metrics.base import ErrorAnalyzer, HighestLossAnalyzer, Metric
from .probe import Probe

Feeds = Mapping[Field, Feed]


@dataclass(frozen=True, eq=False, kw_only=True)
class Objective:
    """A loss and metrics on some of a model's outputs.

    A task subclasses it and implements `make_feed`. The other methods have defaults.
    """

    name: str
    ports: Sequence[Port]  # The outputs that it reads.
    fields: Sequence[Field]  # Its targets.
    loss: Loss
    weight: float = 1.0
    task_name: str | None = None  # None for a user's loss function or a teacher's outputs.
    metrics: Sequence[Metric] = ()  # Measured in every training step and evaluation.
    evaluation_metrics: Sequence[Metric] = ()  # Measured only in evaluations.
    class_names: Sequence[str] = ()

    # The operators of the model's heads, if it has several heads, as a detector does.
    head_operators: Sequence[int] = ()
    frozen_operators: Sequence[int] = ()  # The operators whose constants must not train.
    # By the tensor of a layer's weights or bias: which of its output channels must not train.
    frozen_channels: Mapping[int, Array] = field(default_factory=dict)
    # For each discrete output, such as an ArgMax, the tensors that hold its scores.
    score_tensors: Mapping[int, Sequence[int]] = field(default_factory=dict)

    @property
    def class_count(self) -> int:
        return len(self.class_names)

    @property
    def has_class_labels(self) -> bool:
        """Whether each sample has one class, with a loss that takes label smoothing."""
        return False

    @property
    def takes_class_weights(self) -> bool:
        """Whether each sample has one class, with a loss that can weigh the classes."""
        return False

    @property
    def takes_min_score(self) -> bool:
        """Whether its metrics or mistakes depend on `--min-score`."""
        return False

    @property
    def no_flip_reason(self) -> str | None:
        """Why the targets cannot be mirrored with their image, if they cannot."""
        return None

    @property
    def allows_noise(self) -> bool:
        """Whether the targets of audio stay right at another level and with noise mixed in."""
        return False

    @property
    def may_forget(self) -> bool:
        """Whether the loss leaves out classes of the model, which only small changes keep."""
        return False

    @property
    def trains_only_heads(self) -> bool:
        """Whether, unless the user selects layers, the backbone must stay as it is."""
        return False

    @property
    def label_output(self) -> int:
        """The output under which the model's file stores the class names."""
        return self.ports[0].index

    def make_feed(self, column: Column, inputs: Feeds) -> Feed:
        """Check a column of targets, and return the feed that converts it for the loss.

        `inputs` are the feeds of the same samples' inputs. Targets that lie on an image, as boxes
        do, take their framing from there.
        """
        raise NotImplementedError

    def make_feeds(self, targets: Mapping[Field, Column], inputs: Feeds) -> dict[Field, Feed]:
        """Return the feeds of all its targets for another dataset, such as the validation data."""
        if any(field not in targets for field in self.fields):
            raise DataError(f"there is no target for the output '{self.name}'")
        return {field: self.make_feed(targets[field], inputs) for field in self.fields}

    def mask_samples(self, targets: Sequence[Array]) -> Array | int:
        """Return 1 for each sample that counts for the loss, and 0 if only metrics use it."""
        return 1

    def average_windows(self, windows: Array, counts: Array) -> Array:
        """Return one output per sample, for long samples (audio) that ran in several windows.

        `windows` has the outputs of all windows in order, and `counts` each sample's number of
        them.
        """
        return average_groups(windows, counts)

    def choose_lr_factor(self, probe: Probe) -> float:
        """Return a factor on the automatic learning rate, for a model with something to lose."""
        return 1.0

    def make_error_analyzers(self) -> Sequence[ErrorAnalyzer]:
        """Return what describes each sample's mistake for `--mistakes`."""
        return [HighestLossAnalyzer()]

    def make_report_metrics(self, top_k: int) -> Sequence[Metric]:
        """Return the metrics that only a full evaluation measures, such as a confusion matrix."""
        return ()

    def select_training_samples(self, sampler: Sampler, notifier: Notifier) -> Sampler:
        """Return the samples that should be trained on."""
        return sampler

    def for_training(
        self, sampler: Sampler, label_smoothing: float, class_weights: ClassWeights
    ) -> Self:
        """Return the objective for training steps. Validation keeps the plain loss."""
        return self

    def with_balanced_metrics(self) -> Self:
        """Return the objective with a main metric in which all classes count the same."""
        return self

    def compute_baseline_loss(self, sampler: Sampler) -> float | None:
        """Return the loss of always predicting the mean, if there is no accuracy to go by."""
        return None

    def read_sample_classes(self, sampler: Sampler) -> Array | None:
        """Return each sample's class, if it has exactly one. Stratified splits use these."""
        return None

    def find_absent_classes(self, sampler: Sampler) -> list[int]:
        """Return the classes that no sample has, and that the loss would therefore suppress."""
        return []

    def make_distillation_loss(self) -> Loss | None:
        """Return a distillation loss of its own that keeps the absent classes, if it has one.

        Its outputs are this objective's, and its targets are those outputs of the starting model.
        """
        return None

    def annotate(self, state: ModelState) -> ModelState:
        """Return the model with what its file should remember, such as the class names."""
        return state


FedObjective = tuple[Objective, Feeds]
"""An objective with the feeds of its targets in the first dataset."""


def average_groups(rows: Array, counts: Array) -> Array:
    """Return the mean of each group of consecutive rows. `counts` has the groups' sizes."""
    totals = np.add.reduceat(rows, np.cumsum(counts) - counts)
    return np.asarray(totals / counts.reshape(-1, *[1] * (rows.ndim - 1)), rows.dtype)


def target_field(port: Port) -> Field:
    """Return the field that holds the targets of an output."""
    return Field("target", port.index)
