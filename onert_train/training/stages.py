"""Splits a command that changes the model's structure into runs, each of which trains it.

    new input size and head ─▶ train ─▶ prune ─▶ train ─▶ quantize ─▶ train

Pruning and quantizing both need a model that does its task already, which then is their teacher.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..analysis.costs import Costs, compute_costs
from ..analysis.model_info import ModelInfo
from ..errors import DataError, SettingsError
from ..messages import SILENT
from ..settings import SELF_TEACHER, Settings, flag_for, list_non_default
from ..state import ModelState
from ..tasks.base import TaskContext
from ..tasks.distillation.teacher import Teacher, open_teacher
from ..tasks.distillation.wrapper import find_labelled_dataset
from ..tasks.metrics.results import Evaluation
from ..tasks.selection import count_synthetic_samples, select_task
from ..transforms.entry_point import select_entry_point
from ..transforms.export import reload_as_saved, reload_model
from ..transforms.structure.editing import fold_shape_operators
from ..transforms.structure.input_size import with_input_size
from .comparison import warn_of_pruning_loss
from .compression.budgets import list_missed_budgets, require_reachable_budgets
from .compression.prune import Pruner
from .deadline import Deadline
from .distributed import get_cluster
from .exporter import ModelExporter
from .qat.convert import convert_for_trial, convert_quantized_io, require_quantizable
from .results import History

DEVICE_SETTINGS = ("input_size", "prune", "max_size", "max_arena", "io_type")
"""The settings that fit a model to a device. A run with any of them reports the model's costs."""


_NO_RECOVERY = "It may have lost much of its accuracy."


class StageResult(NamedTuple):
    """The outcome of one run."""

    history: History
    model: ModelState | ModelExporter
    teacher_evaluation: Evaluation | None

    def export(self) -> ModelState:
        return self.model.export() if isinstance(self.model, ModelExporter) else self.model


FitStage = Callable[[TaskContext, Teacher | None, bool, Deadline], StageResult]
"""Makes one run. It takes any teacher, whether an earlier run made its model, and when to end."""


def run_stages(context: TaskContext, fit_stage: FitStage, deadline: Deadline) -> History:
    """Make the runs that the settings call for, and return the history of the last."""
    settings, source = context.settings, context.state
    fits_device = bool(list_non_default(settings, DEVICE_SETTINGS))
    if settings.quantize:
        require_quantizable(context)
    teacher = None
    prunes = False
    if fits_device:
        context = _change_inputs(context)
        prunes = _check_plan(context)
        if prunes and settings.epochs != 0 and count_synthetic_samples(context):
            raise DataError(
                "a pruned model is useless until it is trained again; give --data, which needs no "
                "labels. --epochs 0 writes it untrained, to measure its costs"
            )
        teacher = _choose_source_as_teacher(context, source)

    results: list[StageResult] = []
    changes_head = settings.num_classes or settings.add_classes or settings.num_keypoints
    has_new_head = changes_head or source.has_untrained_head
    goal = None
    if context.named_task and context.named_task.removes_head(context):
        goal = "its new task"
    elif has_new_head:
        goal = "its new classes"
    elif settings.input_size:
        goal = "its new input size"
    if goal and (prunes or settings.quantize):
        context.notifier.info(f"The model first learns {goal}, before it is made smaller.")
        context = _run_early_stage(context, "float", teacher, fit_stage, results, deadline)
    if prunes:
        context, teacher = _prune(context)
        if settings.quantize:
            context = _run_early_stage(context, "pruned", teacher, fit_stage, results, deadline)
    last = fit_stage(context, None if settings.quantize else teacher, bool(results), deadline)
    is_worse = any(result.history.is_worse for result in (*results, last))
    history = replace(last.history, is_worse=is_worse)
    if not fits_device:
        return history

    unpruned = None
    if prunes and teacher is not None:  # The teacher is then the unpruned model.
        pruned_stage = results[-1] if settings.quantize else last
        unpruned = pruned_stage.teacher_evaluation
    warn_of_pruning_loss(history.after, unpruned, context.notifier)
    costs = compute_costs(reload_as_saved(last.export()))
    missed = list_missed_budgets(costs, settings)
    if missed:
        context.notifier.warn(f"the trained model has {' and '.join(missed)}.")
    return replace(
        history,
        costs_before=compute_costs(reload_as_saved(source)),
        costs_after=costs,
        unpruned=unpruned,
        misses_budget=bool(missed),
    )


def _with_model(context: TaskContext, state: ModelState) -> TaskContext:
    """Return the context for a new file of the model, with the run's signature and states."""
    settings = context.settings
    return context.with_state(select_entry_point(state, settings.signature, tuple(settings.state)))


