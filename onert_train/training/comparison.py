"""Compares the trained model with the starting model and the teacher, on the same samples."""

import math

import numpy as np

from ..data.sampler import Sampler
from ..errors import DataError, DivergedError, SettingsError
from ..messages import Notifier
from ..random_streams import Subsample
from ..runtime.executable import Executable
from ..runtime.memory import release_unused_memory
from ..tasks.base import TaskContext
from ..tasks.bound_task import BoundTask
from ..tasks.distillation.compatibility import adapt_options_to_teacher
from ..tasks.distillation.loss import AGREEMENT
from ..tasks.distillation.teacher import strip_teacher_weights
from ..tasks.metrics.definitions import MetricValue, find_main_score
from ..tasks.metrics.results import Evaluation
from ..tasks.selection import select_task
from .measurement import measure
from .results import History
from .run import Run
from .setup import TrainingSetup

# The comparison uses a sample of the training data if there is no validation data.
_MIN_PREDICTIONS = 128
_MIN_SAMPLES = 16
_MAX_SAMPLES = 2048
_SAMPLED_SHARE = 1 / 8
_FREE_FLOPS = 2e9  # So much computing takes no time that anyone notices.

_SCORE_NOISE = 0.02
_RELATIVE_LOSS_NOISE = 0.01
_MIN_AGREEMENT = 0.9  # The share of samples for which a quantized model gives the float answer.
_BASELINE_MARGIN = 1.5  # A loss this many times the constant predictor's is clearly worse.
_MAX_BASELINE_VALUES = 1 << 18
_MIN_SAMPLES_TO_SEE_FORGETTING = 100
_MIN_ACCURACY_TO_FORGET = 0.4

_MAX_OLD_CLASS_DROP = 0.05  # In accuracy, after `--add-classes`.


def choose_comparison_samples(setup: TrainingSetup, seed: int) -> Sampler:
    """Return the validation data, or else a sample of the training data."""
    if setup.validation:
        return setup.validation
    training = setup.training
    minimum = max(
        _MIN_SAMPLES, _MIN_PREDICTIONS / setup.task.count_predictions_per_sample(training)
    )
    affordable = _FREE_FLOPS / max(1, setup.count_flops())
    count = min(max(minimum, len(training) * _SAMPLED_SHARE, affordable), _MAX_SAMPLES)
    if len(training) <= count:
        return training
    sample = training.random_subset(int(count), seed + Subsample.BEFORE_AND_AFTER)
    return training.with_rows(np.sort(sample.rows))


def evaluate_initial_model(run: Run, samples: Sampler) -> Evaluation | None:
    """Evaluate the starting model. The result is None if its samples are random or give NaN."""
    setup = run.setup
    evaluation = None
    release_unused_memory(setup.state)
    if setup.task.is_synthetic:
        return None
    try:
        # Ctrl-C is delayed for up to `stop_after` samples, so that after a short evaluation the
        # first step still runs and leaves a checkpoint.
        evaluation = run.evaluator.evaluate_initial(samples, stop_after=_MAX_SAMPLES)
    except DivergedError:
        # On training samples, the first step that hits the NaN or infinity reports it better.
        if setup.validation:
            raise
    return evaluation


def evaluate_teacher(run: Run, samples: Sampler) -> Evaluation | None:
    """Evaluate the teacher on the labels, if there are any and its outputs fit them."""
    setup, teacher, hardware = run.setup, run.setup.teacher, run.config.hardware
    if not teacher or teacher.is_self or not run.initial_evaluation:
        return None
    if setup.task.evaluation_task is setup.task:  # The teacher gives the only targets.
        return None
    settings = strip_teacher_weights(run.config.settings)
    dataset = setup.dataset.validation_for(settings) or setup.dataset
    dataset = adapt_options_to_teacher(dataset.with_options_of(setup.dataset), teacher)
    context = TaskContext(teacher.model, dataset, settings)
    try:
        task, sampler = select_task(context).bind(context)
    except (DataError, SettingsError):
        return None
    limits = hardware.make_limits(run.config.batch_size)
    executable = Executable(teacher.state.graph, task.ports, sampler, limits)
    scoring = task.make_scoring(for_evaluation=True)
    evaluation = measure(executable, scoring, sampler.with_rows(samples.rows), hardware.cluster)

    is_float_source = setup.float_source is teacher.state
    subject = "The float model" if is_float_source else "The teacher"
    results = f"loss {evaluation.loss:.4g}"
    if score := _get_score(evaluation):
        results = f"{score.definition.title} {score.value:.2%}, {results}"
    run.notifier.info(f"{subject} has {results} on the samples that this run is evaluated on.")
    if not is_float_source and is_worse(evaluation, run.initial_evaluation):
        run.notifier.warn("the teacher is worse than the model. Check its classes and input range.")
    return evaluation


def _get_score(evaluation: Evaluation) -> MetricValue | None:
    return find_main_score(evaluation.accuracy, evaluation.metrics)


def is_worse(after: Evaluation, before: Evaluation) -> bool:
    """Return whether the main score has clearly fallen, or the loss has risen without a gain."""
    old, new = _get_score(before), _get_score(after)
    score_drop = old.value - new.value if old and new else 0
    has_higher_loss = after.loss - before.loss > _RELATIVE_LOSS_NOISE * abs(before.loss)
    return score_drop > _SCORE_NOISE or (score_drop >= 0 and has_higher_loss)


