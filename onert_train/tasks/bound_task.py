"""`BoundTask`: a task applied to one model and dataset.

An `Objective` is one term of the total loss, with its targets and metrics. Unlike PyTorch's, a
`Sampler` holds the data: row indices, and a feed for each input and target, which reads batches of
it. A `Field` is the key of a feed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, ClassVar

import numpy as np

from ..data.columns import Column
from ..data.dataset import Dataset
from ..data.feed import BatchIndex
from ..data.ports import Ports, match_columns_to_tensors
from ..data.sampler import Field, Sampler, count_samples
from ..errors import DataError, SettingsError
from ..kernels.arrays import Array, blocks
from ..messages import Notifier
from ..settings import ClassWeights, LossChoice, Settings
from ..state import ModelState
from .defaults import TaskDefaults
from .generation import CheckedAnswer, GenerationExample
from .inputs.pipeline import InputPipeline
from .losses.builtin import BuiltInLoss
from .objective import Feeds, Objective
from .scoring.scoring import Scoring

_MAX_ELEMENTS_PER_BLOCK = 1 << 18


@dataclass(frozen=True, eq=False, kw_only=True)
class BoundTask:
    """The model's inputs and outputs, how data is fed to them, and the losses and metrics.

    Training and evaluation use only this class. A task that feeds the model in its own way
    subclasses it, and overrides at least `bind_dataset`.
    """

    ports: Ports
    objectives: Sequence[Objective]
    pipeline: InputPipeline | None = None  # None if a subclass feeds the model itself.
    # The names by which a dataset may refer to each target.
    target_names: Mapping[Field, Sequence[str]] = field(default_factory=dict)
    defaults: TaskDefaults = TaskDefaults()  # noqa: RUF009 - immutable
    needs_targets: bool = True
    is_synthetic: bool = False  # Whether this is a smoke run on random samples.
    # Whether the teacher is the same network in higher precision, so that training only has to
    # win back what quantization lost.
    recovers_precision: bool = False

    # Whether LoRA adapters stay apart from the file's weights until the model is exported.
    defers_lora_merge: ClassVar[bool] = False

    @property
    def evaluation_task(self) -> "BoundTask":
        """The task that evaluations measure: when distilling with labels, the supervised one."""
        return self

    @property
    def primary_task(self) -> "BoundTask":
        """The task whose metrics are reported for training steps, without auxiliary losses."""
        return self

    @property
    def name(self) -> str | None:
        """The task's name, or None for a mix of tasks or a user's loss function."""
        names = {objective.task_name for objective in self.evaluation_task.objectives}
        return names.pop() if len(names) == 1 else None

    @property
    def has_class_labels(self) -> bool:
        """Whether all targets, other than a teacher's, are one class each under a softmax."""
        return all(objective.has_class_labels for objective in self.primary_task.objectives)

    @property
    def allows_noise(self) -> bool:
        """Whether augmentation may change the level of audio, and mix in noise."""
        return all(objective.allows_noise for objective in self.primary_task.objectives)

    @property
    def spans_batch(self) -> bool:
        """Whether a loss compares the samples of a batch with each other."""
        return any(objective.loss.spans_batch for objective in self.objectives)

    @property
    def outputs(self) -> list[int]:
        return [port.index for port in self.ports.outputs]

    @property
    def head_operators(self) -> list[int]:
        return [index for objective in self.objectives for index in objective.head_operators]

    @property
    def frozen_operators(self) -> list[int]:
        return [index for objective in self.objectives for index in objective.frozen_operators]

    @property
    def gradient_tensors(self) -> list[int]:
        """The tensors where backpropagation starts.

        These are the outputs, except that one without a gradient, such as an ArgMax, is replaced by
        the scores that go into it.
        """
        scores: dict[int, Sequence[int]] = {}
        for objective in self.objectives:
            scores.update(objective.score_tensors)
        return [tensor for index in self.outputs for tensor in scores.get(index, [index])]

    @property
    def time_steps(self) -> int:
        """How often a stateful model runs for one sample."""
        return self.ports.timing.steps if self.ports.timing else 1

    @property
    def preprocessing_options(self) -> dict[str, object]:
        """The input mean, deviation and resizing that the user gave, as JSON values."""
        if self.pipeline is None:
            return {}
        given = self.pipeline.options
        scaling = {"input_mean": given.mean, "input_std": given.std}
        options: dict[str, object] = {
            name: np.ravel(value).tolist() for name, value in scaling.items() if value is not None
        }
        if given.resize:
            options["resize"] = given.resize
        if given.interpolation:
            options["interpolation"] = given.interpolation
        return options

    @property
    def loss_names(self) -> dict[str, str]:
        return {objective.name: objective.loss.name for objective in self.objectives}

    @property
    def loss_option(self) -> LossChoice | Mapping[str, LossChoice] | None:
        """The value of `--loss` that selects these losses explicitly."""
        choices = {o.name: o.loss.option for o in self.primary_task.objectives}
        first, *others = choices.values()
        if all(other == first and not callable(other) for other in others):
            return first
        return {name: choice for name, choice in choices.items() if choice}

    def count_runs_per_sample(self, sampler: Sampler) -> float:
        """Return how often the model runs for an average sample."""
        return self.time_steps

    def count_predictions_per_sample(self, sampler: Sampler) -> float:
        """Return how many predictions a sample counts as: its target tokens in a language model.

        The more it has, the fewer samples it takes to compare the model before and after training.
        """
        return 1

    def choose_settings(self, sampler: Sampler, settings: Settings) -> dict[str, Any] | None:
        """Return values for settings that the user left open, or None to go by `defaults`."""
        return None

    def annotate(self, state: ModelState) -> ModelState:
        """Return the model with the class names and preprocessing to save in its file."""
        for objective in self.objectives:
            state = objective.annotate(state)
        if self.pipeline is None:
            return state
        return state.with_metadata({}, self.pipeline.preprocessing_to_store, {})

    def bind_dataset(self, dataset: Dataset) -> Sampler:
        """Return the samples of another dataset, prepared as those of the first one were."""
        assert self.pipeline is not None
        try:
            feeds = self.pipeline.make_feeds(dataset)
        except DataError as error:
            if self.time_steps == 1:
                raise
            hint = f"Like the training data, it must have {self.time_steps} time steps"
            raise DataError(f"{error}. {hint}") from None
        targets = assign_targets(self.target_names, dataset, self.needs_targets)
        for objective in self.objectives:
            feeds |= objective.make_feeds(targets, feeds)
        return make_sampler(feeds, dataset)

    def drop_ignored_samples(self, sampler: Sampler, notifier: Notifier) -> Sampler:
        """Remove the samples whose weight is 0 or whose targets all have the ignored label.

        They would only take up places in a batch. This applies to training and evaluation alike.
        """
        if self.spans_batch and sampler.sample_weights is not None:
            raise SettingsError("--sample-weights does not go with a loss across the batch")
        all_can_ignore = all(objective.loss.ignores_targets for objective in self.objectives)
        if sampler.sample_weights is None and not all_can_ignore:
            return sampler
        is_kept = sampler.get_weights(sampler.rows) > 0
        # With `fetch`, samples come from a user's dataset object and may differ on each read, so
        # their targets cannot be checked in advance.
        if not sampler.fetch:
            scoring = self.make_scoring()
            sizes = [math.prod(sampler.feeds[field].shape) for field in scoring.fields]
            rows_per_block = max(1, _MAX_ELEMENTS_PER_BLOCK // max(sizes, default=1))
            for block in blocks(len(sampler), rows_per_block):
                is_kept[block] = np.any(
                    scoring.compute_sample_weights(sampler, BatchIndex(sampler.rows[block])), axis=0
                )
        if not is_kept.any():
            raise DataError("no sample counts: each has the ignored label or the weight 0")
        if dropped := len(sampler) - np.count_nonzero(is_kept):
            notifier.info(
                f"{dropped:,} of {len(sampler):,} samples count for no loss and are left out."
            )
        return sampler.subset(is_kept)

    def select_training_samples(self, sampler: Sampler, notifier: Notifier) -> Sampler:
        """Return the samples to train on. Anomaly detection keeps anomalies for evaluation only."""
        return self.objectives[0].select_training_samples(sampler, notifier)

    def read_sample_classes(self, sampler: Sampler) -> Array | None:
        """Return each sample's class index in the first objective, or None unless it has one."""
        return self.objectives[0].read_sample_classes(sampler)

    def make_scoring(self, top_k: int | None = None, **options: bool) -> Scoring:
        """Return what computes the losses and metrics. The arguments are those of `Scoring`."""
        return Scoring(self.ports, self.objectives, top_k, **options)

    def for_training(
        self, sampler: Sampler, label_smoothing: float, class_weights: ClassWeights
    ) -> "BoundTask":
        """Return this task with label smoothing and class weights in its losses."""
        objectives = [
            objective.for_training(sampler, label_smoothing, class_weights)
            for objective in self.objectives
        ]
        built_in = [o.loss for o in objectives if isinstance(o.loss, BuiltInLoss)]
        if label_smoothing and not any(loss.smoothing for loss in built_in):
            raise SettingsError("--label-smoothing needs a cross-entropy loss")
        if class_weights and not any(loss.class_weights for loss in built_in):
            raise SettingsError("--class-weights needs class labels and a built-in loss")
        return replace(self, objectives=objectives)

    def with_balanced_metrics(self) -> "BoundTask":
        """Return this task with main metrics in which all classes count the same."""
        return replace(self, objectives=[o.with_balanced_metrics() for o in self.objectives])

    def compute_loss_of_zeros(self, sampler: Sampler) -> float:
        """Return the loss of outputs that are all zero: as logits, a uniform guess.

        It is infinite unless all losses are built in, since a user's function may not take zeros.
        """
        if not all(isinstance(objective.loss, BuiltInLoss) for objective in self.objectives):
            return math.inf
        total = 0.0
        for objective, row in product(self.objectives, sampler.rows.reshape(-1, 1)):
            zeros, gradient = np.zeros((2, 1, *objective.ports[0].sample_shape), np.float32)
            targets = [sampler.feeds[field].read(BatchIndex(row)) for field in objective.fields]
            values = objective.loss.compute([zeros], targets, [gradient])
            total += objective.weight * float(values.mean())
        return total / len(sampler)

    def iterate_answers(
        self, dataset: Dataset, sampler: Sampler, settings: Settings, in_full: bool
    ) -> Iterator[CheckedAnswer]:
        """Yield the model's generated answer to each sample that has an expected one, if it can.

        Unless `in_full` is set, a wrong answer ends where it first differs.
        """
        return iter(())

    def generate_examples(
        self,
        before: ModelState,
        after: ModelState,
        dataset: Dataset,
        sampler: Sampler,
        settings: Settings,
    ) -> list[GenerationExample]:
        """Return a few texts that the model generates before and after training, if it can."""
        return []


def assign_names(fields: Mapping[Field, Sequence[str]], names: Sequence[str | None]) -> list[Field]:
    """Return the field for each target name. Unnamed targets take the remaining ones in order."""
    ordered = list(fields)
    positions = match_columns_to_tensors(dict(enumerate(fields.values())), names, "output")
    return [ordered[position] for position in positions]


def assign_targets(
    fields: Mapping[Field, Sequence[str]], dataset: Dataset, are_needed: bool = True
) -> dict[Field, Column]:
    """Return the dataset's target columns by field. `fields` has the names that each may go by."""
    if are_needed and dataset.no_targets_reason:
        raise DataError(dataset.no_targets_reason)
    assigned = assign_names(fields, [name for name, _ in dataset.targets])
    return {field: entry.column for field, entry in zip(assigned, dataset.targets, strict=True)}


def make_sampler(feeds: Feeds, dataset: Dataset) -> Sampler:
    """Return all of the dataset's rows, read through these feeds."""
    columns = [feed.column for feed in feeds.values() if not feed.is_constant]
    weight_column = dataset.sample_weights
    if weight_column is None:
        return Sampler(feeds, np.arange(count_samples(columns)), None, dataset.fetch)
    rows = np.arange(count_samples([*columns, weight_column]))
    weights = weight_column.read(rows).reshape(-1).astype(np.float64)
    return Sampler(feeds, rows, weights, dataset.fetch)
