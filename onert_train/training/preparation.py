"""Settles what a run trains, on which samples and how, and refuses a run that cannot work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..errors import CheckpointError, SettingsError
from ..files import check_inputs_not_overwritten
from ..messages import SILENT, Notifier
from ..settings import Settings
from ..tasks.base import TaskContext
from ..tasks.distillation.teacher import Teacher
from .absent_classes import prepare_run_keeping_classes
from .auto_recipe.run_settings import ChosenSettings, choose_run_settings
from .auto_recipe.time_budget import fit_to_deadline
from .callbacks.base import Callback
from .checkpoint.callback import has_run_without_kept_classes, read_chosen_settings
from .config import RunConfig, resolve_config
from .deadline import Deadline
from .low_resolution import make_low_resolution_setup
from .mirroring import choose_mirroring
from .qat.convert import prepare_quantized_run
from .setup import (
    TrainingSetup,
    prepare_run,
    require_same_on_all_ranks,
    select_trainable,
    split_samples,
    validate_run,
)
from .task_defaults import report_task_settings

SplitSamples = Callable[[TrainingSetup, RunConfig, Notifier], TrainingSetup]


@dataclass(frozen=True)
class RunExtensions:
    """What the caller of `fit` adds to a run, or replaces in it."""

    callbacks: Sequence[Callback] = ()
    split: SplitSamples = split_samples
    keeps_classes: bool = True  # Whether classes that the data lacks are kept by distillation.
    allow_frozen: bool = False  # Whether a run is allowed in which no weight trains.


def prepare_stage(
    context: TaskContext, teacher: Teacher | None, extensions: RunExtensions, deadline: Deadline
) -> tuple[TrainingSetup, RunConfig]:
    """Return the setup and the config of one run. `teacher` replaces any that the settings name."""
    given, notifier = context.settings, context.notifier
    if given.quantize:
        setup, given = prepare_quantized_run(context)
    elif teacher:
        setup = prepare_run(context, teacher)
    else:
        folder = given.checkpoint_dir
        may_distill = extensions.keeps_classes and not (
            folder and has_run_without_kept_classes(Path(folder))
        )
        setup = prepare_run_keeping_classes(context, may_distill)
    config = resolve_config(replace(given, **setup.task_settings))
    setup = extensions.split(setup, config, notifier)
    if given.log:
        check_inputs_not_overwritten([given.log], context.dataset.list_files())

    require_same_on_all_ranks(setup, config)
    context = replace(context, settings=given)
    chosen = _choose_or_recall_settings(context, setup, config, deadline)
    setup, config = _apply_settings(context, setup, chosen)
    if config.epochs:
        _report_choices(setup, config, notifier)
    validate_run(setup, config, notifier, extensions.allow_frozen)
    return setup, choose_mirroring(setup, config, notifier)


def _choose_or_recall_settings(
    context: TaskContext, setup: TrainingSetup, config: RunConfig, deadline: Deadline
) -> ChosenSettings:
    """Return the settings that the run chooses for itself, or that it chose before it resumed."""
    given, cluster = context.settings, config.hardware.cluster
    saved = None
    if config.checkpoint_dir and cluster.rank == 0:
        saved = read_chosen_settings(config.checkpoint_dir, setup)
    saved = cluster.broadcast_object(saved)
    if saved is not None:
        try:
            Settings(**saved)
        except (TypeError, SettingsError):
            raise CheckpointError(
                f"the checkpoint in {config.checkpoint_dir} has an inconsistent header"
            ) from None
        return {name: value for name, value in saved.items() if getattr(given, name) is None}
    chosen = cluster.broadcast_object(choose_run_settings(context, setup, config))
    if given.time_budget and config.epochs and setup.trainable.parameters:
        apply = partial(_apply_settings, context, setup)
        chosen = fit_to_deadline(context, chosen, apply, deadline)
    return chosen


def _apply_settings(
    context: TaskContext, setup: TrainingSetup, chosen: ChosenSettings
) -> tuple[TrainingSetup, RunConfig]:
    """Return the setup and the config with the settings that the run has chosen for itself."""
    # The chosen epochs take the place of any time budget.
    settings = replace(context.settings, **{**setup.task_settings, **chosen}, time_budget=None)
    context = replace(context.with_state(setup.state), notifier=SILENT)
    setup = replace(setup, recipe_settings=chosen)
    if settings.class_weights == "balanced":
        # The plain accuracy would favour the epochs that neglect rare classes.
        setup = replace(setup, task=setup.task.with_balanced_metrics())
    if "train_last" in chosen:
        setup = replace(setup, trainable=select_trainable(context, setup.task, settings))
    if settings.low_res_epochs and settings.epochs != 0:
        setup = replace(setup, low_resolution=make_low_resolution_setup(context, setup))
    return setup, resolve_config(settings)


def _report_choices(setup: TrainingSetup, config: RunConfig, notifier: Notifier) -> None:
    """Show the chosen settings, except those that are shown with an automatic learning rate."""
    chosen = {**setup.task_settings, **setup.recipe_settings}
    if config.is_open("learning_rate"):
        chosen = {
            name: value for name, value in chosen.items() if name not in setup.recipe_settings
        }
    report_task_settings(chosen, notifier)