def has_lower_score(after: Evaluation, before: Evaluation) -> bool:
    """Return whether the main score has clearly fallen or, without one, the loss has risen."""
    old, new = _get_score(before), _get_score(after)
    return old.value - new.value > _SCORE_NOISE if old and new else is_worse(after, before)


def loses_old_classes(after: Evaluation, before: Evaluation, num_old: int) -> bool:
    """Return whether the accuracy on the first `num_old` classes has clearly fallen."""
    old, new = before.outputs[0].confusion, after.outputs[0].confusion
    if old is None or new is None or not (count := old[:num_old].sum()):
        return False
    lost = old.diagonal()[:num_old].sum() - new.diagonal()[:num_old].sum()
    return bool(lost > _MAX_OLD_CLASS_DROP * count)


def _describe_score_gap(
    after: Evaluation | None, reference: Evaluation | None, reference_name: str
) -> str | None:
    """Return a phrase with both scores, if `after` is below `reference` by more than noise."""
    score = _get_score(after) if after else None
    other = _get_score(reference) if reference else None
    if score and other and other.value - score.value > _SCORE_NOISE:
        title = score.definition.title
        return f"has {title} {score.value:.1%}, and {reference_name} {other.value:.1%}"
    return None


def warn_of_pruning_loss(
    after: Evaluation | None, unpruned: Evaluation | None, notifier: Notifier
) -> None:
    """Warn if a pruned model is still clearly worse than the unpruned one after training."""
    if gap := _describe_score_gap(after, unpruned, "the unpruned one"):
        notifier.warn(f"the pruned model {gap}. More --epochs or more samples win back more.")


def warn_of_quantization_loss(
    task: BoundTask, after: Evaluation | None, teacher: Evaluation | None, notifier: Notifier
) -> None:
    """Warn if a quantized model is still clearly worse than its float source after training."""
    if not (after and task.recovers_precision):
        return
    gap = _describe_score_gap(after, teacher, "the float model")
    agreement = (after.metrics or {}).get(AGREEMENT, 1)
    if not gap and agreement < _MIN_AGREEMENT:
        gap = f"gives the float model's answer for only {agreement:.1%} of the samples"
    if not gap:
        return
    notifier.warn(
        f"the written model {gap}. Give more samples or --epochs, or keep more bits "
        "with --quantize int8-weights or float16."
    )


def review_result(run: Run, history: History) -> None:
    """Tell the user if the trained model is worse, useless, or too little tested."""
    setup, before, after = run.setup, history.before, history.after
    if not (before and after) or after is before:
        return
    had_skill = not setup.state.new_head and (
        (before.accuracy or 0) > _MIN_ACCURACY_TO_FORGET or run.trainer.recipe.l2_sp > 0
    )
    has_few_samples = len(setup.training) < _MIN_SAMPLES_TO_SEE_FORGETTING
    if history.is_worse:
        run.notifier.warn(_describe_worse_model(run, before, after))
    elif baseline := _find_better_baseline(setup, after):
        run.notifier.warn(
            f"always giving the targets' mean has a loss of about {baseline:.3g}, which "
            "beats the trained model. Bring inputs and targets to a size near 1, or train longer."
        )
    elif had_skill and has_few_samples and not setup.validation:
        run.notifier.info(
            f"These {len(setup.training)} samples cannot show what the model has forgotten; "
            "--validation-data can."
        )


def _describe_worse_model(run: Run, before: Evaluation, after: Evaluation) -> str:
    """Return the warning for a model that training has made worse, with advice."""
    if not is_worse(after, before):
        return (
            f"the old classes have lost more than {_MAX_OLD_CLASS_DROP * 100:.0f} points of "
            "accuracy to the new ones. Add samples of them to the training data."
        )
    change = f"loss {before.loss:.4g} to {after.loss:.4g}"
    old, new = _get_score(before), _get_score(after)
    if old and new:
        change = f"{old.definition.title} {old.value:.1%} to {new.value:.1%}, {change}"
    advice = "Check the labels and the input range"
    if run.config.settings.learning_rate and "learning_rate" not in run.setup.task_settings:
        advice = "Leave --learning-rate out or lower it, or give --keep-best"
    part = "validation" if run.setup.validation else "training"
    return (
        f"the trained model is worse than the one that it started from, on the {part} data: "
        f"{change}. {advice}."
    )


def _find_better_baseline(setup: TrainingSetup, after: Evaluation) -> float | None:
    """Return the loss of always predicting the targets' mean, if that clearly beats the model."""
    objective, *others = setup.task.evaluation_task.objectives
    samples = setup.validation or setup.training
    output_size = math.prod(objective.ports[0].sample_shape)
    count = min(_MIN_PREDICTIONS, _MAX_BASELINE_VALUES // output_size)
    if others or min(count, len(samples)) < _MIN_SAMPLES:
        return None
    baseline = objective.compute_baseline_loss(samples.random_subset(count, 0))
    if baseline and after.outputs[0].loss > _BASELINE_MARGIN * baseline:
        return baseline
    return None
