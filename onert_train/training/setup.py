"""`TrainingSetup`: a run's model, task, trainable weights and samples, fixed before any step.

To *bind* a task is to fit it to one model and dataset, which gives the preprocessing, losses and
metrics. A `Sampler` holds some of the dataset's rows, with a reader (feed) for each input and
target.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..analysis.gradient_flow import explain_blocked_gradient, find_tensors_with_gradient
from ..analysis.model_info import ModelInfo
from ..analysis.signatures import find_coupled_layers
from ..data.dataset import Dataset
from ..data.leaks import drop_leaked_files
from ..data.sampler import Sampler
from ..data.splits import split_groups, split_positions
from ..errors import DataError, SettingsError
from ..messages import Notifier
from ..settings import Settings, settings_to_dict
from ..state import ModelState
from ..tasks.base import TaskContext
from ..tasks.bound_task import BoundTask
from ..tasks.distillation.teacher import Teacher, open_teacher
from ..tasks.selection import count_synthetic_samples, select_task
from ..transforms.export import serialize_model
from ..transforms.export_warnings import report_export_problems
from ..transforms.freezing import LayerSelection
from ..transforms.trainable import (
    TrainableGraph,
    make_trainable,
    require_parameters,
    with_deferred_merging,
)
from .config import RunConfig
from .task_defaults import choose_task_settings


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingSetup:
    """What a run trains, and on which samples."""

    model: ModelInfo  # With the new head, if one was asked for.
    dataset: Dataset
    task: BoundTask
    trainable: TrainableGraph
    training: Sampler
    validation: Sampler | None = None
    kept_classes: int = 0  # How many classes the model had before `--add-classes`.
    task_settings: Mapping[str, Any] = field(default_factory=dict)  # Chosen by the task.
    recipe_settings: Mapping[str, Any] = field(default_factory=dict)  # Chosen by `auto_recipe`.
    low_resolution: "TrainingSetup | None" = None  # For `--low-res-epochs`.
    teacher: Teacher | None = None
    keeps_absent_classes: bool = False  # Whether the teacher was added for that purpose.
    float_source: ModelState | None = None  # The model that `--quantize` has converted.

    @property
    def state(self) -> ModelState:
        return self.model.state

    @property
    def learns_identities(self) -> bool:
        """Whether the loss compares samples by identity, as that of an embedding does."""
        return self.training.identities is not None

    def count_flops(self) -> int:
        """Return the cost of a forward pass, over all time steps of a sample."""
        runs = self.task.count_runs_per_sample(self.training)
        return int(sum(self.state.report.flops.values()) * runs)

    def inspect_data(self, notifier: Notifier) -> None:
        """Make the checks that take time or memory, such as decoding each image's header."""
        self.dataset.report_left_out(notifier)
        self.training.inspect(notifier)
        if self.validation and self.validation.feeds is not self.training.feeds:
            self.validation.inspect(notifier)


def make_layer_selection(settings: Settings) -> LayerSelection:
    """Return the settings that say which layers train."""
    return LayerSelection(
        train=settings.train,
        freeze=settings.freeze,
        train_last=settings.train_last,
        train_bias_only=settings.train_bias_only,
        add_bias=settings.add_bias,
        lora_rank=settings.lora_rank,
    )


def prepare_run(context: TaskContext, teacher: Teacher | None = None) -> TrainingSetup:
    """Select and bind the task, and decide what trains. All samples are still for training."""
    settings = context.settings
    teacher = teacher or open_teacher(context.state, settings)
    context = replace(context, synthetic_samples=count_synthetic_samples(context))
    task = select_task(context, teacher)
    state, kept_classes = task.adapt_head(context)
    context = context.with_state(state)
    bound, sampler = task.bind(context)
    task_settings = choose_task_settings(context, bound, sampler)
    return TrainingSetup(
        model=context.model,
        dataset=context.dataset,
        task=bound,
        trainable=select_trainable(context, bound, replace(settings, **task_settings)),
        training=sampler,
        kept_classes=kept_classes,
        task_settings=task_settings,
        teacher=teacher,
    )


def select_trainable(context: TaskContext, bound: BoundTask, settings: Settings) -> TrainableGraph:
    """Return the context's model with the layers that these settings train."""
    state = context.state
    selection = make_layer_selection(settings)
    frozen = {*bound.frozen_operators, *_protect_other_signatures(context)}
    selection = selection._replace(
        head_operators=bound.head_operators, non_trainable_operators=frozen
    )
    reached = find_tensors_with_gradient(
        state.graph, bound.gradient_tensors, through_time=bound.time_steps > 1
    )
    trainable = make_trainable(state, bound.outputs, selection, reached)
    if bound.defers_lora_merge:
        trainable = with_deferred_merging(trainable)
    if trainable.without_gradient:
        nothing_trains = not trainable.parameters
        context.notifier.info(
            explain_blocked_gradient(
                trainable.graph, bound.gradient_tensors, trainable.without_gradient, nothing_trains
            )
        )
    return trainable


