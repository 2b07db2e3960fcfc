"""Evaluates a model on a dataset."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..data.leaks import drop_leaked_files
from ..data.sampler import Sampler
from ..runtime.executable import Executable
from ..tasks.base import TaskContext
from ..tasks.bound_task import BoundTask
from ..tasks.distillation.compatibility import inherit_teacher_metadata
from ..tasks.distillation.teacher import LABELS, open_teacher, strip_teacher_weights
from ..tasks.distillation.wrapper import find_labelled_dataset
from ..tasks.metrics.results import Evaluation
from ..tasks.selection import select_task
from ..training.config import Hardware
from ..training.measurement import measure
from ..training.results import Observer


def evaluate(
    context: TaskContext, observer: Observer, top_k: int, list_mistakes: bool = False
) -> Iterator[Evaluation]:
    """Yield the evaluation of the dataset, and then that of its validation split if it has one."""
    settings, notifier = context.settings, context.notifier
    teacher = None
    # With both labels and a teacher, the labels are the targets.
    if settings.teacher and find_labelled_dataset(context) is context.dataset:
        notifier.info(
            f"The model is evaluated on the labels. Give --loss-weight {LABELS}=0 to compare it "
            "with the teacher."
        )
        context = replace(context, settings=strip_teacher_weights(settings))
    elif teacher := open_teacher(context.state, settings):
        context = context.with_state(
            inherit_teacher_metadata(context.state, teacher, context.dataset)
        )
    # Binding chooses the preprocessing, losses and metrics. The sampler holds the samples.
    task, sampler = select_task(context, teacher).bind(context)
    context.dataset.report_left_out(notifier)
    hardware = Hardware.from_settings(settings)
    limits = hardware.make_limits(settings.batch_size)
    executable = Executable(context.state.graph, task.ports, sampler, limits)
    report_progress = partial(observer.on_progress, "Evaluating")

    def evaluate_samples(task: BoundTask, sampler: Sampler) -> tuple[Evaluation, Sampler]:
        scoring = task.make_scoring(top_k, analyze_errors=list_mistakes)
        sampler = task.drop_ignored_samples(sampler, notifier)
        sampler.inspect(notifier)
        evaluation = measure(
            executable, scoring, sampler, hardware.cluster, report_progress, list_mistakes
        )
        return evaluation, sampler

    evaluation, sampler = evaluate_samples(task, sampler)
    yield evaluation
    if validation := context.dataset.validation:
        task = task.evaluation_task
        held_out = drop_leaked_files(sampler, task.bind_dataset(validation), notifier)
        evaluation, _ = evaluate_samples(task, held_out)
        yield evaluation
