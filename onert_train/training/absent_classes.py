"""Keeps the classes that a model has and its training data lacks, by self-distillation.

Cross-entropy alone teaches a model never to predict them. Matching the starting model's outputs
holds them in place: Li and Hoiem 2017, "Learning without Forgetting".
"""

from dataclasses import replace

from ..messages import SILENT
from ..settings import split_by_output
from ..tasks.base import TaskContext
from ..tasks.distillation.teacher import TEACHER, Teacher, get_loss_weight, strip_teacher_weights
from ..tasks.losses.base import Loss
from ..tasks.objective import Objective
from ..tasks.outputs.class_names import format_list
from .setup import TrainingSetup, prepare_run


def prepare_run_keeping_classes(context: TaskContext, may_distill: bool) -> TrainingSetup:
    """Return the run's setup, with the starting model as a teacher if classes are absent."""
    settings = context.settings
    if settings.teacher is not None:
        return prepare_run(context)
    plain_context = context
    if TEACHER in split_by_output(settings.loss_weight):
        plain_context = replace(context, settings=strip_teacher_weights(settings))
    setup = prepare_run(plain_context)
    if setup.task.is_synthetic or settings.epochs == 0:
        return setup
    objective = setup.task.objectives[0]
    if setup.state.new_head:
        task_loss = objective.make_distillation_loss()
        if task_loss and may_distill and get_loss_weight(TEACHER, settings):
            return _prepare_with_task_loss(context, setup, task_loss)
        return setup
    absent = objective.find_absent_classes(setup.training)
    if not absent:
        return setup

    names = objective.class_names
    listing = format_list(names[index] if names else index for index in absent)
    problem = f"training data has no sample of {len(absent):,} of the model's classes ({listing})"
    # With a learning rate and no class names, the user may be repeating a computation exactly.
    is_wanted = settings.learning_rate is None or bool(setup.state.labels(objective.label_output))
    if may_distill and is_wanted and get_loss_weight(TEACHER, settings):
        context.notifier.info(
            f"The {problem}. To keep them, the run also distills from the starting model; "
            f"--loss-weight {TEACHER}=0 turns that off."
        )
        teacher = Teacher(context.model, is_self=True)
        distilled = prepare_run(replace(context, notifier=SILENT), teacher)
        return replace(distilled, keeps_absent_classes=True)
    context.notifier.warn(
        f"the {problem}, so the model learns not to predict them. --teacher self keeps them."
    )
    return setup


def _prepare_with_task_loss(
    context: TaskContext, setup: TrainingSetup, loss: Loss
) -> TrainingSetup:
    """Return the setup with the untrained, extended model as a teacher, under the task's loss."""
    teacher = Teacher(setup.model, is_self=True)
    distilled = prepare_run(replace(context, notifier=SILENT), teacher)
    supervised, *generic = distilled.task.objectives
    fields = {objective.ports[0].index: objective.fields[0] for objective in generic}
    keeping = Objective(
        name=TEACHER,
        ports=supervised.ports,
        fields=[fields[port.index] for port in supervised.ports],
        loss=loss,
        weight=get_loss_weight(TEACHER, context.settings),
    )
    task = replace(distilled.task, objectives=[supervised, keeping])
    return replace(distilled, task=task, keeps_absent_classes=True)