def _change_inputs(context: TaskContext) -> TaskContext:
    """Apply `--input-size`, and `--io-type` if the model is quantized already."""
    settings = context.settings
    if context.model.is_language_model:
        name = list_non_default(settings, DEVICE_SETTINGS)[0]
        raise SettingsError(f"{flag_for(name)} does not apply to a language model")
    if settings.input_size:
        assert isinstance(settings.input_size, tuple)
        context = _with_model(context, with_input_size(context.state, settings.input_size))
    if settings.io_type and not settings.quantize:
        context = _with_model(context, convert_quantized_io(context))
    if count_synthetic_samples(context) and settings.epochs is None:
        if settings.input_size:
            context.notifier.warn(f"without --data, the model is only resized. {_NO_RECOVERY}")
        context = replace(context, settings=replace(settings, epochs=0))
    return context


def _check_plan(context: TaskContext) -> bool:
    """Refuse now what would fail after training. Return whether the model must be pruned."""
    settings = context.settings
    has_budget = settings.max_size or settings.max_arena
    if not (has_budget or settings.prune or (settings.quantize and settings.io_type)):
        return False
    quiet = replace(context, notifier=SILENT)
    task = select_task(quiet, open_teacher(context.state, settings))
    quiet = _with_model(quiet, fold_shape_operators(task.adapt_head(quiet).state))
    measure = partial(_measure_costs, quiet)
    is_over_budget = bool(list_missed_budgets(measure(quiet.state), settings))
    if settings.prune:
        Pruner(quiet).require_reachable(settings.prune)
    if is_over_budget:
        require_reachable_budgets(quiet, measure)
    elif has_budget and not settings.prune:
        context.notifier.info("The model is within its budget, so it is not pruned.")
    return is_over_budget or bool(settings.prune)


def _measure_costs(context: TaskContext, state: ModelState) -> Costs:
    """Return the costs of a model once `--quantize` has converted it."""
    if context.settings.quantize:
        state = convert_for_trial(_with_model(context, state))
    return compute_costs(state)


def _choose_source_as_teacher(context: TaskContext, source: ModelState) -> Teacher | None:
    """Return the model as it was read, if it has changed and is to teach or there are no labels."""
    named = context.settings.teacher
    if context.state is source or count_synthetic_samples(context):
        return None
    if named == SELF_TEACHER or not (named or find_labelled_dataset(context) is context.dataset):
        return Teacher(ModelInfo(source))
    return None


def _prune(context: TaskContext) -> tuple[TaskContext, Teacher | None]:
    """Return the context with the pruned model, and the unpruned one as its teacher."""
    settings = context.settings
    context = _with_model(context, fold_shape_operators(context.state))
    quiet = replace(context, notifier=SILENT)
    context.notifier.info("Choosing the channels to prune.")
    pruned = Pruner(quiet).prune(settings, partial(_measure_costs, quiet))
    # Ranks may round differently, and must train the same channels.
    content = get_cluster(settings.distributed).broadcast_object(bytes(pruned.file.data))
    pruned = reload_model(pruned, [content])
    removed = 1 - compute_costs(pruned).macs / compute_costs(context.state).macs
    context.notifier.info(f"Pruning has removed {removed:.0%} of the multiply-accumulates.")
    has_data = not count_synthetic_samples(context)
    if settings.epochs == 0:
        context.notifier.warn(f"the pruned model is not trained. {_NO_RECOVERY}")
    if not has_data or settings.teacher not in (None, SELF_TEACHER):
        return _with_model(context, pruned), None
    pruned_context = replace(_with_model(context, pruned), settings=replace(settings, teacher=None))
    return pruned_context, Teacher(context.model)


def _run_early_stage(
    context: TaskContext,
    name: str,
    teacher: Teacher | None,
    fit_stage: FitStage,
    results: list[StageResult],
    deadline: Deadline,
) -> TaskContext:
    """Make a run before the last, add it to `results`, and return the context for the next."""
    settings = context.settings
    stage = replace(context, settings=_name_stage(settings, name))
    result = fit_stage(stage, teacher, bool(results), deadline.halve())
    trained = result.export()
    results.append(result._replace(model=trained))  # An exporter would keep the trainer in memory.
    remaining = replace(
        settings,
        teacher=None,
        num_classes=None,
        num_keypoints=None,
        add_classes=False,
        low_res_epochs=None,
    )
    if not result.history.info.settings.epochs:
        # If the classes were imprinted, the data lacks the old ones, and training would lose them.
        remaining = replace(remaining, epochs=0)
    return replace(context.with_state(trained), settings=remaining)


def _name_stage(settings: Settings, name: str) -> Settings:
    """Return the settings of a run before the last, with a checkpoint folder and log of its own."""
    settings = replace(settings, quantize=None, per_tensor=False)
    if settings.checkpoint_dir:
        settings = replace(settings, checkpoint_dir=str(Path(settings.checkpoint_dir, name)))
    if settings.log:
        log = Path(settings.log)
        settings = replace(settings, log=log.with_stem(f"{log.stem}.{name}"))
    return settings