def _protect_other_signatures(context: TaskContext) -> set[int]:
    """Return the operators to freeze for other signatures' sake, unless the user chose layers."""
    settings = context.settings
    frozen: set[int] = set()
    for name, layers in find_coupled_layers(context.state.graph).items():
        problem = f"the signature {name} shares layers with this one, but has weights of its own"
        if settings.train or settings.train_last:
            context.notifier.warn(f"{problem}. If the shared ones train, those may no longer fit.")
        else:
            context.notifier.info(
                f"Some layers are frozen, since {problem}; --train overrides that."
            )
            frozen |= layers
    return frozen


def split_samples(setup: TrainingSetup, config: RunConfig, notifier: Notifier) -> TrainingSetup:
    """Decide which samples train and which validate."""
    task, held_out = setup.task, setup.dataset.validation
    sampler = task.drop_ignored_samples(setup.training, notifier)
    if not config.validation_split:
        validation = None
        if held_out:
            evaluated = task.evaluation_task
            validation = evaluated.drop_ignored_samples(evaluated.bind_dataset(held_out), notifier)
            validation = drop_leaked_files(sampler, validation, notifier)
        training = task.select_training_samples(sampler, notifier)
        return replace(setup, training=training, validation=validation)

    if setup.dataset.explicit_validation:
        raise SettingsError("--validation-data and --validation-split exclude each other")
    if held_out:
        notifier.info("The data's own validation part is left out, since a split was asked for.")
    classes = task.read_sample_classes(sampler)
    seed = config.seed if config.shuffle else None
    groups = sampler.inputs[0].column.groups if sampler.inputs else None
    if sampler.identities is not None:
        groups = sampler.identities
    if groups is None:
        parts = split_positions(len(sampler), config.validation_split, classes, seed)
    else:
        parts = split_groups(groups[sampler.rows], config.validation_split, classes, seed)
    train_part, val_part = parts
    if sampler.identities is not None and not np.ptp(sampler.identities[sampler.rows[val_part]]):
        raise DataError(
            f"--validation-split {config.validation_split:g} holds out one identity, and the "
            "metrics need two. Hold out more, or give --validation-data"
        )
    for part, positions in (("training", train_part), ("validation", val_part)):
        if classes is not None and len(missing := np.setdiff1d(classes, classes[positions])):
            reason = "" if config.shuffle else ", which without shuffling is cut from the end"
            shown = ", ".join(map(str, missing[:10]))
            notifier.warn(f"the {part} part of the split{reason} misses the classes {shown}.")
    training = task.select_training_samples(sampler.subset(train_part), notifier)
    validation = drop_leaked_files(training, sampler.subset(val_part), notifier)
    return replace(setup, training=training, validation=validation)


def validate_run(
    setup: TrainingSetup, config: RunConfig, notifier: Notifier, allow_frozen: bool = False
) -> None:
    """Refuse now what would fail or hang later, and warn of what will go stale in the file."""
    state, trainable = setup.state, setup.trainable
    has_images = any(feed.is_augmented for feed in setup.training.inputs)
    has_recordings = setup.training.window_feed is not None
    if (config.flip or config.crop) and not has_images:
        raise SettingsError("--flip and --crop need a folder of images as --data")
    if config.augment and not (has_images or has_recordings):
        raise SettingsError("--augment needs images, audio or sensor recordings as --data")
    mixes_noise = config.augment and setup.task.allows_noise
    if setup.dataset.options.noise and not mixes_noise:
        raise SettingsError("--noise needs a classifier or an embedding, and no --no-augment")
    if config.views and not (config.has_augmentation and has_images):
        raise SettingsError("--views needs images with --augment, --flip or --crop")
    if config.low_res_epochs >= config.epochs > 0:
        notifier.warn("with --low-res-epochs for all epochs, the model never sees its full size.")
    if not allow_frozen:
        require_parameters(trainable, state.name, config.settings.train_bias_only)
    edited = replace(setup.task.annotate(state), graph=trainable.graph)
    if trainable.graph is not state.file.graph:
        serialize_model(edited)  # Fails now if the edited model cannot be written.
    report_export_problems(
        edited, {parameter.tensor for parameter in trainable.parameters}, notifier
    )


def require_same_on_all_ranks(setup: TrainingSetup, config: RunConfig) -> None:
    """Raise if this MPI rank differs from rank 0: they would hang, or sum unrelated gradients."""
    if config.hardware.cluster.size == 1:
        return
    shared_settings = settings_to_dict(replace(config.settings, threads=None, backend="auto"))
    counts = len(setup.training), len(setup.validation or ())
    local = setup.state.digest(), counts, shared_settings
    if config.hardware.cluster.broadcast_object(local) != local:
        raise SettingsError("this rank's model, sample count or settings differ from rank 0's")
