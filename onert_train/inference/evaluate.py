"""Evaluates a model on a dataset."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ..data.dataset import Dataset
from ..data.leaks import drop_leaked_files
from ..data.sampler import Sampler
from ..errors import SettingsError
from ..messages import SILENT
from ..runtime.executable import Executable
from ..tasks.base import TaskContext
from ..tasks.bound_task import BoundTask
from ..tasks.distillation.compatibility import inherit_teacher_metadata
from ..tasks.distillation.teacher import LABELS, open_teacher, strip_teacher_weights
from ..tasks.distillation.wrapper import find_labelled_dataset
from ..tasks.generation import CheckedAnswer
from ..tasks.metrics.definitions import EXACT_MATCH
from ..tasks.metrics.results import Evaluation, Mistake
from ..tasks.selection import select_task
from ..training.config import Hardware
from ..training.measurement import measure
from ..training.results import Observer
from .false_accepts import find_negative_audio, measure_false_accepts


class BoundModel:
    """A model that is compiled for evaluation, with its task and the dataset's samples."""

    def __init__(self, context: TaskContext, observer: Observer) -> None:
        settings = context.settings
        teacher = None
        # With both labels and a teacher, the labels are the targets.
        if settings.teacher and find_labelled_dataset(context) is context.dataset:
            context.notifier.info(
                f"The model is evaluated on the labels. Give --loss-weight {LABELS}=0 to compare "
                "it with the teacher."
            )
            context = replace(context, settings=strip_teacher_weights(settings))
        elif teacher := open_teacher(context.state, settings):
            context = context.with_state(
                inherit_teacher_metadata(context.state, teacher, context.dataset)
            )
        # Binding chooses the preprocessing, losses and metrics. The sampler holds the samples.
        self.task, self.sampler = select_task(context, teacher).bind(context)
        takes_min_score = any(objective.takes_min_score for objective in self.task.objectives)
        if context.min_score is not None and not takes_min_score:
            raise SettingsError("--min-score is for classifiers and detectors")
        context.dataset.report_left_out(context.notifier)
        self.hardware = Hardware.from_settings(settings)
        limits = self.hardware.make_limits(settings.batch_size)
        self.executable = Executable(context.state.graph, self.task.ports, self.sampler, limits)
        self.report_progress = partial(observer.on_progress, "Evaluating")
        self._context = context
        self._observer = observer

    def select_samples(self, task: BoundTask, sampler: Sampler) -> Sampler:
        """Return the samples that count, after checking them."""
        sampler = task.drop_ignored_samples(sampler, self._context.notifier)
        sampler.inspect(self._context.notifier)
        return sampler

    def check_answers(
        self, task: BoundTask, dataset: Dataset, sampler: Sampler, in_full: bool
    ) -> list[CheckedAnswer]:
        """Return a language model's generated answers, or nothing for any other model."""
        self.executable.free_arenas()
        answers = []
        for answer in task.iterate_answers(dataset, sampler, self._context.settings, in_full):
            answers.append(answer)
            self._observer.on_progress("Generating", answer.position + 1, len(sampler))
        return answers


def evaluate(
    context: TaskContext, observer: Observer, top_k: int, list_mistakes: bool = False
) -> Iterator[Evaluation]:
    """Yield the evaluation of the dataset, and then that of its validation split if it has one."""
    named_task = context.named_task
    may_find_events = (
        not named_task or named_task.predicts_classes
    ) and not context.settings.teacher
    has_audio = may_find_events and context.dataset.kind == "audio" and context.may_open_data
    negatives = find_negative_audio(context.dataset) if has_audio else None
    if negatives and not context.dataset.targets:
        context.notifier.info("The audio has no classes, so each event in it is a false accept.")
        context.dataset.report_left_out(context.notifier)
        rates = measure_false_accepts(context, negatives, observer)
        yield Evaluation(
            samples=len(negatives), loss=0, accuracy=None, outputs=[], false_accepts=rates
        )
        return
    model = BoundModel(context, observer)

    def evaluate_samples(task: BoundTask, dataset: Dataset, sampler: Sampler) -> Evaluation:
        scoring = task.make_scoring(top_k, analyze_errors=list_mistakes)
        cluster = model.hardware.cluster
        evaluation = measure(
            model.executable, scoring, sampler, cluster, model.report_progress, list_mistakes
        )
        answers = model.check_answers(task, dataset, sampler, list_mistakes)
        if evaluation.mistakes is not None:
            mistakes = describe_wrong_answers(evaluation.mistakes, answers, sampler)
            evaluation = replace(evaluation, mistakes=mistakes)
        is_classifier = evaluation.accuracy is not None
        if has_audio and is_classifier and (clips := find_negative_audio(dataset)):
            with suppress(SettingsError):  # A model without scores has no thresholds.
                rates = measure_false_accepts(replace(context, notifier=SILENT), clips, observer)
                evaluation = replace(evaluation, false_accepts=rates)
        return with_exact_match(evaluation, [answer.is_correct for answer in answers])

    sampler = model.select_samples(model.task, model.sampler)
    yield evaluate_samples(model.task, context.dataset, sampler)
    if validation := context.dataset.validation:
        task = model.task.evaluation_task
        held_out = drop_leaked_files(sampler, task.bind_dataset(validation), context.notifier)
        yield evaluate_samples(task, validation, model.select_samples(task, held_out))


def with_exact_match(evaluation: Evaluation, is_correct: Sequence[bool]) -> Evaluation:
    """Add the share of correct answers to a language model's evaluation, if it has answers."""
    if not len(is_correct):
        return evaluation
    (output,) = evaluation.outputs
    metrics = {EXACT_MATCH: float(np.mean(is_correct)), **(output.metrics or {})}
    return replace(evaluation, outputs=[replace(output, metrics=metrics)])


def describe_wrong_answers(
    mistakes: Sequence[Mistake], answers: Sequence[CheckedAnswer], sampler: Sampler
) -> Sequence[Mistake]:
    """Keep only the wrong answers among a language model's samples, if it has answers."""
    if not answers:
        return mistakes
    wrong = {int(sampler.rows[a.position]): a for a in answers if not a.is_correct}
    return [
        replace(mistake, expected=answer.expected, found=answer.found, text=answer.prompt)
        for mistake in mistakes
        if (answer := wrong.get(mistake.row))
    ]
