"""Inputs, losses and metrics for one job."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar

import numpy as np

from ..data.columns import Column, Notify
from ..data.given import Data, contents_of
from ..data.ports import Port, Ports, assign
from ..data.source import Feed, Field, Pick, Source, count_samples
from ..errors import DataError, SettingsError
from ..kernels.arrays import Array, blocks
from ..settings import LossChoice, Settings, TaskName
from ..state import ModelState
from .feeding import Feeding
from .losses import BuiltInLoss
from .naming import listing
from .objective import Objective
from .scoring import Scoring


@dataclass(frozen=True, eq=False)
class Task:
    ports: Ports
    feeding: Feeding | None  # None if the job feeds the model itself.
    objectives: Sequence[Objective]
    target_names: Mapping[int, Sequence[str]]  # What data may call each field of targets.
    is_synthetic: bool = False
    recovers: bool = False  # Its teacher is the same network, in more bits.

    merges_late: ClassVar[bool] = False  # Adapters stay beside the file's weights until the end.

    @property
    def _feeding(self) -> Feeding:
        assert self.feeding is not None
        return self.feeding

    @property
    def batch(self) -> int:
        """The samples in one run of the file."""
        return self.ports.batch

    @property
    def outputs(self) -> list[int]:
        return [port.index for port in self.ports.outputs]

    @property
    def judging(self) -> "Task":
        """The task that evaluations measure."""
        return self

    @property
    def leading(self) -> "Task":
        """The one that speaks for it on the training data, without what only helps."""
        return self

    @property
    def job(self) -> TaskName | None:
        """None if the outputs have different ones, or a function for a loss."""
        first, *others = {objective.job for objective in self.judging.objectives}
        return None if others else first

    @property
    def heads(self) -> list[int]:
        return [index for objective in self.objectives for index in objective.heads]

    @property
    def fixed(self) -> list[int]:
        return [index for objective in self.objectives for index in objective.fixed]

    @property
    def scored(self) -> list[int]:
        """The tensors where gradients start."""
        ahead = {i: own for o in self.objectives for i, own in o.decisions.items()}
        return [tensor for index in self.outputs for tensor in ahead.get(index, [index])]

    @property
    def steps(self) -> int:
        """The runs of the file that a sample takes."""
        return self.ports.timing.steps if self.ports.timing else 1

    def runs_of(self, source: Source) -> float:
        """The runs of the file that a sample takes on average."""
        return self.steps

    def figures_per_sample(self, source: Source) -> float:
        """The predictions that a sample's loss is the mean of, if each sample takes long."""
        return 1

    def own_settings(self, source: Source, settings: Settings) -> dict[str, Any] | None:
        """By name, if the job chooses more than its `Habit` can say."""
        return None

    @property
    def scaling(self) -> dict[str, object]:
        given = {"input_mean": self._feeding.mean, "input_std": self._feeding.std}
        return {name: np.ravel(v).tolist() for name, v in given.items() if v is not None}

    @property
    def loss_names(self) -> dict[str, str]:
        return {objective.name: objective.loss.name for objective in self.objectives}

    @property
    def loss_choice(self) -> LossChoice | Mapping[str, LossChoice] | None:
        """The value of `--loss` that leaves nothing to guess."""
        choices = {objective.name: objective.loss.choice for objective in self.leading.objectives}
        first, *others = choices.values()
        is_one = all(other == first and not callable(other) for other in others)
        return first if is_one else {name: own for name, own in choices.items() if own}

    @property
    def unexplained_input(self) -> Port | None:
        """The only input, if it takes floats and nothing in the model says of which range."""
        (port, *others), expected = self.ports.inputs, self._feeding.expected
        is_float = port.tensor.is_real and not port.tensor.quantization
        return port if is_float and not others and not any(expected[port.index]) else None

    def remembered_by(self, state: ModelState) -> ModelState:
        """The model with this task's class names and input scaling."""
        names = {i: names for o in self.objectives for i, names in o.learned_names().items()}
        colours = {o.ports[0].index: o.colours for o in self.objectives if o.colours}
        return state.remembering(names, self._feeding.learned, colours)

    def bind(self, data: Data) -> Source:
        """Further data, fitted as the first was."""
        try:
            feeds = self._feeding.feeds(data)
        except DataError as error:
            steps = f". Like the training data, it must have {self.steps} time steps"
            raise DataError(f"{error}{steps * (self.steps > 1)}") from None
        columns = target_columns(self.target_names, data, self.job != "reconstruct")
        for objective in self.objectives:
            feeds |= objective.feeds(columns, feeds)
        return source_of(feeds, data)

    def counting(self, source: Source, notify: Notify) -> Source:
        """Without the samples that count for no loss, so that they take no place in a batch."""
        is_selective = all(objective.loss.is_selective for objective in self.objectives)
        if source.sample_weights is None and not is_selective:
            return source
        scoring, counts = self.scoring(), source.weights(source.rows) > 0
        elements = max((np.prod(source.feeds[field].shape) for field in scoring.fields), default=1)
        # Targets that are drawn anew for each step may count the next time.
        for block in (
            () if source.fetch else blocks(len(source), max(1, (1 << 18) // int(elements)))
        ):
            counts[block] = np.any(scoring.shares(source, Pick(source.rows[block])), axis=0)
        if not counts.any():
            raise DataError("no sample counts: each has the ignored label or the weight 0")
        if left_out := len(source) - np.count_nonzero(counts):
            notify(f"{left_out:,} of {len(source):,} samples count for no loss and are left out.")
        return source.subset(counts)

    def learnable(self, source: Source, notify: Notify) -> Source:
        return self.objectives[0].learnable(source, notify)

    def scoring(self, top_k: int | None = None, **more: bool) -> Scoring:
        return Scoring(self.ports, self.objectives, top_k, **more)

    def for_training(self, source: Source, settings: Settings) -> "Task":
        objectives = [objective.for_training(source, settings) for objective in self.objectives]
        built_in = [o.loss for o in objectives if isinstance(o.loss, BuiltInLoss)]
        if settings.label_smoothing and not any(loss.smoothing for loss in built_in):
            raise SettingsError("--label-smoothing needs a cross-entropy loss")
        if settings.class_weights and not any(loss.class_weights for loss in built_in):
            raise SettingsError("--class-weights needs class labels and a built-in loss")
        return replace(self, objectives=objectives)

    def loss_of_zeros(self, source: Source) -> float:
        """As logits, zeros make all classes equally likely. A user's function may not take them."""
        if not all(isinstance(objective.loss, BuiltInLoss) for objective in self.objectives):
            return math.inf
        total = 0.0
        for objective, row in product(self.objectives, source.rows.reshape(-1, 1)):
            zeros, gradient = np.zeros((2, 1, *objective.ports[0].sample_shape), np.float32)
            targets = [source.feeds[field].read(Pick(row)) for field in objective.fields]
            values = objective.loss.compute([zeros], targets, [gradient])
            total += objective.weight * float(values.mean())
        return total / len(source)

    def missing(self, source: Source) -> str | None:
        """A warning, if training on the source would leave classes out."""
        objective, labels = self.objectives[0], self.strata(source)
        count, names = objective.class_count, objective.class_names
        if labels is None or objective.loss.is_selective or not count:
            return None
        if not len(absent := np.flatnonzero(np.bincount(labels, minlength=count) == 0)):
            return None
        shown = listing(names[index] if names else index for index in absent.tolist())
        return (
            f"Warning: the training data has no sample of {len(absent):,} of the {count:,} classes "
            f"({shown}), so the model learns not to give them."
        )

    def strata(self, source: Source) -> Array | None:
        return self.objectives[0].strata(source)


def target_columns(
    known: Mapping[int, Sequence[str]], data: Data, are_needed: bool = True
) -> dict[int, Column]:
    contents = contents_of(data)
    if contents.lack and are_needed and not contents.targets:
        raise DataError(contents.lack)
    indices = assign(known, [name for name, _ in contents.targets], "output")
    return {i: entry.column for i, entry in zip(indices, contents.targets, strict=True)}


def source_of(feeds: Mapping[Field, Feed], data: Data) -> Source:
    contents = contents_of(data)
    columns = [feed.column for feed in feeds.values() if not feed.holds_for_all]
    given = contents.sample_weights
    rows = np.arange(count_samples(columns if given is None else [*columns, given]))
    weights = None if given is None else given.read(rows).reshape(-1).astype(np.float64)
    return Source(feeds, rows, weights, contents.fetch)
